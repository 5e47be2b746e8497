// pow for a constant exponent such as 3, -12 or 1.5, which is many times faster by products than by
// the C library. Each product keeps its rounding error, so the result is within 2 ulp.

typedef __typeof__(HETRUN_REAL(1.0)) hetrun_float;
#define hetrun_fused HETRUN_REAL(__builtin_fma)
#define hetrun_size HETRUN_REAL(__builtin_fabs)

static inline hetrun_float hetrun_whole_power(hetrun_float x, int exponent) {
    const int count = exponent < 0 ? -exponent : exponent;
    const hetrun_float base = exponent < 0 ? 1 / x : x;
    const hetrun_float base_error = exponent < 0 ? hetrun_fused(-base, x, 1) * base : 0;
    if (count < 2) return count ? base : 1;
    hetrun_float power = base, error = base_error;
    _Pragma("GCC unroll 5") for (int bit = 4; bit >= 0; bit--) {
        if (!(count >> (bit + 1))) continue;
        hetrun_float product = power * power;
        error = hetrun_fused(power, power, -product) + 2 * power * error;
        power = product;
        if (!(count >> bit & 1)) continue;
        product = power * base;
        error = hetrun_fused(power, base, -product) + error * base + power * base_error;
        power = product;
    }
    // The error of a zero or an infinity means nothing.
    return hetrun_size(error) < hetrun_size(power) ? power + error : power;
}

static inline hetrun_float hetrun_power(hetrun_float x, hetrun_float exponent) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    // The compiler makes one product of a square.
    if (__builtin_constant_p(exponent) && exponent != 2 && hetrun_size(exponent) < 64) {
        const int whole = exponent;
        if (exponent == whole) return hetrun_whole_power(x, whole);
        if (hetrun_size(exponent - whole) == HETRUN_REAL(0.5)) {
            // For such exponents, pow takes -0 and -infinity as positive.
            x = x == -INFINITY ? INFINITY : x + 0;
            const hetrun_float power = hetrun_whole_power(x, whole), root = HETRUN_REAL(sqrt)(x);
            return exponent < 0 ? power / root : power * root;
        }
    }
#endif
    return HETRUN_REAL(pow)(x, exponent);
}
