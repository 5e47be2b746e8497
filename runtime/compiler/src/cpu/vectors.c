// What gcc does not make of plain loops: a bit for each lane that is below another, and the lanes
// of such bits moved to the front.

#if defined(__AVX512F__)
#define HETRUN_STEP (64 / (int)sizeof(real))
#else
#define HETRUN_STEP (32 / (int)sizeof(real))
#endif
typedef real h_Vector __attribute__((vector_size(HETRUN_STEP * sizeof(real)), aligned(sizeof(real)), may_alias));
typedef hetrun_RealBits h_Numbers __attribute__((vector_size(sizeof(h_Vector))));

#if defined(__AVX512F__)

enum { h_less = 17, h_usual_rounding = 4 };
#if HETRUN_WIDE
#define h_below(values, limits) __builtin_ia32_cmppd512_mask(values, limits, h_less, -1, h_usual_rounding)
#define h_pack(values, mask) __builtin_ia32_compressdf512_mask(values, values, mask)
#else
#define h_below(values, limits) __builtin_ia32_cmpps512_mask(values, limits, h_less, -1, h_usual_rounding)
#define h_pack(values, mask) __builtin_ia32_compresssf512_mask(values, values, mask)
#endif

#elif defined(__AVX2__)

#if HETRUN_WIDE
#define h_below(values, limits) __builtin_ia32_movmskpd256((h_Vector)((values) < (limits)))
#else
#define h_below(values, limits) __builtin_ia32_movmskps256((h_Vector)((values) < (limits)))
#endif
#if HETRUN_CUTOFF
typedef int h_Ints __attribute__((vector_size(32)));
static h_Ints h_orders[1 << HETRUN_STEP];
__attribute__((constructor)) static void h_fill_orders(void) {
    for (int h_mask = 0; h_mask < 1 << HETRUN_STEP; h_mask++)
        for (int h_k = 0, h_count = 0; h_k < 8; h_k++)
            if (h_mask >> h_k * HETRUN_STEP / 8 & 1) h_orders[h_mask][h_count++] = h_k;
}
#define h_pack(values, mask) (h_Vector) __builtin_ia32_permvarsi256((h_Ints)(values), h_orders[mask])
#endif

#else

static unsigned h_below(h_Vector h_values, h_Vector h_limits) {
    unsigned h_mask = 0;
    for (int h_k = 0; h_k < HETRUN_STEP; h_k++) h_mask |= (h_values[h_k] < h_limits[h_k]) << h_k;
    return h_mask;
}

static h_Vector h_pack(h_Vector h_values, unsigned h_mask) {
    h_Vector h_packed = h_values;
    for (int h_k = 0, h_count = 0; h_k < HETRUN_STEP; h_count += h_mask >> h_k++ & 1) h_packed[h_count] = h_values[h_k];
    return h_packed;
}

#endif

