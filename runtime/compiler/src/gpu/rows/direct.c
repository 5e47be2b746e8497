// For few lanes, and for rows that are too wide for registers. A thread has one lane of one share,
// and reads its rows from device memory.

HETRUN_ENTRY(add_items) {
    HETRUN_OPEN_WORK(h_work);
    const i64 h_threads = GROUP_COUNT * GROUP_THREADS, h_lanes = h_one_or_more(h_work.h_lanes);
    h_divide(&h_work, h_threads / h_lanes);
    // Neighbours share their passing rows. Where rows are wide they form a patch of lanes by shares,
    // so that they share the lanes' rows too, and all that a group reads stays in its cache.
    const i64 h_width = HETRUN_PATCH_LANES ? h_least(h_lanes, HETRUN_PATCH_LANES) : h_lanes;
    const i64 h_patch = h_width * h_work.h_shares, h_units = h_covering(h_lanes, h_width) * h_patch;
    for (i64 h_unit = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX; h_unit < h_units; h_unit += h_threads) {
        const i64 h_share = h_unit % h_patch / h_width;
        h_Hand h_hand;
        h_open_hand(&h_hand, 1, &h_work, h_unit / h_patch * h_width + h_unit % h_width, h_share);
        if (!h_hand.h_owned) continue;
#if !HETRUN_PASSES_TARGETS
        HETRUN_ROW(h_target, h_work.h_resident + (i64)h_hand.h_output * HETRUN_TARGET_COLUMNS, HETRUN_TARGET_COLUMNS);
#endif
        for (i64 h_s = h_share; h_s < h_work.h_segments; h_s += h_work.h_shares) {
            const h_Segment h_segment = h_segment_at(&h_work, h_s);
            h_begin_segment(&h_hand, 1);
#if HETRUN_PASSES_TARGETS
            for (int h_i = h_segment.h_first_item; h_i < h_segment.h_first_item + h_segment.h_items; h_i++) {
                HETRUN_ROW(h_item, h_work.h_items + (i64)h_i * HETRUN_ITEM_COLUMNS, HETRUN_ITEM_COLUMNS);
                GLOBAL const real *h_from = h_work.h_resident + h_segment.h_start * HETRUN_TARGET_COLUMNS;
                for (int h_r = 0; h_r < h_segment.h_rows; h_r++) {
                    HETRUN_ROW(h_target, h_from + h_r * HETRUN_TARGET_COLUMNS, HETRUN_TARGET_COLUMNS);
                    h_take_pairs(&h_hand, 1, &h_work, h_item, h_first_item + h_i, h_target, h_segment.h_start + h_r);
                }
            }
#else
            GLOBAL const real *h_from = h_work.h_items + h_segment.h_start * HETRUN_ITEM_COLUMNS;
            for (int h_r = 0; h_r < h_segment.h_rows; h_r++) {
                HETRUN_ROW(h_item, h_from + h_r * HETRUN_ITEM_COLUMNS, HETRUN_ITEM_COLUMNS);
                h_take_pairs(&h_hand, 1, &h_work, h_item, h_first_item + h_segment.h_start + h_r, h_target, 0);
            }
#endif
            h_end_segment(&h_hand, 1);
        }
    }
    HETRUN_CLOSE_WORK(h_work);
}
