// A GPU's loops around a user's function, which generate.rs has given a trailing underscore.
// This follows the user's source, whose macros are still in force: hence the h_ before each name.

#ifdef __OPENCL_VERSION__
// The function takes plain pointers, which here cannot point into device memory. So it gets copies,
// which for short rows are registers.
#define HETRUN_ROW(name, rows, row, columns) \
    real name[(columns) + 1];                \
    for (int h_c = 0; h_c < (columns); h_c++) name[h_c] = (rows)[(row) * (columns) + h_c]
#else
#define HETRUN_ROW(name, rows, row, columns) const real *name = (rows) + (row) * (columns)
#endif

KERNEL void add_items(GLOBAL sum_t *h_sums, GLOBAL const real *h_targets, GLOBAL const real *h_items,
                      i64 h_first, i64 h_outputs, i64 h_count, i64 h_first_item, i64 h_copies,
                      GLOBAL i64 *h_failure) {
    const i64 h_thread = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX;
#if HETRUN_SCATTER
    // Each thread takes whole terms. The groups are spread over the copies, so that few atomic
    // additions meet.
    hetrun_Misses h_misses = {0, 0};
    Sums h_own;
    h_own.hetrun_misses = &h_misses;
    h_own.hetrun_at = h_sums + GROUP_INDEX % h_copies * h_outputs;
    for (i64 h_n = h_thread; h_n < h_count * HETRUN_PARTNERS; h_n += GROUP_COUNT * GROUP_THREADS) {
        HETRUN_ROW(h_item, h_items, h_n / HETRUN_PARTNERS, HETRUN_ITEM_COLUMNS);
        HETRUN_ROW(h_target, h_targets, h_n % HETRUN_PARTNERS, HETRUN_TARGET_COLUMNS);
        scatter_(HETRUN_ARGUMENTS(h_item, h_target, h_own));
        if (h_misses.hetrun_has_nan) {
            *h_failure = 1 + h_first_item + h_n / HETRUN_PARTNERS;
            return;
        }
    }
#if HETRUN_COUNTS_MISSES
    if (h_misses.hetrun_count > 0)
        atomic_add_term(h_own.hetrun_at + HETRUN_OUTPUTS, (term_t)h_misses.hetrun_count * HETRUN_MISS_WEIGHT);
#endif
#else
    // Each thread has one output of one copy, and takes that copy's blocks of items. Its neighbours
    // read the same item at the same time.
    if (h_thread >= h_copies * h_outputs) return;
    const i64 h_j = h_first + h_thread % h_outputs;
#if HETRUN_TARGETS
    HETRUN_ROW(h_target, h_targets, h_j, HETRUN_TARGET_COLUMNS);
#endif
    sum_t h_sum = h_sums[h_thread];
    for (i64 h_start = h_thread / h_outputs * HETRUN_BLOCK; h_start < h_count; h_start += h_copies * HETRUN_BLOCK) {
        const int h_rows = h_count - h_start < HETRUN_BLOCK ? h_count - h_start : HETRUN_BLOCK;
        real h_part = 0;
        for (int h_i = 0; h_i < h_rows; h_i++) {
            HETRUN_ROW(h_item, h_items, h_start + h_i, HETRUN_ITEM_COLUMNS);
#if HETRUN_PAIRS
            for (i64 h_t = 0; h_t < HETRUN_PARTNERS; h_t++) {
                HETRUN_ROW(h_target, h_targets, h_t, HETRUN_TARGET_COLUMNS);
                h_part += term_(h_item, h_target, h_j);
                if (h_t % 512 == 511) h_sum = add_wide_term(h_sum, h_part), h_part = 0;
            }
#else
            h_part += term_(HETRUN_ARGUMENTS(h_item, h_target, h_j));
#endif
        }
        h_sum = add_wide_term(h_sum, h_part);
    }
    h_sums[h_thread] = h_sum;
#endif
}
