// The least terms of one lane. The lists stay in device memory: of n terms in random order, only
// some K ln(n / K) enter one. Registers hold the term that a pair has to match.

#define HETRUN_PLACE_WORDS (1 + HETRUN_INDEXED)
#define HETRUN_LIST_WORDS (HETRUN_KEPT * HETRUN_PLACE_WORDS)
#define HETRUN_TOP_BIT ((u64)1 << 63)

typedef u64 h_word_t;
typedef struct { real h_limits[HETRUN_VALUES]; bool h_is_owned; } h_Fold;

// The greatest term that may still enter a list.
FUNCTION real h_limit(GLOBAL const u64 *h_list) {
    const u64 h_rank = h_list[HETRUN_LIST_WORDS - HETRUN_PLACE_WORDS];
    if (h_rank == 0) return HETRUN_GREATEST;
    if (h_rank == ~(u64)0) return -INFINITY;
    return hetrun_bits_double(h_rank & HETRUN_TOP_BIT ? h_rank : ~h_rank ^ HETRUN_TOP_BIT);
}

FUNCTION void h_insert(GLOBAL u64 *h_list, double h_term, i64 h_row) {
    const u64 h_bits = h_term == 0 ? 0 : hetrun_double_bits(h_term), h_order = ~(u64)h_row;
    const u64 h_rank = h_term != h_term ? ~(u64)0 : h_bits & HETRUN_TOP_BIT ? h_bits : ~h_bits ^ HETRUN_TOP_BIT;
    int h_at = HETRUN_LIST_WORDS;
#pragma unroll 1
    for (; h_at > 0; h_at -= HETRUN_PLACE_WORDS) {
        const u64 h_other = h_list[h_at - HETRUN_PLACE_WORDS], h_other_order = h_list[h_at - 1];
        if (h_other > h_rank || (h_other == h_rank && (!HETRUN_INDEXED || h_other_order > h_order))) break;
        if (h_at == HETRUN_LIST_WORDS) continue;
        h_list[h_at] = h_other;
        if (HETRUN_INDEXED) h_list[h_at + 1] = h_other_order;
    }
    if (h_at == HETRUN_LIST_WORDS) return;
    h_list[h_at] = h_rank;
    if (HETRUN_INDEXED) h_list[h_at + 1] = h_order;
}

FUNCTION void h_begin(h_Fold *h_fold, GLOBAL const u64 *h_record, bool h_is_owned) {
    h_fold->h_is_owned = h_is_owned;
    HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_VALUES; h_v++)
        h_fold->h_limits[h_v] = h_is_owned ? h_limit(h_record + h_v * HETRUN_LIST_WORDS) : -INFINITY;
}

// NaN is never greater.
FUNCTION bool h_is_rare(h_Fold *h_fold, const real *h_out) {
    bool h_enters = false;
    HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_VALUES; h_v++) h_enters |= !(h_out[h_v] > h_fold->h_limits[h_v]);
    return h_enters;
}

FUNCTION void h_take_rare(h_Fold *h_fold, const real *h_out, GLOBAL u64 *h_record, i64 h_row) {
    HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_VALUES; h_v++) {
        if (h_out[h_v] > h_fold->h_limits[h_v] || !h_fold->h_is_owned) continue;
        GLOBAL u64 *h_list = h_record + h_v * HETRUN_LIST_WORDS;
        h_insert(h_list, h_out[h_v], h_row);
        h_fold->h_limits[h_v] = h_limit(h_list);
    }
}

FUNCTION void h_take(h_Fold *h_fold, const real *h_out) {}

FUNCTION void h_end(const h_Fold *h_fold, GLOBAL u64 *h_record) {}
