// The conformance suite's kernel. probe.rs has the same terms, and defines ITEM_WORDS and STYLE.

#define COVERING 0
#define FIXED 1
#define SCATTER 2

FUNCTION term_t term(GLOBAL const int *params, GLOBAL const int *item, i64 i, i64 j) {
    // The last words of an item and of the parameters count, so that a short copy shows.
    const i64 whole = (i64)item[ITEM_WORDS - 1] * (j % 7 + 1) + params[params[0] - 1] + i % 3;
#if HETRUN_SIGNED || HETRUN_UNSIGNED
    return (u64)whole * 0x100000001;
#else
    return item[ITEM_WORDS - 1] == POISON ? (term_t)bits_float(0x7fc00000) : (term_t)whole * 0.375f;
#endif
}

KERNEL void add_items(GLOBAL sum_t *sums, GLOBAL const int *params, GLOBAL const int *items,
                      i64 first_output, i64 output_count, i64 item_count,
                      i64 first_item, i64 copies, GLOBAL term_t *item_outputs) {
    const i64 thread = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX, threads = GROUP_COUNT * GROUP_THREADS;
    for (i64 value = thread; value < item_count * ITEM_OUTPUTS; value += threads) {
        const i64 i = value / (ITEM_OUTPUTS ? ITEM_OUTPUTS : 1);
        item_outputs[value] = term(params, items + i * ITEM_WORDS, first_item + i, value - i * ITEM_OUTPUTS);
    }
#if STYLE == SCATTER
    for (i64 i = thread; i < item_count; i += threads)
        for (i64 j = 0; j < output_count; j++)
            atomic_add_term(sums + GROUP_INDEX % copies * output_count + j,
                            term(params, items + i * ITEM_WORDS, first_item + i, first_output + j));
#elif STYLE == FIXED
    // Each thread gets its output from its mirror image in the group.
    SHARED i64 outputs[64];
    outputs[63 - THREAD_INDEX] = GROUP_INDEX * 64 + THREAD_INDEX;
    BARRIER();
    const i64 j = outputs[THREAD_INDEX];
    for (i64 i = 0; i < item_count && j < output_count; i++)
        sums[j] = add_term(sums[j], term(params, items + i * ITEM_WORDS, first_item + i, first_output + j));
#else
    for (i64 i = thread / output_count; i < item_count && thread < copies * output_count; i += copies)
        sums[thread] = add_wide_term(sums[thread], term(params, items + i * ITEM_WORDS, first_item + i,
                                                        first_output + thread % output_count));
#endif
}
