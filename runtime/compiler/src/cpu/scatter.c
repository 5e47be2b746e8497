// Scatters the pairs of a panel and another row.

#if HETRUN_SCATTER

// Returns the row of an item that has passed NaN to `add`, or -1.
static long h_add_panel(hetrun_Context h_context, h_Panel h_panel, const real *h_shared, hetrun_index h_j,
                        double *restrict h_sums) {
    HETRUN_SHARED_ROW(h_other, h_shared, HETRUN_OTHER_COLUMNS);
#if HETRUN_DEFERS_ADDS
    // A function that adds once for a pair then has no effect in this loop, which can take vectors.
    // gcc makes none if the loop also adds up the misses.
    hetrun_index h_places[HETRUN_PANEL_ROWS] __attribute__((aligned(64)));
    int h_missed[HETRUN_PANEL_ROWS] __attribute__((aligned(64)));
    real h_values[HETRUN_PANEL_ROWS] __attribute__((aligned(64)));
#endif
    long h_misses = 0;
    for (int h_r = 0; h_r < h_panel.h_count; h_r++) {
        HETRUN_ROW;
        // A pair that adds nothing adds 0. Neighbours do so to different outputs, and need not wait.
        hetrun_Adds h_adds = {.hetrun_place = hetrun_min(h_r % 16, (hetrun_index)HETRUN_OUTPUTS - 1)};
        h_scatter(h_at_row(h_context, h_panel, h_r), HETRUN_TARGET_LANES ? h_other : h_row,
                  HETRUN_TARGET_LANES ? h_row : h_other, (Sums){h_sums, &h_adds});
#if HETRUN_DEFERS_ADDS
        h_places[h_r] = h_adds.hetrun_place, h_values[h_r] = h_adds.hetrun_value;
        h_missed[h_r] = h_adds.hetrun_has_nan ? -1 : h_adds.hetrun_misses;
#else
        h_misses += h_adds.hetrun_misses;
        if (h_adds.hetrun_has_nan) return h_at_row(h_context, h_panel, h_r).h_item_row;
#endif
    }
#if HETRUN_DEFERS_ADDS
    int h_any = 0;
    for (int h_r = 0; h_r < h_panel.h_count; h_r++) h_any |= h_missed[h_r], h_misses += h_missed[h_r];
    for (int h_r = 0; h_any < 0; h_r++)
        if (h_missed[h_r] < 0) return h_at_row(h_context, h_panel, h_r).h_item_row;
    for (int h_r = 0; h_r < h_panel.h_count; h_r++) h_sums[h_places[h_r]] += h_values[h_r];
#endif
    if (HETRUN_COUNTS_MISSES) h_sums[HETRUN_OUTPUTS] += (double)h_misses * HETRUN_MISS_WEIGHT;
    return -1;
}

#endif

