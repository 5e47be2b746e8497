// A GPU's loops around a user's function. This follows the user's source, whose macros are still in
// force: hence the h_ before each name. An adapter, rows.h or function.h, fits the loops to the
// source's dialect. Its macros may use the kernel's arguments. It defines:
//
//   h_param_t, h_item_t, h_result_t     the types behind h_params, h_items and h_results
//   HETRUN_PARTNERS                     the targets that each item is paired with, or 1
//   HETRUN_ITEM(name, i)                declares item i of this launch
//   HETRUN_TARGET(name, t)              declares target t
// For a term:
//   HETRUN_TERM(item, target, i, j)     the term
//   HETRUN_BLOCK                        the items that are summed in `real` before they join the
//                                       output, or 0 if each term joins it by itself
// For a scatter:
//   HETRUN_OPEN_SUMS(name, at)          declares a thread's Sums, for the copy of the output at `at`
//   HETRUN_SCATTER_ONE(item, target, i, sums)
//   HETRUN_CLOSE_SUMS(sums)

KERNEL void add_items(GLOBAL sum_t *h_sums, GLOBAL const h_param_t *h_params, GLOBAL const h_item_t *h_items,
                      i64 h_first, i64 h_outputs, i64 h_count, i64 h_first_item, i64 h_copies,
                      GLOBAL h_result_t *h_results) {
    const i64 h_thread = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX;
#if HETRUN_SCATTER
    // Each thread takes whole terms. The groups are spread over the copies, so that few atomic
    // additions meet.
    HETRUN_OPEN_SUMS(h_own, h_sums + GROUP_INDEX % h_copies * h_outputs);
    for (i64 h_n = h_thread; h_n < h_count * HETRUN_PARTNERS; h_n += GROUP_COUNT * GROUP_THREADS) {
        HETRUN_ITEM(h_item, h_n / HETRUN_PARTNERS);
        HETRUN_TARGET(h_target, h_n % HETRUN_PARTNERS);
        HETRUN_SCATTER_ONE(h_item, h_target, h_n / HETRUN_PARTNERS, h_own);
    }
    HETRUN_CLOSE_SUMS(h_own);
#else
    // Each thread has one output of one copy, and takes that copy's share of the items. Its
    // neighbours read the same item at the same time.
    if (h_thread >= h_copies * h_outputs) return;
    const i64 h_j = h_first + h_thread % h_outputs;
#if HETRUN_TARGETS
    HETRUN_TARGET(h_target, h_j);
#endif
    sum_t h_sum = h_sums[h_thread];
#if HETRUN_HAS_BLOCKS
    for (i64 h_start = h_thread / h_outputs * HETRUN_BLOCK; h_start < h_count; h_start += h_copies * HETRUN_BLOCK) {
        const int h_rows = h_count - h_start < HETRUN_BLOCK ? h_count - h_start : HETRUN_BLOCK;
        real h_part = 0;
        for (int h_i = 0; h_i < h_rows; h_i++) {
            HETRUN_ITEM(h_item, h_start + h_i);
#if HETRUN_PAIRS
            for (i64 h_t = 0; h_t < HETRUN_PARTNERS; h_t++) {
                HETRUN_TARGET(h_target, h_t);
                h_part += HETRUN_TERM(h_item, h_target, h_start + h_i, h_j);
                if (h_t % 512 == 511) h_sum = add_wide_term(h_sum, h_part), h_part = 0;
            }
#else
            h_part += HETRUN_TERM(h_item, h_target, h_start + h_i, h_j);
#endif
        }
        h_sum = add_wide_term(h_sum, h_part);
    }
#else
    for (i64 h_i = h_thread / h_outputs; h_i < h_count; h_i += h_copies) {
        HETRUN_ITEM(h_item, h_i);
        h_sum = add_wide_term(h_sum, HETRUN_TERM(h_item, h_target, h_i, h_j));
    }
#endif
    h_sums[h_thread] = h_sum;
#endif
}
