// The kernels for a model that is on the device whole.

// Row r of `to` gets the row of `table` that `indices` names. They repeat if there are fewer than rows.
KERNEL void hetrun_look_up(TENSOR(to), TENSOR(table), TENSOR(indices), i64 count, i64 width, i64 adds) {
    OPEN(to);
    OPEN(table);
    OPEN(indices);
    const i64 row = GROUP_INDEX, index = float_bits(indices[(int)row % (int)count]);
    for (i64 column = THREAD_INDEX; column < width; column += GROUP_THREADS) {
        const float value = table[index * width + column];
        to[row * width + column] = adds ? to[row * width + column] + value : value;
    }
}

#if HAS_DOUBLE
#if REPRODUCIBLE
typedef double gradient_t;
// The same as the host's FixedPoint::round, so that sums are exact and have the host's bits.
FUNCTION gradient_t hetrun_gradient_term(float term) {
    const double shift = 3.0 * SUM_LIMIT;
    return fabsf(term) <= SUM_LIMIT ? (term + shift) - shift : (double)bits_float(0x7fc00000u);
}
#else
typedef float gradient_t;
FUNCTION gradient_t hetrun_gradient_term(float term) { return term; }
#endif
#define OPEN_GRADIENT(name) GLOBAL gradient_t *const name = (GLOBAL gradient_t *)(name##_buffer + name##_start)

KERNEL void hetrun_add_gradient(TENSOR(sums), TENSOR(terms), i64 count, i64 adds) {
    OPEN_GRADIENT(sums);
    OPEN(terms);
    const i64 i = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX;
    if (i < count) sums[i] = (adds ? sums[i] : 0) + hetrun_gradient_term(terms[i]);
}

// The reverse of a lookup. `pairs` holds `count` indices in rising order, each with the first row
// that has it. The first pair with an index adds the rows of all, so no two threads share a sum.
KERNEL void hetrun_add_rows(TENSOR(sums), TENSOR(terms), TENSOR(pairs), i64 count, i64 rows, i64 width) {
    OPEN_GRADIENT(sums);
    OPEN(terms);
    OPEN(pairs);
    const i64 first = GROUP_INDEX % count, column = GROUP_INDEX / count * GROUP_THREADS + THREAD_INDEX;
    const i64 index = float_bits(pairs[2 * first]);
    if (column >= width || (first > 0 && float_bits(pairs[2 * first - 2]) == index)) return;
    gradient_t sum = 0;
    for (i64 pair = first; pair < count && float_bits(pairs[2 * pair]) == index; pair++)
        for (i64 row = float_bits(pairs[2 * pair + 1]); row < rows; row += count)
            sum += hetrun_gradient_term(terms[row * width + column]);
    sums[index * width + column] += sum;
}

#define HETRUN_LANES 256

// Each group sums the squares of a piece, in the order of gradient.rs's sum_of_squares.
KERNEL void hetrun_squares(TENSOR(squares), TENSOR(sums), i64 count, i64 piece) {
    OPEN_GRADIENT(sums);
    SHARED double lanes[HETRUN_LANES];
    const i64 start = GROUP_INDEX * piece, end = start + piece < count ? start + piece : count;
    double sum = 0.0;
    for (i64 i = start + THREAD_INDEX; i < end; i += HETRUN_LANES) {
        const double value = sums[i];
#if REPRODUCIBLE
        sum += fabs(value) <= SUM_LIMIT ? value * value : (double)bits_float(0x7fc00000u);
#else
        sum += value * value;
#endif
    }
    lanes[THREAD_INDEX] = sum;
    BARRIER();
    if (THREAD_INDEX == 0) {
        for (int lane = 1; lane < HETRUN_LANES; lane++) sum += lanes[lane];
        ((GLOBAL double *)(squares_buffer + squares_start))[GROUP_INDEX] = sum;
    }
}
#endif
