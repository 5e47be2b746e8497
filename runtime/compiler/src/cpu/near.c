// Gathers the items within the cut-off of a target into panels.

#if HETRUN_CUTOFF

// Each run is a long chain of loads and roots. Those overlap if no other work comes between them.
#define HETRUN_RUNS 64

typedef struct {
    h_Walk h_walk;
    // The runs that it has given, and the first of them that is not done.
    struct { int h_from, h_to; } h_runs[HETRUN_RUNS];
    int h_run_count, h_run;
    // The rows that lie behind the last panel, and begin the next.
    int h_surplus;
    hetrun_RealBits h_list[HETRUN_PANEL_ROWS] __attribute__((aligned(64)));
    real h_columns[HETRUN_ACROSS_ROWS * HETRUN_COLUMNS * HETRUN_PANEL_ROWS] __attribute__((aligned(64)));
} h_Search;

static bool h_has_run(hetrun_Context h_context, h_Search *h_search) {
    if (h_search->h_run < h_search->h_run_count) return true;
    h_Walk h_walk = h_search->h_walk;
    int h_count = 0;
    for (; h_count < HETRUN_RUNS && h_next_run(h_context, &h_walk); h_count++)
        h_search->h_runs[h_count].h_from = h_walk.h_from, h_search->h_runs[h_count].h_to = h_walk.h_to;
    h_search->h_walk = h_walk, h_search->h_run_count = h_count, h_search->h_run = 0;
    return h_count > 0;
}

// The next panel of near items, which is empty if there are no more.
static h_Panel h_next_panel(hetrun_Context h_context, const real *restrict h_resident, const real *h_target,
                            h_Search *restrict h_search) {
    // A full panel has this many on every CPU, since a reproducible sum depends on where it ends.
    enum { h_full = HETRUN_PANEL_ROWS - 16 };
    const long h_stride = h_context.h_constants->h_stride;
    HETRUN_COPY_ROW(h_at, h_target, 1, 0, HETRUN_DIMENSIONS);
    h_Numbers h_lanes;
    for (int h_k = 0; h_k < HETRUN_STEP; h_k++) h_lanes[h_k] = h_k;
    long h_count = h_search->h_surplus;
    for (int h_r = 0; h_r < h_count; h_r++) {
        h_search->h_list[h_r] = h_search->h_list[h_full + h_r];
        for (int h_c = 0; h_c < HETRUN_ACROSS_ROWS * HETRUN_COLUMNS; h_c++)
            h_search->h_columns[h_c * HETRUN_PANEL_ROWS + h_r] = h_search->h_columns[h_c * HETRUN_PANEL_ROWS + h_full + h_r];
    }
    while (h_count < h_full && h_has_run(h_context, h_search)) {
        long h_from = h_search->h_runs[h_search->h_run].h_from;
        const long h_to = h_search->h_runs[h_search->h_run].h_to;
        // A step reads past the end of its run, for which the columns are padded.
        for (; h_from < h_to && h_count < h_full; h_from += HETRUN_STEP) {
            h_Vector h_images[HETRUN_DIMENSIONS], h_squares = {0};
            HETRUN_UNROLL for (int h_d = 0; h_d < HETRUN_DIMENSIONS; h_d++) {
                const real *h_column = h_resident + h_d * h_stride + h_from;
                real h_image_of[HETRUN_STEP];
                _Pragma("GCC unroll 1") for (int h_k = 0; h_k < HETRUN_STEP; h_k++)
                    h_image_of[h_k] = h_image(h_context, h_d, h_column[h_k], h_at[h_d]);
                h_images[h_d] = *(const h_Vector *)(HETRUN_PERIODS ? h_image_of : h_column);
                h_squares += (h_images[h_d] - h_at[h_d]) * (h_images[h_d] - h_at[h_d]);
            }
            const unsigned h_in_run = (1u << hetrun_min(h_to - h_from, HETRUN_STEP)) - 1;
            const unsigned h_mask = h_below(h_squares, (h_Vector){0} + h_context.h_cutoff_square) & h_in_run;
            *(h_Vector *)(h_search->h_list + h_count) = h_pack((h_Vector)(h_lanes + (hetrun_RealBits)h_from), h_mask);
            HETRUN_UNROLL for (int h_c = 0; h_c < HETRUN_ACROSS_ROWS * HETRUN_COLUMNS; h_c++) {
                const h_Vector h_values =
                    h_c < HETRUN_DIMENSIONS ? h_images[h_c] : *(const h_Vector *)(h_resident + h_c * h_stride + h_from);
                *(h_Vector *)(h_search->h_columns + h_c * HETRUN_PANEL_ROWS + h_count) = h_pack(h_values, h_mask);
            }
            h_count += __builtin_popcount(h_mask);
        }
        h_search->h_runs[h_search->h_run].h_from = h_from;
        h_search->h_run += h_from >= h_to;
    }
    h_search->h_surplus = hetrun_max(h_count - h_full, 0);
    h_count -= h_search->h_surplus;
    return (h_Panel){HETRUN_ACROSS_ROWS ? h_search->h_columns : h_resident, h_count, 0, h_search->h_list};
}

static long h_add_pairs(hetrun_Context h_context, h_Job h_job) {
    for (long h_i = 0; h_i < h_job.h_count; h_i++) {
        const real *h_target = h_job.h_items + h_i * HETRUN_TARGET_COLUMNS;
        h_context.h_target_row = HETRUN_TABLE(int, h_context.h_constants, h_target_rows)[h_job.h_first_item + h_i];
        h_Search h_search;
        h_search.h_walk = h_start_walk(h_context, h_target);
        h_search.h_run = h_search.h_run_count = h_search.h_surplus = 0;
        for (h_Panel h_panel; (h_panel = h_next_panel(h_context, h_job.h_resident, h_target, &h_search)).h_count > 0;)
            for (hetrun_index h_k = 0; h_k < (HETRUN_TARGETS ? 1 : h_job.h_outputs); h_k++) {
                const long h_failed =
                    h_add_panel(h_context, h_panel, h_target, HETRUN_TARGETS ? h_context.h_target_row : h_job.h_first + h_k,
                                h_job.h_words + (HETRUN_TARGETS ? h_i : h_k) * (long)HETRUN_WORDS);
                if (h_failed >= 0) return h_failed;
            }
    }
    return -1;
}

#endif

