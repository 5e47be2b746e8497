// A scatter's `Sums` and `add` on the CPU. This precedes the user's source.

// What the calls of `add` for one pair have left to scatter.c.
typedef struct {
    // Those whose index lay outside the output, and whether one was NaN.
    int hetrun_misses, hetrun_has_nan;
    // If HETRUN_DEFERS_ADDS, the first call is only noted here.
    int hetrun_calls;
    hetrun_index hetrun_place;
    real hetrun_value;
} hetrun_Adds;

typedef struct { double *hetrun_at; hetrun_Adds *hetrun_adds; } Sums;

#if HETRUN_SCATTER
// The index is a real number, so that -0.5 misses the output, and NaN is seen.
HETRUN_INLINE void add(Sums sums, double index, real value) {
#if !HETRUN_TRIAL
    hetrun_Adds *adds = sums.hetrun_adds;
    const int is_first = adds->hetrun_calls++ == 0;
    if (!(index >= 0 && index < HETRUN_OUTPUTS)) {
        adds->hetrun_misses++;
        adds->hetrun_has_nan |= index != index;
    } else if (HETRUN_DEFERS_ADDS && is_first) {
        adds->hetrun_place = index, adds->hetrun_value = value;
    } else {
        sums.hetrun_at[(long)index] += value;
    }
#endif
}
#endif

