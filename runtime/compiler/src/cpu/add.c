// The entry of the compiled library.

#if HETRUN_SCATTER
// Notes the first item that has passed NaN to `add`.
#define HETRUN_SCATTER_ONE(context, item, target)                        \
    h_scatter(context, item, target, (Sums){h_job.h_words, &h_misses}); \
    if (h_misses.hetrun_has_nan) {                                       \
        *h_failures = 1;                                                 \
        return (context).h_item_row;                                     \
    }
#endif

// Joins the terms of h_count items to h_outputs outputs, the first of which is output h_first. Where
// a cut-off makes each item's result its own, h_words are those of the items. Sets bits in
// *h_failures, and returns the row of the item that has passed NaN to `add`, if any has.
__attribute__((visibility("default"), flatten)) long
hetrun_add(const hetrun_Constants *restrict h_constants, const real *restrict h_items, long h_first_item, long h_count,
           const real *restrict h_resident, long h_first, long h_outputs, double *restrict h_words, int *h_failures) {
    int h_bits = 0;
    hetrun_Context h_context = h_open(h_constants, &h_bits);
    const h_Job h_job = {h_items, h_resident, h_first_item, h_count, h_first, h_outputs, h_words};
    hetrun_Misses h_misses = {0, 0};
#if HETRUN_CUTOFF
    for (long h_i = 0; h_i < h_count; h_i++) {
        const real *h_other = h_items + h_i * HETRUN_TARGET_COLUMNS;
        h_context.h_target_row = HETRUN_TABLE(int, h_constants, h_target_rows)[h_first_item + h_i];
        h_Search h_search;
        h_search.h_walk = h_start_walk(h_context, h_other);
        for (h_Panel h_panel; (h_panel = h_next_panel(h_context, h_resident, h_other, &h_search)).h_count > 0;) {
#if HETRUN_SCATTER
            for (int h_r = 0; h_r < h_panel.h_count; h_r++) {
                HETRUN_ROW;
                HETRUN_SCATTER_ONE(h_at_row(h_context, h_panel, h_r), h_row, h_other);
            }
#elif HETRUN_PAIRS
            for (hetrun_index h_k = 0; h_k < h_job.h_outputs; h_k++)
                h_add_panel(h_context, h_panel, h_other, h_job.h_first + h_k, h_words + (long)h_k * HETRUN_WORDS);
#else
            h_add_panel(h_context, h_panel, h_other, h_context.h_target_row, h_words + h_i * HETRUN_WORDS);
#endif
        }
    }
#elif HETRUN_SCATTER
    for (long h_i = 0, h_partners = HETRUN_PARTNERS; h_i < h_count; h_i++)
        for (long h_t = 0; h_t < h_partners; h_t++) {
            h_context.h_item_row = h_first_item + h_i, h_context.h_target_row = h_t;
            HETRUN_SCATTER_ONE(h_context, h_items + h_i * HETRUN_ITEM_COLUMNS, h_resident + h_t * HETRUN_TARGET_COLUMNS);
        }
#else
    h_add_all_pairs(h_context, h_job);
#endif
#if HETRUN_COUNTS_MISSES
    h_words[HETRUN_OUTPUTS] += h_misses.hetrun_count * HETRUN_MISS_WEIGHT;
#endif
    *h_failures = h_bits;
    return 0;
}
