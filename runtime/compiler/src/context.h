// What a kernel is given at run time, on every device. This precedes the user's source.

#if HETRUN_GPU
#define HETRUN_GLOBAL GLOBAL
#define HETRUN_UNROLL
#define HETRUN_NO_UNROLL _Pragma("unroll 1")
#else
#define HETRUN_GLOBAL
// An array stays in registers only if the loops over it are unrolled.
#define HETRUN_UNROLL _Pragma("GCC unroll 64")
#define HETRUN_NO_UNROLL
#endif
// A math function for reals.
#if HETRUN_GPU || HETRUN_WIDE
#define HETRUN_MATH(name) name
#else
#define HETRUN_MATH(name) name##f
#endif
#if HETRUN_WIDE
#define HETRUN_EPSILON DBL_EPSILON
#define HETRUN_GREATEST DBL_MAX
typedef long hetrun_RealBits;
#else
#define HETRUN_EPSILON FLT_EPSILON
#define HETRUN_GREATEST FLT_MAX
typedef int hetrun_RealBits;
#endif

// The number of a row or an output. Before AVX-512, only 32 bits can be turned into a vector of reals.
#if HETRUN_INT_INDEX
typedef int hetrun_index;
#else
typedef long hetrun_index;
#endif

// A row as the user's function gets it. Under OpenCL a long one may stay in device memory.
#if HETRUN_ROWS_STAY
#define HETRUN_ROW_SPACE GLOBAL
#else
#define HETRUN_ROW_SPACE
#endif
typedef HETRUN_ROW_SPACE const real *hetrun_Row;

// The start of what constants.rs writes. A place is a number of bytes from that start.
typedef struct {
    // The size of it all. On a GPU the resident rows follow.
    long h_bytes;
    // The resident rows: the targets, or with a cut-off the items. Those lie column by column, and
    // each column has h_stride values, which is at least 16 more than there are rows.
    long h_rows, h_stride;
    // The job's block, in the job's items.
    long h_block;
    // The number of slabs, and the places of the tables of cells.h.
    long h_slab_count, h_slabs, h_pillars, h_buckets, h_heights, h_item_rows, h_target_rows;
    // In the second round, the place of HETRUN_TERM_VALUES reals for each output.
    long h_peaks;
    struct { long h_values, h_rows, h_columns; } h_arrays[HETRUN_ARRAYS + 1];
    // The period of an open axis is 0.
    real h_cutoff, h_digit, h_periods[HETRUN_PERIODS + 1], h_settings[HETRUN_SETTINGS + 1];
} hetrun_Constants;

#define HETRUN_TABLE(type, constants, place) \
    ((HETRUN_GLOBAL const type *)((HETRUN_GLOBAL const char *)(constants) + (constants)->place))

// It is passed by value, so that what is used of it stays in registers.
typedef struct {
    HETRUN_GLOBAL const hetrun_Constants *h_constants;
    // Bit 0 is for a NaN that `add` got as an index, and bit 1 + a for an index outside array a.
    int *h_failures;
    // The loops set these for each pair, to the user's row numbers.
    hetrun_index h_item_row, h_target_row;
    struct { HETRUN_GLOBAL const real *h_values; int h_rows, h_columns; } h_arrays[HETRUN_ARRAYS + 1];
    HETRUN_GLOBAL const real *h_peaks;
    real h_cutoff_square, h_digit, h_settings[HETRUN_SETTINGS + 1];
    real h_periods[HETRUN_PERIODS + 1], h_inverse_periods[HETRUN_PERIODS + 1];
} hetrun_Context;

