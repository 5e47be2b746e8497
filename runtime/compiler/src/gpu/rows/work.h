// What one launch has to do, and how it is divided. This precedes the user's source.
//
// A *lane* is what stays with a thread: an output, or in a scatter a target. The rows that pass it
// are cut into *segments*, and those are dealt to *shares*. Unless the kernel is a scatter, each
// share has its own copy of the output, and so needs no atomics.

// The rows that pass are the items, but for a sum over pairs the targets, once for each item.
#define HETRUN_PASSES_TARGETS (HETRUN_PAIRS && !HETRUN_SCATTER)
#define HETRUN_HOLDS_TARGETS (HETRUN_TARGET_COLUMNS && !HETRUN_PASSES_TARGETS)
// The most terms that are summed in `real`.
#define HETRUN_SEGMENT_TERMS 512

#ifdef __OPENCL_VERSION__
#define HETRUN_RESTRICT restrict
#define HETRUN_ALIGNED_ROWS(rows, bytes) (rows)
#else
#define HETRUN_RESTRICT __restrict__
#define HETRUN_ALIGNED_ROWS(rows, bytes) ((const real *)__builtin_assume_aligned(rows, bytes))
#endif

// Declares a row for the user's function. Under OpenCL its plain pointers cannot point into device
// or shared memory. So it gets a copy, which for a short row is registers.
#define HETRUN_COPY_ROW(name, from, columns) \
    real name[(columns) + 1];                \
    for (int h_c = 0; h_c < (columns); h_c++) name[h_c] = (from)[h_c]
#if defined(__OPENCL_VERSION__) && !HETRUN_ROWS_STAY
#define HETRUN_ROW HETRUN_COPY_ROW
#else
#define HETRUN_ROW(name, from, columns) hetrun_Row name = (from)
#endif

typedef struct {
    hetrun_Context h_context;
    GLOBAL sum_t *h_sums;
    GLOBAL const real *h_items, *h_resident;
    // The words in a copy, and the output of the first lane.
    i64 h_copy_words, h_first_output;
    i64 h_resident_rows, h_lanes, h_shares, h_segments;
    int h_item_count;
    // A segment has so many items at most, and so many segments cover the items once.
    int h_segment_items, h_item_segments;
    // The user's number of the first item that has failed.
    hetrun_index h_failed_row;
#if HETRUN_SCATTER
    Sums h_own;
#endif
} h_Work;

// Rows that pass, and in a sum over pairs the items that they pass for.
typedef struct {
    i64 h_start;
    int h_rows, h_first_item, h_items;
} h_Segment;

FUNCTION i64 h_covering(i64 h_count, i64 h_size) { return (h_count + h_size - 1) / h_size; }

FUNCTION i64 h_least(i64 h_a, i64 h_b) { return h_a < h_b ? h_a : h_b; }

FUNCTION i64 h_one_or_more(i64 h_count) { return h_count > 1 ? h_count : 1; }

// A scatter has no copy for each share, and so takes the `h_filling` ones that the launch has threads for.
FUNCTION void h_divide(h_Work *h_work, i64 h_filling) {
    if (HETRUN_SCATTER) h_work->h_shares = h_one_or_more(h_filling);
    const i64 h_count = h_work->h_item_count, h_shares = h_work->h_shares;
    // The bits of a reproducible sum depend on where its segments end.
    if (REPRODUCIBLE && HETRUN_SUM && !HETRUN_SCATTER)
        h_work->h_segment_items = h_work->h_context.h_constants->h_block;
    else if (HETRUN_PASSES_TARGETS)
        h_work->h_segment_items = h_one_or_more(HETRUN_SEGMENT_TERMS / h_one_or_more(h_work->h_resident_rows));
    else
        h_work->h_segment_items = h_covering(h_count, h_shares * h_covering(h_count, h_shares * HETRUN_SEGMENT_TERMS));
    h_work->h_segments = h_work->h_item_segments = h_covering(h_count, h_work->h_segment_items);
    if (HETRUN_PASSES_TARGETS) h_work->h_segments *= h_covering(h_work->h_resident_rows, HETRUN_SEGMENT_TERMS);
}

