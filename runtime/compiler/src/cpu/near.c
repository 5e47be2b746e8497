// Gathers the items within the cut-off of a target into panels.

#if HETRUN_CUTOFF

// The rows whose distances are computed at once.
#define HETRUN_STEP 8

typedef struct {
    h_Walk h_walk;
    int h_list[HETRUN_PANEL_ROWS + HETRUN_STEP];
#if HETRUN_ACROSS_ROWS
    real h_columns[HETRUN_COLUMNS * HETRUN_PANEL_ROWS] __attribute__((aligned(64)));
#endif
} h_Search;

// The next panel of near items, which is empty if there are no more.
static h_Panel h_next_panel(hetrun_Context h_context, const real *restrict h_resident, const real *h_target,
                            h_Search *restrict h_search) {
    const long h_stride = h_context.h_constants->h_stride;
    HETRUN_COPY_ROW(h_at, h_target, 1, 0, HETRUN_DIMENSIONS);
    h_Walk *h_walk = &h_search->h_walk;
    int h_count = 0;
    while (h_count <= HETRUN_PANEL_ROWS - HETRUN_STEP && (h_walk->h_from < h_walk->h_to || h_next_run(h_context, h_walk))) {
        int h_from = h_walk->h_from;
        for (const int h_to = h_walk->h_to; h_from < h_to && h_count <= HETRUN_PANEL_ROWS - HETRUN_STEP; h_from += HETRUN_STEP) {
            // This reads past the end of a run, for which the columns are padded.
            hetrun_RealBits h_near[HETRUN_STEP];
            _Pragma("GCC unroll 1") for (int h_k = 0; h_k < HETRUN_STEP; h_k++) {
                real h_item[HETRUN_DIMENSIONS];
                HETRUN_UNROLL for (int h_d = 0; h_d < HETRUN_DIMENSIONS; h_d++)
                    h_item[h_d] = h_image(h_context, h_d, (h_resident + h_d * h_stride + h_from)[h_k], h_at[h_d]);
                h_near[h_k] = h_is_near(h_context, h_item, h_at) & (h_k < h_to - h_from);
            }
            HETRUN_UNROLL for (int h_k = 0; h_k < HETRUN_STEP; h_k++) {
                h_search->h_list[h_count] = h_from + h_k;
                h_count += h_near[h_k];
            }
        }
        h_walk->h_from = h_from;
    }
#if HETRUN_ACROSS_ROWS
    HETRUN_UNROLL for (int h_c = 0; h_c < HETRUN_COLUMNS; h_c++) {
        real *h_column = h_search->h_columns + h_c * HETRUN_PANEL_ROWS;
        for (int h_r = 0; h_r < h_count; h_r++) {
            const real h_value = (h_resident + h_c * h_stride)[h_search->h_list[h_r]];
            h_column[h_r] = h_c < HETRUN_PERIODS ? h_image(h_context, h_c, h_value, h_at[h_c]) : h_value;
        }
    }
    return (h_Panel){h_search->h_columns, h_count, 0, h_search->h_list};
#else
    return (h_Panel){h_resident, h_count, 0, h_search->h_list};
#endif
}

#endif

