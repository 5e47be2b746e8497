// For many lanes. A thread holds HETRUN_HELD of them in registers, and its group brings the passing
// rows through shared memory, so that one read of a row serves that many pairs.

#define HETRUN_PASSING_COLUMNS (HETRUN_PASSES_TARGETS ? HETRUN_TARGET_COLUMNS : HETRUN_ITEM_COLUMNS)
// A row in the tile starts where a thread can read 16 bytes of it at once.
#define HETRUN_VECTOR_REALS (HETRUN_WIDE ? 2 : 4)
#define HETRUN_TILE_STRIDE                                \
    (HETRUN_PASSING_COLUMNS <= 2 ? HETRUN_PASSING_COLUMNS \
                                 : (HETRUN_PASSING_COLUMNS + HETRUN_VECTOR_REALS - 1) / HETRUN_VECTOR_REALS * HETRUN_VECTOR_REALS)
#define HETRUN_TILE_ROOM (HETRUN_TILE_BYTES / (HETRUN_WIDE ? 8 : 4) / HETRUN_TILE_STRIDE)
#define HETRUN_TILE_ROWS (HETRUN_TILE_ROOM < HETRUN_SEGMENT_TERMS ? HETRUN_TILE_ROOM : HETRUN_SEGMENT_TERMS)

HETRUN_ENTRY(add_tiles) {
    HETRUN_OPEN_WORK(h_work);
    SHARED real h_tile[HETRUN_TILE_ROWS * HETRUN_TILE_STRIDE] __attribute__((aligned(16)));
    const int h_strip_lanes = GROUP_THREADS * HETRUN_HELD;
    const i64 h_strips = h_covering(h_work.h_lanes, h_strip_lanes);
    h_divide(&h_work, GROUP_COUNT / h_strips);
    for (i64 h_unit = GROUP_INDEX; h_unit < h_strips * h_work.h_shares; h_unit += GROUP_COUNT) {
        // A thread's lanes are neighbours, so that the warps beyond the last lane compute nothing.
        h_Hand h_hand;
        h_open_hand(&h_hand, HETRUN_HELD, &h_work, h_unit % h_strips * h_strip_lanes + THREAD_INDEX * HETRUN_HELD,
                    h_unit / h_strips);
#if !HETRUN_PASSES_TARGETS
        real h_targets[HETRUN_HELD * HETRUN_TARGET_COLUMNS + 1];
#pragma unroll
        for (int h_at = 0; h_at < HETRUN_HELD * HETRUN_TARGET_COLUMNS; h_at++) {
            const int h_k = h_at / (HETRUN_TARGET_COLUMNS + !HETRUN_TARGET_COLUMNS);
            const i64 h_row = h_hand.h_output + h_place_in(&h_hand, h_k);
            h_targets[h_at] = h_work.h_resident[(h_row - h_k) * HETRUN_TARGET_COLUMNS + h_at];
        }
#endif
        for (i64 h_s = h_unit / h_strips; h_s < h_work.h_segments; h_s += h_work.h_shares) {
            const h_Segment h_segment = h_segment_at(&h_work, h_s);
            h_begin_segment(&h_hand, HETRUN_HELD);
            for (int h_i = h_segment.h_first_item; h_i < h_segment.h_first_item + h_segment.h_items; h_i++) {
#if HETRUN_PASSES_TARGETS
                HETRUN_COPY_ROW(h_item, h_work.h_items + (i64)h_i * HETRUN_ITEM_COLUMNS, HETRUN_ITEM_COLUMNS);
#endif
                for (int h_done = 0; h_done < h_segment.h_rows; h_done += HETRUN_TILE_ROWS) {
                    const int h_rows = h_least(h_segment.h_rows - h_done, HETRUN_TILE_ROWS);
                    const i64 h_start = h_segment.h_start + h_done;
                    GLOBAL const real *h_from =
                        (HETRUN_PASSES_TARGETS ? h_work.h_resident : h_work.h_items) + h_start * HETRUN_PASSING_COLUMNS;
                    BARRIER();
#pragma unroll 1
                    for (int h_at = THREAD_INDEX; h_at < h_rows * HETRUN_PASSING_COLUMNS; h_at += GROUP_THREADS)
                        h_tile[h_at + h_at / HETRUN_PASSING_COLUMNS * (HETRUN_TILE_STRIDE - HETRUN_PASSING_COLUMNS)] = h_from[h_at];
                    BARRIER();
                    const int h_own_rows = h_hand.h_owned ? h_rows : 0;
#if HETRUN_HELD > 1 && !defined(__OPENCL_VERSION__)
#pragma unroll 4
#endif
                    for (int h_r = 0; h_r < h_own_rows; h_r++) {
                        HETRUN_ROW(h_row, h_tile + h_r * HETRUN_TILE_STRIDE, HETRUN_PASSING_COLUMNS);
#if HETRUN_PASSES_TARGETS
                        h_take_pairs(&h_hand, HETRUN_HELD, &h_work, h_item, h_first_item + h_i, h_row, h_start + h_r);
#else
                        h_take_pairs(&h_hand, HETRUN_HELD, &h_work, h_row, h_first_item + h_start + h_r, h_targets, 0);
#endif
                    }
                }
            }
            h_end_segment(&h_hand, HETRUN_HELD);
        }
    }
    HETRUN_CLOSE_WORK(h_work);
}
