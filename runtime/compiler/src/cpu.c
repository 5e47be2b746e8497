// The CPU's loops around a user's function. Each lane of a vector computes one whole term, so the C
// compiler vectorises the loops without reordering any operation of the user's. lanes.rs chooses
// among them. This follows the user's source, whose macros are still in force: hence the h_ before
// each name.

// Terms that are summed in `real` before their sum joins the double.
#define HETRUN_RUN 512
// The most reals that any CPU's vector holds.
#define HETRUN_VECTOR 16
// Before AVX-512, only a 32-bit index can be turned into a vector of reals.
#if HETRUN_INT_INDEX
typedef int h_index;
#else
typedef long h_index;
#endif

// A panel holds rows column by column, so that a vector loads one column of several rows.
static void h_transpose(real *restrict h_panel, int h_lanes, const real *h_rows, int h_count, int h_columns) {
    for (int h_r = 0; h_r < h_count; h_r++)
        for (int h_c = 0; h_c < h_columns; h_c++) h_panel[h_c * h_lanes + h_r] = h_rows[h_r * h_columns + h_c];
}

// One lane's row of a panel, as an array that the compiler keeps in registers.
#define HETRUN_COPY_ROW(name, panel, lanes, lane, columns)              \
    real name[columns];                                                 \
    _Pragma("GCC unroll 64") for (int h_c = 0; h_c < (columns); h_c++) \
        name[h_c] = (panel)[h_c * (lanes) + (lane)]

#if HETRUN_SCATTER

static long h_add(const real *h_items, long h_count, const real *h_targets, h_index h_first,
                  h_index h_outputs, double *restrict h_sums) {
    hetrun_Misses h_misses = {0, 0};
    for (long h_i = 0; h_i < h_count; h_i++) {
        for (long h_t = 0; h_t < HETRUN_PARTNERS; h_t++)
            scatter(HETRUN_ARGUMENTS(h_items + h_i * HETRUN_ITEM_COLUMNS,
                                     h_targets + h_t * HETRUN_TARGET_COLUMNS, ((Sums){h_sums, &h_misses})));
        if (h_misses.hetrun_has_nan) return h_i;
    }
#if HETRUN_COUNTS_MISSES
    h_sums[HETRUN_OUTPUTS] += h_misses.hetrun_count * HETRUN_MISS_WEIGHT;
#endif
    return -1;
}

#else

// The outputs that are summed side by side.
#define HETRUN_WIDTH 64

#if !HETRUN_STRIDED
// clang makes no vectors of a loop that it is told to unroll.
#if HETRUN_ACROSS_ROWS && !HETRUN_WIDE_ROWS && !HETRUN_GROUPS_CALLS && !defined(__clang__)
#define HETRUN_UNROLL_LANES _Pragma("GCC unroll 16")
#else
#define HETRUN_UNROLL_LANES
#endif

// A vector holds several outputs, each of which gets its terms in their order.
static void h_add_across_outputs(const real *h_items, long h_count, const real *h_targets, h_index h_first,
                                 int h_width, double *restrict h_sums) {
#if HETRUN_TARGET_PANEL
    real h_panel[HETRUN_TARGET_COLUMNS * HETRUN_WIDTH] __attribute__((aligned(64)));
    h_transpose(h_panel, HETRUN_WIDTH, h_targets + (long)h_first * HETRUN_TARGET_COLUMNS, h_width,
                HETRUN_TARGET_COLUMNS);
#endif
#if HETRUN_GROUPS_CALLS
    // A step of a vector loop fills a vector of the narrowest type in it. With these bytes it takes
    // several vectors of reals, whose calls of a math function then follow each other and overlap.
    unsigned char h_bytes[HETRUN_WIDTH] = {0};
#endif
    const long h_terms = h_count * HETRUN_PARTNERS;
    for (long h_run = 0; h_run < h_terms; h_run += HETRUN_RUN) {
        real h_part[HETRUN_WIDTH] __attribute__((aligned(64)));
        for (int h_k = 0; h_k < h_width; h_k++) h_part[h_k] = 0;
        for (long h_n = h_run; h_n < hetrun_min(h_run + HETRUN_RUN, h_terms); h_n++)
            HETRUN_UNROLL_LANES for (int h_k = 0; h_k < h_width; h_k++) {
                const h_index h_j = h_first + h_k;
#if HETRUN_GROUPS_CALLS
                h_bytes[h_k] += h_n;
#endif
#if HETRUN_TARGET_PANEL
                HETRUN_COPY_ROW(h_target, h_panel, HETRUN_WIDTH, h_k, HETRUN_TARGET_COLUMNS);
#else
                const real *h_target =
                    h_targets + (HETRUN_PAIRS ? h_n % HETRUN_PARTNERS : h_j) * HETRUN_TARGET_COLUMNS;
#endif
                h_part[h_k] +=
                    term(HETRUN_ARGUMENTS(h_items + h_n / HETRUN_PARTNERS * HETRUN_ITEM_COLUMNS, h_target, h_j));
            }
        for (int h_k = 0; h_k < h_width; h_k++) h_sums[h_k] += h_part[h_k];
    }
#if HETRUN_GROUPS_CALLS
    __asm__("" : : "r"(h_bytes) : "memory");
#endif
}
#endif

