// Turns what the user's function gives into what the loops reduce. This precedes the user's source.
//
// The function gives HETRUN_TERM_VALUES values for a pair, and the loops get HETRUN_VALUES. They
// keep HETRUN_WORDS words for each output, in one of three ways. The core's join.rs has the same.
//
//   HETRUN_SUM      The sum of each value.
//   HETRUN_BEST     The HETRUN_KEPT least of each value. NaN is the least of all, and infinity is no
//                   term. Each is the rank that fold.rs gives a double under a minimum, and then, if
//                   HETRUN_INDEXED, the complement of the item's row number.
//   HETRUN_SHIFTED  For each HETRUN_GROUP values: a shift, the sum of exp(first value - shift), and
//                   the sums of the other values with those weights. Minus infinity is no term.

// Before a loop over the values. Many of them lie in a GPU's memory anyway, and unrolled they take
// its compiler ten seconds.
#if HETRUN_GPU && HETRUN_VALUES > 64
#define HETRUN_OVER_VALUES _Pragma("unroll 1")
#else
#define HETRUN_OVER_VALUES
#endif

// The value with which a pair is left out.
HETRUN_INLINE real h_identity(int h_v) {
    if (HETRUN_EXPONENTS) return HETRUN_SOFTMAX && h_v > 0 ? 0 : -INFINITY;
    return HETRUN_SUM ? 0 : HETRUN_GREATEST_FIRST ? -INFINITY : INFINITY;
}

// A reproducible sum of exponentials takes two rounds. The first finds two peaks for each value: the
// greatest exponent, or for a weighted value the logarithm of its greatest weighted size, and its
// greatest size. reducer.rs makes scales of those, so that no term of the second round exceeds 1.
// That round sums each term as two digits, since one would lose the small ones.
HETRUN_INLINE void h_convert(hetrun_Context h_context, long h_j, const real *h_terms, real *h_out) {
#if HETRUN_ROUND == 2
    HETRUN_GLOBAL const real *h_peaks = h_context.h_peaks + h_j * HETRUN_TERM_VALUES;
    real h_weight = 0;
#endif
    for (int h_v = 0; h_v < HETRUN_TERM_VALUES; h_v++) {
        real h_term = h_terms[h_v];
#if HETRUN_ROUND == 1
        const bool h_is_weighted = HETRUN_SOFTMAX && h_v > 0 && h_terms[0] != -INFINITY;
        const real h_size = HETRUN_MATH(fabs)(h_term);
        h_out[2 * h_v] = -(h_is_weighted ? h_terms[0] + HETRUN_MATH(log)(h_size) : h_terms[HETRUN_SOFTMAX ? 0 : h_v]);
        h_out[2 * h_v + 1] = h_is_weighted ? -h_size : INFINITY;
#elif HETRUN_ROUND == 2
        // A peak that is not finite decides the result by itself.
        if (HETRUN_SOFTMAX && h_v > 0)
            h_term = h_weight > 0 && h_peaks[h_v] > 0 && h_peaks[h_v] < INFINITY ? h_weight * h_term / h_peaks[h_v] : 0;
        else
            h_term = h_weight = h_term - h_peaks[h_v] > -INFINITY ? HETRUN_MATH(exp)(h_term - h_peaks[h_v]) : 0;
        const real h_digits = h_term / h_context.h_digit, h_whole = HETRUN_MATH(rint)(h_digits);
        h_out[2 * h_v] = h_whole * h_context.h_digit;
        h_out[2 * h_v + 1] = h_digits - h_whole;
#else
        h_out[h_v] = HETRUN_GREATEST_FIRST ? -h_term : h_term;
#endif
    }
}

#if HETRUN_BEST
#define HETRUN_PLACE_WORDS (1 + HETRUN_INDEXED)
#define HETRUN_LIST_WORDS (HETRUN_KEPT * HETRUN_PLACE_WORDS)
#define HETRUN_SIGN ((uint64_t)1 << 63)
typedef union { uint64_t h_bits; double h_value; } hetrun_Word;

// The greatest term that may still enter a list. A NaN is never greater.
HETRUN_INLINE real h_limit_of(HETRUN_GLOBAL const uint64_t *h_list) {
    const uint64_t h_rank = h_list[HETRUN_LIST_WORDS - HETRUN_PLACE_WORDS];
    hetrun_Word h_last;
    h_last.h_bits = h_rank & HETRUN_SIGN ? h_rank : ~h_rank ^ HETRUN_SIGN;
    return h_rank == 0 ? HETRUN_GREATEST : h_rank == UINT64_MAX ? -INFINITY : (real)h_last.h_value;
}

// Puts a term that is not above the limit in its place.
HETRUN_INLINE void h_enter(HETRUN_GLOBAL uint64_t *h_list, real h_term, long h_row) {
    hetrun_Word h_word;
    h_word.h_value = h_term;
    const uint64_t h_bits = h_word.h_bits == HETRUN_SIGN ? 0 : h_word.h_bits, h_order = ~(uint64_t)h_row;
    const uint64_t h_rank = h_term != h_term ? UINT64_MAX : h_bits & HETRUN_SIGN ? h_bits : ~h_bits ^ HETRUN_SIGN;
#define HETRUN_STAYS_AHEAD(at) (h_list[at] > h_rank || (h_list[at] == h_rank && (!HETRUN_INDEXED || h_list[(at) + 1] > h_order)))
    int h_at = HETRUN_LIST_WORDS - HETRUN_PLACE_WORDS, h_least = 0;
    if (HETRUN_STAYS_AHEAD(h_at)) return;
    // In a long list the place is found by halves, so that the others move in one copy.
    enum { h_is_long = HETRUN_KEPT > 32 };
    HETRUN_NO_UNROLL for (int h_count = h_is_long ? HETRUN_KEPT - 1 : 0; h_count > 0; h_count /= 2)
        h_least += HETRUN_STAYS_AHEAD(h_least + h_count / 2 * HETRUN_PLACE_WORDS) ? (h_count - h_count / 2) * HETRUN_PLACE_WORDS : 0;
    HETRUN_NO_UNROLL for (; h_at > h_least && (h_is_long || !HETRUN_STAYS_AHEAD(h_at - HETRUN_PLACE_WORDS)); h_at -= HETRUN_PLACE_WORDS)
        for (int h_w = 0; h_w < HETRUN_PLACE_WORDS; h_w++) h_list[h_at + h_w] = h_list[h_at - HETRUN_PLACE_WORDS + h_w];
    h_list[h_at] = h_rank;
    if (HETRUN_INDEXED) h_list[h_at + 1] = h_order;
}
#endif
