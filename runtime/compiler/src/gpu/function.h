// Gives `Sums` and `add` to a function of the user's own `State` and `Item`. This precedes the
// user's source. function.rs defines the settings.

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