// Neighbouring segments have the same targets, which a warp then reads once.
FUNCTION h_Segment h_segment_at(const h_Work *h_work, i64 h_index) {
    const i64 h_piece = HETRUN_PASSES_TARGETS ? h_index / h_work->h_item_segments : 0;
    const int h_first = (h_index - h_piece * h_work->h_item_segments) * h_work->h_segment_items;
    const int h_items = h_least(h_work->h_item_count - h_first, h_work->h_segment_items);
    h_Segment h_segment = {h_first, h_items, 0, 1};
    if (HETRUN_PASSES_TARGETS) {
        h_segment.h_start = h_piece * HETRUN_SEGMENT_TERMS;
        h_segment.h_rows = h_least(h_work->h_resident_rows - h_segment.h_start, HETRUN_SEGMENT_TERMS);
        h_segment.h_first_item = h_first, h_segment.h_items = h_items;
    }
    return h_segment;
}

// `h_results` has the word for a failure, if the kernel may fail, and then the items' outputs.
#define HETRUN_ENTRY(name)                                                                                          \
    KERNEL void name(GLOBAL sum_t *HETRUN_RESTRICT h_sums, GLOBAL const hetrun_Constants *HETRUN_RESTRICT h_params, \
                     GLOBAL const real *HETRUN_RESTRICT h_items, i64 h_first, i64 h_words, i64 h_count,             \
                     i64 h_first_item, i64 h_copies, GLOBAL u64 *HETRUN_RESTRICT h_results)

// All threads of a group must reach these two, which use the entry's arguments.
#define HETRUN_OPEN_WORK(work)                                                                                  \
    int h_failures = 0;                                                                                         \
    h_Work work;                                                                                                \
    work.h_context = h_open(h_params, &h_failures), work.h_failed_row = 0;                                      \
    work.h_sums = h_sums, work.h_copy_words = h_words, work.h_shares = h_copies;                                \
    work.h_items = HETRUN_ALIGNED_ROWS(h_items, HETRUN_ITEM_ALIGNMENT), work.h_item_count = h_count;            \
    work.h_resident = HETRUN_ALIGNED_ROWS(HETRUN_TABLE(real, h_params, h_bytes), 16);                           \
    work.h_resident_rows = h_params->h_rows;                                                                    \
    HETRUN_OPEN_LANES(work)
// The failure comes last: before the barrier that closes the bins, PoCL 3.1 loses it.
#define HETRUN_CLOSE_WORK(work) \
    HETRUN_CLOSE_LANES;         \
    if (h_failures) *h_results = h_failure_word(h_failures, work.h_failed_row)

#if HETRUN_SCATTER
// The groups are spread over the copies, so that few atomic additions meet.
#define HETRUN_OPEN_LANES(work)                                                                                \
    SHARED sum_t h_bins[HETRUN_BINS + 1];                                                                      \
    SHARED unsigned h_tallies[HETRUN_TALLIES + 1];                                                             \
    i64 h_misses = 0;                                                                                          \
    const Sums h_all = {h_sums + GROUP_INDEX % h_copies * h_words, h_bins, h_tallies, &h_misses, &h_failures}; \
    work.h_own = h_open_bins(h_all);                                                                           \
    work.h_first_output = 0, work.h_lanes = HETRUN_PAIRS ? work.h_resident_rows : 1
#define HETRUN_CLOSE_LANES h_close_bins(h_all)
#else
#define HETRUN_OPEN_LANES(work) work.h_first_output = h_first / HETRUN_WORDS, work.h_lanes = h_words / HETRUN_WORDS
#define HETRUN_CLOSE_LANES
#endif

// As mod.rs reads it. One word, so that two threads cannot mix their reports.
FUNCTION u64 h_failure_word(int h_failures, i64 h_row) {
    u64 h_cause = 1;
#pragma unroll 1
    for (; !(h_failures & 1); h_failures >>= 1) h_cause++;
    return (u64)h_row << 8 | h_cause;
}
