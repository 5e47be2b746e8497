// The entry of the compiled library.

// Joins the terms of h_count items to h_outputs outputs, the first of which is output h_first. Where
// a cut-off makes each item's result its own, h_words are those of the items. Sets bits in
// *h_failures, and returns the row of the item that has passed NaN to `add`, if any has.
__attribute__((visibility("default"), flatten)) long
hetrun_add(const hetrun_Constants *restrict h_constants, const real *restrict h_items, long h_first_item, long h_count,
           const real *restrict h_resident, long h_first, long h_outputs, double *restrict h_words, int *h_failures) {
    int h_bits = 0;
    const h_Job h_job = {h_items, h_resident, h_first_item, h_count, h_first, HETRUN_SCATTER ? 1 : h_outputs, h_words};
    const long h_failed = h_add_pairs(h_open(h_constants, &h_bits), h_job);
    *h_failures = h_bits | (h_failed >= 0);
    return h_failed;
}
