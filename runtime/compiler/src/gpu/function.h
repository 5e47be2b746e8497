// Fits loops.c to a function of the user's own `State` and `Item`, and gives it `Sums` and `add`.
// This precedes the user's source. function.rs defines the settings.

#if !HETRUN_ITEM_BYTES
typedef char Item;
#endif
#if !HETRUN_HAS_STATE
typedef char State;
#endif

#define h_param_t State
typedef char h_item_t;
// The outputs of the launch's items.
typedef term_t h_result_t;

#define HETRUN_PARTNERS 1
#define HETRUN_ITEM(name, i) GLOBAL const Item *name = (GLOBAL const Item *)(h_items + (i) * HETRUN_ITEM_BYTES)
#define HETRUN_TARGET(name, t)

// The terms may be integers, and the reduction a minimum, so no sum of a block can stand for them.
#define HETRUN_HAS_BLOCKS 0
#define HETRUN_TERM(item, target, i, j) term(h_params, item, h_first_item + (i), j)

#if HETRUN_SCATTER
typedef struct {
    GLOBAL sum_t *at;
    i64 first, count;
} Sums;

FUNCTION void add(Sums sums, i64 j, term_t term) {
    if (HETRUN_HAS_OUTPUTS && (u64)(j - sums.first) < (u64)sums.count) atomic_add_term(sums.at + (j - sums.first), term);
}

#define HETRUN_OPEN_SUMS(name, at) const Sums name = {at, h_first, h_outputs}
#define HETRUN_SCATTER_ONE(item, target, i, sums)                         \
    GLOBAL term_t *h_item_outputs = h_results + (i) * ITEM_OUTPUTS;       \
    for (int h_k = 0; h_k < ITEM_OUTPUTS; h_k++) h_item_outputs[h_k] = 0; \
    scatter(h_params, item, h_first_item + (i), sums, h_item_outputs)
#define HETRUN_CLOSE_SUMS(sums)
#endif
