// Takes all pairs of a call: across outputs, where a vector holds the terms of several outputs for
// one pair, or by panels, where it holds those of several rows for one output.

// The arguments of hetrun_add. With a cut-off, its items are targets and its resident rows items.
typedef struct {
    const real *h_items, *h_resident;
    long h_first_item, h_count;
    // A scatter takes all its outputs as one.
    hetrun_index h_first, h_outputs;
    double *h_words;
} h_Job;

#if !HETRUN_CUTOFF

// Terms that are summed in `real` before their sum joins the double.
#define HETRUN_RUN 512
// The outputs that are summed side by side. With many values, those fill the vectors.
#define HETRUN_WIDTH (HETRUN_VALUES > 16 ? 8 : 64)
#define HETRUN_ACROSS_OUTPUTS (HETRUN_SUM && !HETRUN_SCATTER && !HETRUN_STRIDED)

#if HETRUN_ACROSS_OUTPUTS
// clang makes no vectors of a loop that it is told to unroll.
#if HETRUN_ACROSS_ROWS && HETRUN_VALUES == 1 && !HETRUN_WIDE_ROWS && !HETRUN_GROUPS_CALLS && !defined(__clang__)
#define HETRUN_UNROLL_LANES _Pragma("GCC unroll 16")
#else
#define HETRUN_UNROLL_LANES
#endif
#if HETRUN_VALUES > 16
#define HETRUN_PLACE(v, k) ((k) * HETRUN_VALUES + (v))
#else
#define HETRUN_PLACE(v, k) ((v) * HETRUN_WIDTH + (k))
#endif

// Each of h_width outputs, from the call's h_from on, gets its terms in their order.
static void h_add_across_outputs(hetrun_Context h_context, h_Job h_job, hetrun_index h_from, int h_width) {
    const hetrun_index h_first = h_job.h_first + h_from;
#if HETRUN_TARGET_PANEL
    real h_panel[HETRUN_TARGET_COLUMNS * HETRUN_WIDTH] __attribute__((aligned(64)));
    h_transpose(h_panel, HETRUN_WIDTH, h_job.h_resident + (long)h_first * HETRUN_TARGET_COLUMNS, h_width,
                HETRUN_TARGET_COLUMNS);
#endif
#if HETRUN_GROUPS_CALLS
    // A step of a vector loop fills a vector of the narrowest type in it. With these bytes it takes
    // several vectors of reals, whose calls of a math function then follow each other and overlap.
    unsigned char h_bytes[HETRUN_WIDTH] = {0};
#endif
    const long h_partners = HETRUN_PARTNERS, h_terms = h_job.h_count * h_partners;
    for (long h_run = 0, h_i = 0, h_t = 0; h_run < h_terms; h_run += HETRUN_RUN) {
        real h_parts[HETRUN_VALUES * HETRUN_WIDTH] __attribute__((aligned(64))) = {0};
        for (long h_n = h_run; h_n < hetrun_min(h_run + HETRUN_RUN, h_terms); h_n++) {
            h_context.h_item_row = h_job.h_first_item + h_i;
            real h_new[HETRUN_VALUES * HETRUN_WIDTH] __attribute__((aligned(64)));
            HETRUN_SHARED_ROW(h_item, h_job.h_items + h_i * HETRUN_ITEM_COLUMNS, HETRUN_ITEM_COLUMNS);
#if HETRUN_PAIRS
            HETRUN_SHARED_ROW(h_target, h_job.h_resident + h_t * HETRUN_TARGET_COLUMNS, HETRUN_TARGET_COLUMNS);
#endif
            HETRUN_UNROLL_LANES for (int h_k = 0; h_k < h_width; h_k++) {
                const hetrun_index h_j = h_first + h_k;
#if HETRUN_GROUPS_CALLS
                h_bytes[h_k] += h_n;
#endif
#if HETRUN_TARGET_PANEL
                HETRUN_COPY_ROW(h_target, h_panel, HETRUN_WIDTH, h_k, HETRUN_TARGET_COLUMNS);
#elif !HETRUN_PAIRS
                const real *h_target = h_job.h_resident + (long)h_j * HETRUN_TARGET_COLUMNS;
#endif
                real h_out[HETRUN_VALUES];
                h_context.h_target_row = HETRUN_PAIRS ? (hetrun_index)h_t : h_j;
                h_pair(h_context, h_item, h_target, h_j, h_out);
                for (int h_v = 0; h_v < HETRUN_VALUES; h_v++) {
                    if (HETRUN_ADDS_LATER) h_new[HETRUN_PLACE(h_v, h_k)] = h_out[h_v];
                    else h_parts[HETRUN_PLACE(h_v, h_k)] += h_out[h_v];
                }
            }
            for (int h_v = 0; h_v < HETRUN_ADDS_LATER * HETRUN_VALUES; h_v++)
                for (int h_k = 0; h_k < h_width; h_k++) h_parts[HETRUN_PLACE(h_v, h_k)] += h_new[HETRUN_PLACE(h_v, h_k)];
            if (++h_t == h_partners) h_t = 0, h_i++;
        }
        for (int h_k = 0; h_k < h_width; h_k++)
            for (int h_v = 0; h_v < HETRUN_VALUES; h_v++)
                h_job.h_words[((long)h_from + h_k) * HETRUN_WORDS + h_v] += h_parts[HETRUN_PLACE(h_v, h_k)];
    }
#if HETRUN_GROUPS_CALLS
    __asm__("" : : "r"(h_bytes) : "memory");
#endif
}
#endif

#if HETRUN_SHARES_LINES || HETRUN_SUMS_ROWS
static real h_term_of(hetrun_Context h_context, const real *h_item, const real *h_target, hetrun_index h_j) {
    real h_term;
    h_context.h_target_row = h_j;
    h_pair(h_context, h_item, h_target, h_j, &h_term);
    return h_term;
}

