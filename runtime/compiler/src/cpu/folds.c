// Joins the terms of a panel to the words of their output, in each of the three ways of terms.h.

#if !HETRUN_SCATTER

static void h_fill_group(real *h_terms, int h_count, real h_value) {
    while (h_count % HETRUN_LANE_GROUP) h_terms[h_count++] = h_value;
}

// The sum of the terms, in an order that suits vectors of any length.
static real h_sum_of(real *restrict h_terms, int h_count) {
    h_fill_group(h_terms, h_count, 0);
    real h_lanes[HETRUN_LANE_GROUP] = {0};
    for (int h_r = 0; h_r < h_count; h_r += HETRUN_LANE_GROUP)
        for (int h_k = 0; h_k < HETRUN_LANE_GROUP; h_k++) h_lanes[h_k] += h_terms[h_r + h_k];
    for (int h_half = HETRUN_LANE_GROUP / 2; h_half > 0; h_half /= 2)
        for (int h_k = 0; h_k < h_half; h_k++) h_lanes[h_k] += h_lanes[h_k + h_half];
    return h_lanes[0];
}

#if HETRUN_SUM

static void h_fold(hetrun_Context h_context, h_Panel h_panel, h_Terms *h_terms, double *restrict h_words) {
    for (int h_v = 0; h_v < HETRUN_VALUES; h_v++) h_words[h_v] += h_sum_of(h_terms[h_v], h_panel.h_count);
}

#elif HETRUN_BEST

// A bit for each term of a group that may enter a list with this limit.
static uint32_t h_entering(const real *h_terms, real h_limit) {
    uint32_t h_above = 0;
    HETRUN_UNROLL for (int h_k = 0; h_k < HETRUN_LANE_GROUP; h_k += HETRUN_STEP)
        h_above |= (uint32_t)h_below(h_limit - (h_Vector){0}, *(const h_Vector *)(h_terms + h_k)) << h_k;
    return ~h_above;
}

// A limit that leaves enough of the terms to fill a list, and few more: so many lanes have a term
// that is not above it. Half of all entries would otherwise be those of a list's first panel.
static real h_first_limit(const real *h_terms, int h_count) {
    real h_least[HETRUN_LANE_GROUP], h_limit = HETRUN_GREATEST;
    for (int h_k = 0; h_k < HETRUN_LANE_GROUP; h_k++) h_least[h_k] = INFINITY;
    for (int h_r = 0; h_r < h_count; h_r += HETRUN_LANE_GROUP)
        for (int h_k = 0; h_k < HETRUN_LANE_GROUP; h_k++)
            h_least[h_k] = h_terms[h_r + h_k] < h_least[h_k] ? h_terms[h_r + h_k] : h_least[h_k];
    for (int h_k = 0; h_k < HETRUN_LANE_GROUP; h_k++) {
        const real h_own = __builtin_popcount(h_entering(h_least, h_least[h_k])) < HETRUN_KEPT ? h_limit : h_least[h_k];
        h_limit = h_own < h_limit ? h_own : h_limit;
    }
    return h_limit;
}

// Of n terms in random order only some K ln(n / K) enter a list, so most groups need one comparison.
static void h_fold(hetrun_Context h_context, h_Panel h_panel, h_Terms *h_terms, double *restrict h_words) {
    for (int h_v = 0; h_v < HETRUN_VALUES; h_v++) {
        uint64_t *h_list = (uint64_t *)h_words + h_v * HETRUN_LIST_WORDS;
        real h_limit = h_limit_of(h_list), *h_own = h_terms[h_v];
        h_fill_group(h_own, h_panel.h_count, INFINITY);
        if (HETRUN_KEPT <= HETRUN_LANE_GROUP && h_limit == HETRUN_GREATEST && h_panel.h_count > 2 * HETRUN_LANE_GROUP)
            h_limit = h_first_limit(h_own, h_panel.h_count);
        for (int h_start = 0; h_start < h_panel.h_count; h_start += HETRUN_LANE_GROUP)
            for (uint32_t h_lanes = h_entering(h_own + h_start, h_limit); __builtin_expect(h_lanes, 0); h_lanes &= h_lanes - 1) {
                const int h_r = h_start + __builtin_ctz(h_lanes);
                if (h_own[h_r] > h_limit) continue;
                h_enter(h_list, h_own[h_r], h_at_row(h_context, h_panel, h_r).h_item_row);
                h_limit = hetrun_min(h_limit, h_limit_of(h_list));
            }
    }
}

#else

