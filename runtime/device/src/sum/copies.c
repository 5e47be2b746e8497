// Joins the copies of an output on the device. copies.rs launches this until one copy is left.

FUNCTION void join_record(GLOBAL sum_t *to, GLOBAL const sum_t *from) {
#if defined(SUM_SCALE)
    // Atomic additions may have moved a sum a little way from SUM_INVALID.
    const i64 a = *to, b = *from, most = (i64)1 << 62;
    *to = -most < a && a < most && -most < b && b < most ? a + b : SUM_INVALID;
#elif HETRUN_RANKED
    if (*from > *to) *to = *from;
#else
    *to += *from;
#endif
}

// The first `kept` of the `records` each take in those that lie a multiple of `kept` further on.
KERNEL void join_copies(GLOBAL sum_t *sums, i64 kept, i64 records) {
    const i64 own = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX;
    if (own >= kept) return;
    for (i64 other = own + kept; other < records; other += kept) join_record(sums + own, sums + other);
}
