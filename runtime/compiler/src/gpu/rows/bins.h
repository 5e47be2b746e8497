// A scatter's `Sums` and `add`. This precedes the user's source.
//
// A small output has bins in each group's shared memory: HETRUN_BIN_COLUMNS for each sum, so that
// the threads of a warp seldom meet. They join a copy in device memory when the group ends.

#define HETRUN_BINS (HETRUN_OUTPUTS * HETRUN_BIN_COLUMNS)
// Terms of 1 are counted, since a GPU adds only 32-bit integers to shared memory in one step. In
// fixed point each term must be rounded by itself.
#ifdef SUM_SCALE
#define HETRUN_TALLIES 0
#else
#define HETRUN_TALLIES HETRUN_BINS
#endif

#ifdef __OPENCL_VERSION__
#define HETRUN_IN_GROUP __local
#define hetrun_tally atomic_inc
FUNCTION void hetrun_add_to_bin(volatile __local sum_t *h_bin, sum_t h_term) {
    volatile __local u64 *h_bits = (volatile __local u64 *)h_bin;
#ifdef SUM_SCALE
    atom_add(h_bits, (u64)h_term);
#else
    for (u64 h_old = *h_bits, h_seen; (h_seen = atom_cmpxchg(h_bits, h_old, as_ulong(as_double(h_old) + h_term))) != h_old;)
        h_old = h_seen;
#endif
}
#else
#define HETRUN_IN_GROUP
#define hetrun_tally(at) atomicAdd(at, 1u)
#ifdef SUM_SCALE
#define hetrun_add_to_bin(bin, term) hetrun_atomic_add(bin, (u64)(term))
#else
#define hetrun_add_to_bin atomic_add_term
#endif
#endif

typedef struct {
    // The group's copy of the output, and the thread's column of the bins.
    GLOBAL sum_t *h_copy;
    HETRUN_IN_GROUP sum_t *h_bins;
    HETRUN_IN_GROUP unsigned *h_tallies;
    // The thread's count of indices outside the output, and its context's failures.
    i64 *h_misses;
    int *h_failures;
} Sums;

// The index is a real number, so that -0.5 misses the output, and NaN is seen.
FUNCTION void add(Sums h_own, term_t h_index, real h_value) {
    if (!(h_index >= 0 && h_index < HETRUN_OUTPUTS)) {
        ++*h_own.h_misses;
        *h_own.h_failures |= h_index != h_index;
        return;
    }
    const hetrun_index h_j = h_index;
    term_t h_term = h_value;
#if HETRUN_BINS && defined(SUM_SCALE)
    const sum_t h_quanta = add_wide_term(0, h_term);
    if (h_quanta != SUM_INVALID) {
        hetrun_add_to_bin(h_own.h_bins + h_j * HETRUN_BIN_COLUMNS, h_quanta);
        return;
    }
#elif HETRUN_BINS
    if (h_term != 1) {
        hetrun_add_to_bin(h_own.h_bins + h_j * HETRUN_BIN_COLUMNS, h_term);
        return;
    }
    if (hetrun_tally(h_own.h_tallies + h_j * HETRUN_BIN_COLUMNS) != ~0u) return;
    // The tally has wrapped.
    h_term = 0x1p32;
#endif
    atomic_add_term(h_own.h_copy + h_j, h_term);
}

// All threads of a group must call these two, with its whole arrays.
FUNCTION Sums h_open_bins(Sums h_all) {
#if HETRUN_BINS
    for (int h_at = THREAD_INDEX; h_at < HETRUN_BINS; h_at += GROUP_THREADS) {
        h_all.h_bins[h_at] = 0;
        if (HETRUN_TALLIES) h_all.h_tallies[h_at] = 0;
    }
    BARRIER();
    h_all.h_bins += THREAD_INDEX % HETRUN_BIN_COLUMNS;
    if (HETRUN_TALLIES) h_all.h_tallies += THREAD_INDEX % HETRUN_BIN_COLUMNS;
#endif
    return h_all;
}

FUNCTION void h_close_bins(Sums h_all) {
#if HETRUN_BINS
    BARRIER();
    for (int h_j = THREAD_INDEX; h_j < HETRUN_OUTPUTS; h_j += GROUP_THREADS) {
        sum_t h_sum = 0;
#pragma unroll 1
        for (int h_c = 0; h_c < HETRUN_BIN_COLUMNS; h_c++) {
            // Neighbours start in different banks.
            const int h_at = h_j * HETRUN_BIN_COLUMNS + (h_j + h_c) % HETRUN_BIN_COLUMNS;
            h_sum += h_all.h_bins[h_at] + (HETRUN_TALLIES ? h_all.h_tallies[h_at] : 0);
        }
#ifdef SUM_SCALE
        if (h_sum != 0) hetrun_atomic_add(h_all.h_copy + h_j, (u64)h_sum);
#else
        if (h_sum != 0) atomic_add_term(h_all.h_copy + h_j, h_sum);
#endif
    }
#endif
    if (HETRUN_COUNTS_MISSES && *h_all.h_misses > 0)
        atomic_add_term(h_all.h_copy + HETRUN_OUTPUTS, (term_t)*h_all.h_misses * HETRUN_MISS_WEIGHT);
}
