// Joins the copies of an output on the device, as the core's join.rs does on the host. copies.rs
// launches this until few copies are left.

#if KEEPS_BEST
FUNCTION bool is_better(GLOBAL const u64 *a, GLOBAL const u64 *b) { return a[0] != b[0] ? a[0] > b[0] : a[1] > b[1]; }

// Counts the words that each list contributes, and merges from the back, where that overwrites nothing.
FUNCTION void join_record(GLOBAL u64 *to, GLOBAL const u64 *from) {
    int kept = RECORD_WORDS, taken = 0;
    while (kept > 0 && is_better(from + taken, to + kept - 2)) kept -= 2, taken += 2;
    while (taken > 0) {
        const int at = kept + taken - 2;
        GLOBAL const u64 *last = kept > 0 && is_better(from + taken - 2, to + kept - 2) ? to + (kept -= 2) : from + (taken -= 2);
        to[at] = last[0], to[at + 1] = last[1];
    }
}
typedef u64 word_t;
#elif IS_SHIFTED
FUNCTION void join_record(GLOBAL double *to, GLOBAL const double *from) {
    if (from[1] == 0) return;
    const double own = to[1] == 0 ? from[0] : to[0], shift = fmax(own, from[0]);
    // The comparisons keep an infinite shift from giving NaN.
    const double a = own == shift ? 1 : exp(own - shift), b = from[0] == shift ? 1 : exp(from[0] - shift);
    to[0] = shift;
    for (int at = 1; at < RECORD_WORDS; at++) to[at] = to[at] * a + from[at] * b;
}
typedef double word_t;
#else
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
typedef sum_t word_t;
#endif

// The first `kept` of the `records` each take in those that lie a multiple of `kept` further on.
KERNEL void join_copies(GLOBAL word_t *words, i64 kept, i64 records) {
    const i64 own = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX;
    if (own >= kept) return;
    for (i64 other = own + kept; other < records; other += kept)
        join_record(words + own * RECORD_WORDS, words + other * RECORD_WORDS);
}
