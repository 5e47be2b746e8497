// The loops around a library caller's GPU source. gpu.rs defines the settings.

#if !HETRUN_ITEM_BYTES
typedef char Item;
#endif
#if !HETRUN_HAS_STATE
typedef char State;
#endif

#if HETRUN_SCATTER
typedef struct {
    GLOBAL sum_t *at;
    i64 first, count;
} Sums;

FUNCTION void add(Sums sums, i64 j, term_t term) {
    if (HETRUN_HAS_OUTPUTS && (u64)(j - sums.first) < (u64)sums.count) atomic_add_term(sums.at + (j - sums.first), term);
}
#endif

HETRUN_SOURCE

KERNEL void add_items(GLOBAL sum_t *h_sums, GLOBAL const State *h_state, GLOBAL const char *h_items,
                      i64 h_first, i64 h_outputs, i64 h_count, i64 h_first_item, i64 h_copies,
                      GLOBAL term_t *h_item_outputs) {
    const i64 h_thread = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX;
#if HETRUN_SCATTER
    const Sums h_own = {h_sums + GROUP_INDEX % h_copies * h_outputs, h_first, h_outputs};
    for (i64 h_i = h_thread; h_i < h_count; h_i += GROUP_COUNT * GROUP_THREADS) {
        GLOBAL term_t *h_yield = h_item_outputs + h_i * ITEM_OUTPUTS;
        for (int h_k = 0; h_k < ITEM_OUTPUTS; h_k++) h_yield[h_k] = 0;
        scatter(h_state, (GLOBAL const Item *)(h_items + h_i * HETRUN_ITEM_BYTES), h_first_item + h_i, h_own, h_yield);
    }
#else
    // Each thread has one output of one copy. Its neighbours read the same item at the same time.
    if (h_thread >= h_copies * h_outputs) return;
    const i64 h_j = h_first + h_thread % h_outputs;
    sum_t h_sum = h_sums[h_thread];
    for (i64 h_i = h_thread / h_outputs; h_i < h_count; h_i += h_copies)
        h_sum = add_wide_term(h_sum, term(h_state, (GLOBAL const Item *)(h_items + h_i * HETRUN_ITEM_BYTES), h_first_item + h_i, h_j));
    h_sums[h_thread] = h_sum;
#endif
}