#if HETRUN_ACROSS_ROWS
// The rows in the lanes are items, or in a sum over pairs their targets.
#define HETRUN_COLUMNS (HETRUN_PAIRS ? HETRUN_TARGET_COLUMNS : HETRUN_ITEM_COLUMNS)
#if HETRUN_STRIDED
// The function's indices into this row have been multiplied by HETRUN_PANEL_ROWS.
#define HETRUN_ROW const real *h_row = h_panel + h_r
#else
#define HETRUN_ROW HETRUN_COPY_ROW(h_row, h_panel, HETRUN_PANEL_ROWS, h_r, HETRUN_COLUMNS)
#endif

// The sum of `h_count` terms, in an order that suits vectors. The array has room for whole groups.
static real h_sum_of(real *restrict h_terms, int h_count) {
    enum { h_group = 2 * HETRUN_VECTOR };
    while (h_count % h_group) h_terms[h_count++] = 0;
    real h_lanes[h_group] = {0};
    for (int h_r = 0; h_r < h_count; h_r += h_group)
        for (int h_k = 0; h_k < h_group; h_k++) h_lanes[h_k] += h_terms[h_r + h_k];
    for (int h_half = h_group / 2; h_half > 0; h_half /= 2)
        for (int h_k = 0; h_k < h_half; h_k++) h_lanes[h_k] += h_lanes[h_k + h_half];
    return h_lanes[0];
}

// A vector holds the terms of several rows for one output. Whatever the function does with j or
// with the other row is then done once for the whole panel.
static void h_add_panel(const real *restrict h_panel, int h_rows, const real *h_item, const real *h_targets,
                        h_index h_first, h_index h_outputs, double *restrict h_sums) {
    real h_terms[HETRUN_PANEL_ROWS] __attribute__((aligned(64)));
    for (h_index h_k = 0; h_k < h_outputs;) {
        const h_index h_j = h_first + h_k;
        const real *h_target = h_targets + (long)h_j * (HETRUN_TARGETS ? HETRUN_TARGET_COLUMNS : 0);
#if HETRUN_SHARES_LINES
        // Neighbours in a grid differ in their last column only. Once the compiler knows that, it
        // does the work on the other columns once for four of them. Only fast math gains by it, and
        // only fast math makes vectors of these plain sums.
        enum { h_last = HETRUN_TARGET_COLUMNS - 1 };
        const real(*h_four)[h_last + 1] = (const void *)h_target;
        int h_is_line = h_k + 4 <= h_outputs;
        for (int h_t = 1; h_t < 4 && h_is_line; h_t++)
            h_is_line = !__builtin_memcmp(h_four[0], h_four[h_t], h_last * sizeof(real));
        if (h_is_line) {
            HETRUN_COPY_ROW(h_own, h_target, 1, 0, h_last + 1);
            real h_line[4] = {0};
            for (int h_r = 0; h_r < h_rows; h_r++) {
                HETRUN_ROW;
                _Pragma("GCC unroll 4") for (int h_t = 0; h_t < 4; h_t++) {
                    h_own[h_last] = h_four[h_t][h_last];
                    h_line[h_t] += term(h_row, h_own);
                }
            }
            for (int h_t = 0; h_t < 4; h_t++) h_sums[h_k++] += h_line[h_t];
            continue;
        }
#endif
#if HETRUN_SUMS_ROWS
        // Two outputs at once share their loads, and fill each other's waits.
        if (h_k + 2 <= h_outputs) {
            real h_a = 0, h_b = 0;
            for (int h_r = 0; h_r < h_rows; h_r++) {
                HETRUN_ROW;
                h_a += term(h_row, h_target);
                h_b += term(h_row, h_target + HETRUN_TARGET_COLUMNS);
            }
            h_sums[h_k++] += h_a, h_sums[h_k++] += h_b;
            continue;
        }
#endif
        for (int h_r = 0; h_r < h_rows; h_r++) {
            HETRUN_ROW;
            h_terms[h_r] =
                term(HETRUN_ARGUMENTS(HETRUN_PAIRS ? h_item : h_row, HETRUN_PAIRS ? h_row : h_target, h_j));
        }
        h_sums[h_k++] += h_sum_of(h_terms, h_rows);
    }
}