// The exponential of a step of 0 or less, or 0 where that would be subnormal. The C library's
// vector function falls back to scalar code there, and most steps of a peaked sum are that low.
static real h_weight_of(real h_step) {
    enum { h_digits = HETRUN_WIDE ? 52 : 23, h_bias = HETRUN_WIDE ? 1023 : 127, h_degree = HETRUN_WIDE ? 12 : 6 };
    static const double h_series[] = {1,          1,           1 / 2.,       1 / 6.,        1 / 24.,        1 / 120.,       1 / 720.,
                                      1 / 5040.,  1 / 40320.,  1 / 362880.,  1 / 3628800.,  1 / 39916800.,  1 / 479001600.};
    const real h_ln_2 = 0.69314718055994530942, h_exact = h_step * (1 / h_ln_2);
    const real h_power = h_exact < 2 - h_bias ? -h_bias : h_exact, h_whole = HETRUN_MATH(rint)(h_power);
    const real h_rest = (h_power - h_whole) * h_ln_2;
    real h_sum = h_series[h_degree];
    HETRUN_UNROLL for (int h_n = h_degree - 1; h_n >= 0; h_n--)
// The bits of a reproducible sum must not depend on whether a CPU can fuse.
#if defined(__FP_FAST_FMA) && !HETRUN_STRICT_MATH
        h_sum = HETRUN_MATH(fma)(h_sum, h_rest, (real)h_series[h_n]);
#else
        h_sum = h_sum * h_rest + (real)h_series[h_n];
#endif
    const union { hetrun_RealBits h_bits; real h_value; } h_scale = {(hetrun_RealBits)((int)h_whole + h_bias) << h_digits};
    return h_sum * h_scale.h_value;
}

// The greatest of the terms that are not NaN, and of a start.
static real h_greatest_of(real *restrict h_terms, int h_count, real h_start) {
    h_fill_group(h_terms, h_count, -INFINITY);
    real h_lanes[HETRUN_LANE_GROUP];
    for (int h_k = 0; h_k < HETRUN_LANE_GROUP; h_k++) h_lanes[h_k] = h_start;
    for (int h_r = 0; h_r < h_count; h_r += HETRUN_LANE_GROUP)
        for (int h_k = 0; h_k < HETRUN_LANE_GROUP; h_k++)
            h_lanes[h_k] = h_terms[h_r + h_k] > h_lanes[h_k] ? h_terms[h_r + h_k] : h_lanes[h_k];
    for (int h_half = HETRUN_LANE_GROUP / 2; h_half > 0; h_half /= 2)
        for (int h_k = 0; h_k < h_half; h_k++)
            h_lanes[h_k] = h_lanes[h_k + h_half] > h_lanes[h_k] ? h_lanes[h_k + h_half] : h_lanes[h_k];
    return h_lanes[0];
}

static void h_fold(hetrun_Context h_context, h_Panel h_panel, h_Terms *h_terms, double *restrict h_words) {
    const int h_count = h_panel.h_count;
    for (int h_v = 0; h_v < HETRUN_VALUES; h_v += HETRUN_GROUP, h_words += 1 + HETRUN_GROUP) {
        // The shift of an empty record is finite, so that a term of minus infinity gets the weight 0.
        const real h_old = h_words[1] == 0 ? -HETRUN_GREATEST : (real)h_words[0];
        const real h_shift = h_greatest_of(h_terms[h_v], h_count, h_old);
        const double h_scale = h_shift == h_old || h_words[1] == 0 ? 1 : __builtin_exp((double)h_old - h_shift);
        real h_weights[HETRUN_PANEL_ROWS] __attribute__((aligned(64)));
        // Infinity is no step above itself.
        for (int h_r = 0; h_r < h_count; h_r++)
            h_weights[h_r] = h_weight_of(h_terms[h_v][h_r] == h_shift ? 0 : h_terms[h_v][h_r] - h_shift);
        h_words[0] = h_shift;
        h_words[1] = h_words[1] * h_scale + h_sum_of(h_weights, h_count);
        for (int h_g = 1; h_g < HETRUN_GROUP; h_g++) {
            // A pair that is left out may have any values.
            for (int h_r = 0; h_r < h_count; h_r++) {
                const real h_weighted = h_weights[h_r] * h_terms[h_g][h_r];
                h_terms[h_g][h_r] = h_terms[0][h_r] == -INFINITY ? 0 : h_weighted;
            }
            h_words[1 + h_g] = h_words[1 + h_g] * h_scale + h_sum_of(h_terms[h_g], h_count);
        }
    }
}

#endif

// Joins the pairs of a panel and another row to output h_j. Only a scatter returns a row.
static long h_add_panel(hetrun_Context h_context, h_Panel h_panel, const real *h_other, hetrun_index h_j,
                        double *restrict h_words) {
    h_Terms h_terms[HETRUN_VALUES] __attribute__((aligned(64)));
    h_compute(h_context, h_panel, h_other, h_j, h_terms);
    h_fold(h_context, h_panel, h_terms, h_words);
    return -1;
}

#endif