HETRUN_INLINE hetrun_Context h_open(HETRUN_GLOBAL const hetrun_Constants *h_constants, int *h_failures) {
    hetrun_Context h_context;
    h_context.h_constants = h_constants;
    h_context.h_failures = h_failures;
    h_context.h_item_row = h_context.h_target_row = 0;
    HETRUN_UNROLL for (int h_a = 0; h_a < HETRUN_ARRAYS; h_a++) {
        h_context.h_arrays[h_a].h_values = HETRUN_TABLE(real, h_constants, h_arrays[h_a].h_values);
        h_context.h_arrays[h_a].h_rows = h_constants->h_arrays[h_a].h_rows;
        h_context.h_arrays[h_a].h_columns = h_constants->h_arrays[h_a].h_columns;
    }
    h_context.h_peaks = HETRUN_TABLE(real, h_constants, h_peaks);
    h_context.h_cutoff_square = h_constants->h_cutoff * h_constants->h_cutoff;
    h_context.h_digit = h_constants->h_digit;
    HETRUN_UNROLL for (int h_s = 0; h_s < HETRUN_SETTINGS; h_s++) h_context.h_settings[h_s] = h_constants->h_settings[h_s];
    HETRUN_UNROLL for (int h_d = 0; h_d < HETRUN_PERIODS; h_d++) {
        const real h_period = h_context.h_periods[h_d] = h_constants->h_periods[h_d];
        h_context.h_inverse_periods[h_d] = h_period > 0 ? 1 / h_period : 0;
    }
    return h_context;
}

// The image of an item's coordinate that is nearest to a target's.
HETRUN_INLINE real h_image(hetrun_Context h_context, int h_axis, real h_of_item, real h_of_target) {
#if HETRUN_PERIODS
    const real h_turns = HETRUN_MATH(rint)((h_of_item - h_of_target) * h_context.h_inverse_periods[h_axis]);
    return h_of_item - h_turns * h_context.h_periods[h_axis];
#else
    return h_of_item;
#endif
}

// Whether a pair counts. The item must be that image.
HETRUN_INLINE bool h_is_near(hetrun_Context h_context, const real *h_item, const real *h_target) {
    real h_square = 0;
    HETRUN_UNROLL for (int h_d = 0; h_d < HETRUN_DIMENSIONS; h_d++)
        h_square += (h_item[h_d] - h_target[h_d]) * (h_item[h_d] - h_target[h_d]);
    return h_square < h_context.h_cutoff_square;
}

#if HETRUN_ARRAYS
// An index may be any number. One that no int holds, or that is NaN, becomes -1.
#if HETRUN_GPU && !defined(__OPENCL_VERSION__)
template <class A> int hetrun_place(A a) { return a >= 0 && a < 0x7fffffff ? (int)a : -1; }
#else
#define hetrun_place(a) HETRUN_CHOOSE(a, 0, (hetrun_a >= hetrun_b) & (hetrun_a < 0x7fffffff) ? (int)hetrun_a : -1)
#endif

HETRUN_INLINE real hetrun_look_up(hetrun_Context h_context, int h_array, int h_indices, int h_i, int h_j) {
    const int h_rows = h_context.h_arrays[h_array].h_rows, h_columns = h_context.h_arrays[h_array].h_columns;
    const int h_length = h_rows == 1 ? h_columns : h_columns == 1 ? h_rows : 0;
    const int h_is_inside = h_indices == 1 ? (unsigned)h_i < (unsigned)h_length
                                           : ((unsigned)h_i < (unsigned)h_rows) & ((unsigned)h_j < (unsigned)h_columns);
    *h_context.h_failures |= h_is_inside ? 0 : 2 << h_array;
    return h_context.h_arrays[h_array].h_values[!h_is_inside ? 0 : h_indices == 1 ? h_i : h_i * h_columns + h_j];
}

#define HETRUN_AT_ONE(array, i) hetrun_look_up(hetrun_context, array, 1, hetrun_place(i), 0)
#define HETRUN_AT_TWO(array, i, j) hetrun_look_up(hetrun_context, array, 2, hetrun_place(i), hetrun_place(j))
#define HETRUN_THIRD(first, second, third, ...) third
#define HETRUN_AT(array, ...) HETRUN_THIRD(__VA_ARGS__, HETRUN_AT_TWO, HETRUN_AT_ONE, 0)(array, __VA_ARGS__)
#endif