static void h_add_across_rows(const real *h_items, long h_count, const real *h_targets, h_index h_first,
                              h_index h_outputs, double *restrict h_sums) {
    real h_panel[HETRUN_COLUMNS * HETRUN_PANEL_ROWS] __attribute__((aligned(64)));
    const long h_all = HETRUN_PAIRS ? HETRUN_TARGET_ROWS : h_count;
    for (long h_r = 0; h_r < h_all; h_r += HETRUN_PANEL_ROWS) {
        const int h_rows = hetrun_min(h_all - h_r, HETRUN_PANEL_ROWS);
        h_transpose(h_panel, HETRUN_PANEL_ROWS, (HETRUN_PAIRS ? h_targets : h_items) + h_r * HETRUN_COLUMNS,
                    h_rows, HETRUN_COLUMNS);
        for (long h_i = 0; h_i < (HETRUN_PAIRS ? h_count : 1); h_i++)
            h_add_panel(h_panel, h_rows, h_items + h_i * HETRUN_ITEM_COLUMNS, h_targets, h_first, h_outputs, h_sums);
    }
}
#endif

static long h_add(const real *h_items, long h_count, const real *h_targets, h_index h_first,
                  h_index h_outputs, double *restrict h_sums) {
    // The outputs that go across lanes. Those that are left over go across rows, if they can.
    const h_index h_wide = HETRUN_STRIDED || HETRUN_SHARES_LINES || (HETRUN_SUMS_ROWS && h_count >= HETRUN_PANEL_ROWS) ? 0
                           : HETRUN_ACROSS_ROWS ? h_outputs - h_outputs % HETRUN_WIDTH
                                                : h_outputs;
#if !HETRUN_STRIDED
    for (h_index h_k = 0; h_k < h_wide; h_k += HETRUN_WIDTH)
        h_add_across_outputs(h_items, h_count, h_targets, h_first + h_k,
                             HETRUN_ACROSS_ROWS ? HETRUN_WIDTH : hetrun_min(h_wide - h_k, HETRUN_WIDTH), h_sums + h_k);
#endif
#if HETRUN_ACROSS_ROWS
    if (h_wide < h_outputs)
        h_add_across_rows(h_items, h_count, h_targets, h_first + h_wide, h_outputs - h_wide, h_sums + h_wide);
#endif
    return -1;
}

#endif

// Adds the terms of `h_count` items to `h_outputs` sums, the first of which is output `h_first`.
// Returns -1, or which of those items passed NaN to `add` as an index.
__attribute__((visibility("default"), flatten)) long
hetrun_add(const real *h_items, long h_count, const real *h_targets, long h_first, long h_outputs,
           double *restrict h_sums) {
    return h_add(h_items, h_count, h_targets, h_first, h_outputs, h_sums);
}
