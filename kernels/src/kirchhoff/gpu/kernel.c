// Kirchhoff migration for CUDA and OpenCL. operator.rs explains the arithmetic, and mod.rs defines
// the constants. With REPRODUCIBLE, the operations and their order are those of the CPU kernel.
//
// A group of threads covers GROUP_COLUMNS columns by LANES * TIMES samples. The lanes of a warp
// take consecutive samples of one column, so they read neighbouring values of a trace's bank, and
// the columns of a group share those cache lines. Each output has one writer, so no atomics are
// needed and the order of the terms is fixed. The copies of a small image take turns at the blocks.
// A launch reads and writes only those columns of the image that its traces may reach.

// 2/sqrt(s).
FUNCTION float double_rsqrt(float s) {
#if REPRODUCIBLE
    const float seed = bits_float(SEED_MAGIC - (float_bits(s) >> 1));
    const float y = seed * SEED_STEP_0 * fmaf(s * seed, seed, SEED_STEP_1);
    return y * fmaf(-(s * y), y, 3.0f);
#else
    return 2.0f * fast_rsqrtf(s);
#endif
}

// Neither may be NaN.
FUNCTION float least(float a, float b) { return a < b ? a : b; }

// Whether the aperture of any trace may hold the place, in the block that begins with `first`.
FUNCTION bool may_reach(GLOBAL const Trace *first, float u, float v) {
    const float du = fmaxf(fmaxf(first->low[0] - u, u - first->high[0]), 0.0f);
    const float dv = fmaxf(fmaxf(first->low[1] - v, v - first->high[1]), 0.0f);
    return (du * du + dv * dv) * APERTURE_FACTOR < 1.01f;
}

// `tables` holds depth, slowness and cosine for PADDED_SAMPLES times each, then the bend and the taps.
KERNEL void add_items(GLOBAL sum_t *sums, GLOBAL const float *tables, GLOBAL const Trace *traces,
                      i64 first_output, i64 output_count, i64 item_count, i64 first_item,
                      i64 copies) {
    const int windows = (SAMPLES + LANES * TIMES - 1) / (LANES * TIMES);
    const i64 groups = GROUP_COUNT / copies, copy = GROUP_INDEX / groups;
    const i64 group = GROUP_INDEX % groups;
    const i64 column = group / windows * GROUP_COLUMNS + THREAD_INDEX / LANES;
    const int first = (int)(group % windows) * LANES * TIMES + THREAD_INDEX % LANES;
    if (column >= output_count / SAMPLES || first >= SAMPLES) return;
    GLOBAL sum_t *own = sums + copy * output_count + column * SAMPLES + first;

    const i64 place = first_output / SAMPLES + column, i = place / COUNT_ACROSS;
    const float u = (float)i * SPACING_U;
    const float v = (float)(place % COUNT_ACROSS) * SPACING_V + tables[3 * PADDED_SAMPLES + i];

    const int leap = (int)copies * BLOCK_TRACES;
    int block = (int)copy * BLOCK_TRACES;
    while (block < item_count && !may_reach(traces + block, u, v)) block += leap;
    if (block >= item_count) return;

    float depth[TIMES], slowness[TIMES], cosine[TIMES];
    sum_t totals[TIMES];
#pragma unroll
    for (int k = 0; k < TIMES; k++) {
        const int sample = min(first + k * LANES, SAMPLES - 1);
        depth[k] = tables[sample];
        slowness[k] = tables[PADDED_SAMPLES + sample];
        cosine[k] = tables[2 * PADDED_SAMPLES + sample];
        totals[k] = first + k * LANES < SAMPLES ? own[k * LANES] : 0;
    }

    for (; block < item_count; block += leap) {
        if (!may_reach(traces + block, u, v)) continue;
        float staged[TIMES] = {0};
        const int end = min(block + BLOCK_TRACES, (int)item_count);
        for (int index = block; index < end; index++) {
            GLOBAL const Trace *trace = traces + index;
            const float su = u - trace->geometry.source[0], sv = v - trace->geometry.source[1];
            const float ru = u - trace->geometry.receiver[0], rv = v - trace->geometry.receiver[1];
            const float mu = 0.5f * (su + ru), mv = 0.5f * (sv + rv);
            const float inside = (1.0f - (mu * mu + mv * mv) * APERTURE_FACTOR) * TAPER_SLOPE;
            if (!trace->geometry.is_live || !(inside > 0.0f)) continue;
            const float x = least(inside, 1.0f), taper = x * x * (3.0f - 2.0f * x);
            const float shift = trace->geometry.shift;

#pragma unroll
            for (int k = 0; k < TIMES; k++) {
                const float s0 = fmaf(su * su + sv * sv, slowness[k], depth[k]);
                const float z0 = double_rsqrt(s0);
#if PRESTACK
                const float s1 = fmaf(ru * ru + rv * rv, slowness[k], depth[k]);
                const float z1 = double_rsqrt(s1), z = z0 + z1;
                const float time = fmaf(s0, z0, fmaf(s1, z1, shift));
                const float along = fmaf(su * SIDE_U, z0, ru * SIDE_U * z1);
                const float across = fmaf(sv * SIDE_V, z0, rv * SIDE_V * z1);
#else
                const float z = z0, time = fmaf(s0, z, shift);
                const float along = su * SIDE_U * z, across = sv * SIDE_V * z;
#endif
                // The bank is zero there.
                if (!(time > 0.0f && time < BANK_LAST)) continue;

                const float c = z * cosine[k];
#if AREA
                const float weight = c * taper * c, slope = fmaxf(fabsf(along), fabsf(across));
#else
                const float weight = c * (0.5f * taper) * (c * double_rsqrt(c));
                const float slope = fabsf(along);
#endif
                const float rounded = time + ROUNDER, fraction = time - (rounded - ROUNDER) + 0.5f;
                const float half_width = least(fmaxf(slope * slowness[k], 1.0f), WIDTH_MAX);
                const unsigned width = float_bits(half_width);
                const float blend = bits_float((width & 0x7fffffu) | 0x3f800000u) - 1.0f;
                const unsigned row = (width >> 23) - 127u;
                GLOBAL const float *at =
                    trace->bank + (row * BANK_STRIDE + (float_bits(rounded) - float_bits(ROUNDER)));
                const float narrow = fmaf(fraction, at[1] - at[0], at[0]);
                const float wide =
                    fmaf(fraction, at[BANK_STRIDE + 1] - at[BANK_STRIDE], at[BANK_STRIDE]);
                staged[k] = fmaf(weight, fmaf(blend, wide - narrow, narrow), staged[k]);
            }
        }
#pragma unroll
        for (int k = 0; k < TIMES; k++) totals[k] = add_term(totals[k], staged[k]);
    }

#pragma unroll
    for (int k = 0; k < TIMES; k++)
        if (first + k * LANES < SAMPLES) own[k * LANES] = totals[k];
}
