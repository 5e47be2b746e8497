// The loops around a function of the user's own `State` and `Item`. This follows the user's source,
// whose macros are still in force: hence the h_ before each name.

KERNEL void add_items(GLOBAL sum_t *h_sums, GLOBAL const State *h_state, GLOBAL const char *h_items, i64 h_first,
                      i64 h_outputs, i64 h_count, i64 h_first_item, i64 h_copies, GLOBAL term_t *h_results) {
    const i64 h_thread = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX;
#if HETRUN_SCATTER
    // The groups are spread over the copies, so that few atomic additions meet.
    const Sums h_own = {h_sums + GROUP_INDEX % h_copies * h_outputs, h_first, h_outputs};
    for (i64 h_i = h_thread; h_i < h_count; h_i += GROUP_COUNT * GROUP_THREADS) {
        GLOBAL term_t *h_item_outputs = h_results + h_i * ITEM_OUTPUTS;
        for (int h_k = 0; h_k < ITEM_OUTPUTS; h_k++) h_item_outputs[h_k] = 0;
        GLOBAL const Item *h_item = (GLOBAL const Item *)(h_items + h_i * HETRUN_ITEM_BYTES);
        scatter(h_state, h_item, h_first_item + h_i, h_own, h_item_outputs);
    }
#else
    // Each thread has one output of one copy, and takes that copy's share of the items. The terms may
    // be integers, and the reduction a minimum, so each joins the output by itself.
    if (h_thread >= h_copies * h_outputs) return;
    const i64 h_j = h_first + h_thread % h_outputs;
    sum_t h_sum = h_sums[h_thread];
    for (i64 h_i = h_thread / h_outputs; h_i < h_count; h_i += h_copies) {
        GLOBAL const Item *h_item = (GLOBAL const Item *)(h_items + h_i * HETRUN_ITEM_BYTES);
        h_sum = add_wide_term(h_sum, term(h_state, h_item, h_first_item + h_i, h_j));
    }
    h_sums[h_thread] = h_sum;
#endif
}