// Takes the first few of h_left targets together, and returns how many. Only fast math makes
// vectors of these plain sums.
static int h_add_together(hetrun_Context h_context, h_Panel h_panel, const real *h_other, hetrun_index h_j,
                          hetrun_index h_left, double *restrict h_sums) {
#if HETRUN_SHARES_LINES
    // Neighbours in a grid differ in their last column only. Once the compiler knows that, it does
    // the work on the other columns once for four of them.
    enum { h_last = HETRUN_TARGET_COLUMNS - 1 };
    const real(*h_four)[h_last + 1] = (const void *)h_other;
    int h_is_line = h_left >= 4;
    for (int h_t = 1; h_t < 4 && h_is_line; h_t++)
        h_is_line = !__builtin_memcmp(h_four[0], h_four[h_t], h_last * sizeof(real));
    if (h_is_line) {
        HETRUN_COPY_ROW(h_own, h_other, 1, 0, h_last + 1);
        real h_line[4] = {0};
        for (int h_r = 0; h_r < h_panel.h_count; h_r++) {
            HETRUN_ROW;
            HETRUN_UNROLL for (int h_t = 0; h_t < 4; h_t++) {
                h_own[h_last] = h_four[h_t][h_last];
                h_line[h_t] += h_term_of(h_at_row(h_context, h_panel, h_r), h_row, h_own, h_j + h_t);
            }
        }
        for (int h_t = 0; h_t < 4; h_t++) h_sums[h_t] += h_line[h_t];
        return 4;
    }
#endif
    if (!HETRUN_SUMS_ROWS || h_left < 2) return 0;
    // Two outputs at once share their loads, and fill each other's waits.
    HETRUN_SHARED_ROW(h_two, h_other, 2 * HETRUN_TARGET_COLUMNS);
    real h_a = 0, h_b = 0;
    for (int h_r = 0; h_r < h_panel.h_count; h_r++) {
        HETRUN_ROW;
        h_a += h_term_of(h_at_row(h_context, h_panel, h_r), h_row, h_two, h_j);
        h_b += h_term_of(h_at_row(h_context, h_panel, h_r), h_row, h_two + HETRUN_TARGET_COLUMNS, h_j + 1);
    }
    h_sums[0] += h_a, h_sums[1] += h_b;
    return 2;
}
#else
#define h_add_together(...) 0
#endif

// For the call's outputs from h_from on.
static long h_add_by_panels(hetrun_Context h_context, h_Job h_job, hetrun_index h_from) {
    const long h_all = HETRUN_PAIRS ? HETRUN_PARTNERS : h_job.h_count;
    for (long h_start = 0; h_start < h_all; h_start += HETRUN_PANEL_ROWS) {
        h_Panel h_panel = {(HETRUN_PAIRS ? h_job.h_resident : h_job.h_items) + h_start * HETRUN_COLUMNS,
                           hetrun_min(h_all - h_start, HETRUN_PANEL_ROWS),
                           h_start + (HETRUN_PAIRS ? 0 : h_job.h_first_item)};
#if HETRUN_ACROSS_ROWS
        real h_columns[HETRUN_COLUMNS * HETRUN_PANEL_ROWS] __attribute__((aligned(64)));
        h_transpose(h_columns, HETRUN_PANEL_ROWS, h_panel.h_values, h_panel.h_count, HETRUN_COLUMNS);
        h_panel.h_values = h_columns;
#endif
        for (long h_i = 0; h_i < (HETRUN_PAIRS ? h_job.h_count : 1); h_i++)
            for (hetrun_index h_k = h_from; h_k < h_job.h_outputs;) {
                const hetrun_index h_j = h_job.h_first + h_k;
                const real *h_other = HETRUN_PAIRS ? h_job.h_items + h_i * HETRUN_ITEM_COLUMNS
                                                   : h_job.h_resident + (long)h_j * HETRUN_TARGET_COLUMNS;
                double *h_words = h_job.h_words + (long)h_k * HETRUN_WORDS;
                h_context.h_item_row = h_job.h_first_item + h_i, h_context.h_target_row = h_j;
                const int h_taken = h_add_together(h_context, h_panel, h_other, h_j, h_job.h_outputs - h_k, h_words);
                const long h_failed = h_taken ? -1 : h_add_panel(h_context, h_panel, h_other, h_j, h_words);
                if (h_failed >= 0) return h_failed;
                h_k += h_taken ? h_taken : 1;
            }
    }
    return -1;
}

static long h_add_pairs(hetrun_Context h_context, h_Job h_job) {
    hetrun_index h_done = 0;
#if HETRUN_ACROSS_OUTPUTS
    const bool h_fills_vectors = (HETRUN_PAIRS ? HETRUN_PARTNERS : h_job.h_count) >= HETRUN_LANE_GROUP;
    if (!HETRUN_ACROSS_ROWS || (HETRUN_PAIRS && !h_fills_vectors)) {
        for (; h_done < h_job.h_outputs; h_done += HETRUN_WIDTH)
            h_add_across_outputs(h_context, h_job, h_done, hetrun_min(h_job.h_outputs - h_done, HETRUN_WIDTH));
        return -1;
    }
    if (!(HETRUN_SHARES_LINES && h_fills_vectors) && !(HETRUN_SUMS_ROWS && h_job.h_count >= HETRUN_PANEL_ROWS))
        for (; h_done <= h_job.h_outputs - HETRUN_WIDTH; h_done += HETRUN_WIDTH)
            h_add_across_outputs(h_context, h_job, h_done, HETRUN_WIDTH);
#endif
    return h_done < h_job.h_outputs ? h_add_by_panels(h_context, h_job, h_done) : -1;
}

#endif

