// The least terms of one lane. The lists stay in device memory: of n terms in random order, only
// some K ln(n / K) enter one. Registers hold the term that a pair has to match.

typedef uint64_t h_word_t;
typedef struct { real h_limits[HETRUN_VALUES]; bool h_is_owned; } h_Fold;

FUNCTION void h_begin(h_Fold *h_fold, GLOBAL const uint64_t *h_record, bool h_is_owned) {
    h_fold->h_is_owned = h_is_owned;
    HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_VALUES; h_v++)
        h_fold->h_limits[h_v] = h_is_owned ? h_limit_of(h_record + h_v * HETRUN_LIST_WORDS) : -INFINITY;
}

// NaN is never greater.
FUNCTION bool h_is_rare(h_Fold *h_fold, const real *h_out) {
    bool h_enters = false;
    HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_VALUES; h_v++) h_enters |= !(h_out[h_v] > h_fold->h_limits[h_v]);
    return h_enters;
}

FUNCTION void h_take_rare(h_Fold *h_fold, const real *h_out, GLOBAL uint64_t *h_record, i64 h_row) {
    HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_VALUES; h_v++) {
        if (h_out[h_v] > h_fold->h_limits[h_v] || !h_fold->h_is_owned) continue;
        GLOBAL uint64_t *h_list = h_record + h_v * HETRUN_LIST_WORDS;
        h_enter(h_list, h_out[h_v], h_row);
        h_fold->h_limits[h_v] = h_limit_of(h_list);
    }
}

FUNCTION void h_take(h_Fold *h_fold, const real *h_out) {}

FUNCTION void h_end(const h_Fold *h_fold, GLOBAL uint64_t *h_record) {}
