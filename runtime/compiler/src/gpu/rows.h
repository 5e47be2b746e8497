// Fits loops.c to a function of rows of reals, which generate.rs has given a trailing underscore.

#if !HETRUN_SUM || HETRUN_VALUES > 1 || HETRUN_CUTOFF || HETRUN_ARRAYS
#error "this form has no loops for GPUs"
#endif

typedef hetrun_Constants h_param_t;
typedef real h_item_t;
// A scatter that passes NaN to `add` stores 1 plus the item's number here.
typedef i64 h_result_t;

#ifdef __OPENCL_VERSION__
// The function takes plain pointers, which here cannot point into device memory. So it gets copies,
// which for short rows are registers.
#define HETRUN_ROW(name, rows, row, columns) \
    real name[(columns) + 1];                \
    for (int h_c = 0; h_c < (columns); h_c++) name[h_c] = (rows)[(row) * (columns) + h_c]
#else
#define HETRUN_ROW(name, rows, row, columns) const real *name = (rows) + (row) * (columns)
#endif
#define HETRUN_ITEM(name, i) HETRUN_ROW(name, h_items, i, HETRUN_ITEM_COLUMNS)
#define HETRUN_TARGET(name, t) HETRUN_ROW(name, HETRUN_TABLE(real, h_params, h_bytes), t, HETRUN_TARGET_COLUMNS)

#define HETRUN_PARTNERS (HETRUN_PAIRS ? h_params->h_rows : 1)
#define HETRUN_HAS_BLOCKS 1
#define HETRUN_BLOCK h_params->h_block

FUNCTION hetrun_Context h_context_of(GLOBAL const h_param_t *h_params, i64 h_item_row, i64 h_target_row) {
    hetrun_Context h_context = h_open(h_params, 0);
    h_context.h_item_row = h_item_row, h_context.h_target_row = h_target_row;
    return h_context;
}

#if !HETRUN_SCATTER
FUNCTION real h_term_of(hetrun_Context h_context, const real *h_item, const real *h_target, i64 h_j) {
    real h_term;
    h_pair(h_context, h_item, h_target, h_j, &h_term);
    return h_term;
}
#endif

#if HETRUN_PAIRS
#define HETRUN_TERM(item, target, i, j) h_term_of(h_context_of(h_params, h_first_item + (i), h_t), item, target, j)
#elif HETRUN_TARGETS
#define HETRUN_TERM(item, target, i, j) h_term_of(h_context_of(h_params, h_first_item + (i), j), item, target, j)
#else
#define HETRUN_TERM(item, target, i, j) h_term_of(h_context_of(h_params, h_first_item + (i), 0), item, item, j)
#endif

#define HETRUN_OPEN_SUMS(name, at)   \
    hetrun_Misses h_misses = {0, 0}; \
    Sums name;                       \
    name.hetrun_misses = &h_misses;  \
    name.hetrun_at = at
#define HETRUN_SCATTER_ONE(item, target, i, sums)   \
    h_scatter(h_context_of(h_params, h_first_item + (i), h_n % HETRUN_PARTNERS), item, target, sums); \
    if (h_misses.hetrun_has_nan) {                  \
        *h_results = 1 + h_first_item + (i);        \
        return;                                     \
    }
#define HETRUN_CLOSE_SUMS(sums)                            \
    if (HETRUN_COUNTS_MISSES && h_misses.hetrun_count > 0) \
    atomic_add_term(sums.hetrun_at + HETRUN_OUTPUTS, (term_t)h_misses.hetrun_count * HETRUN_MISS_WEIGHT)

