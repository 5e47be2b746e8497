// Fits loops.c to a function of rows of reals, which generate.rs has given a trailing underscore.

typedef real h_param_t;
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
#define HETRUN_TARGET(name, t) HETRUN_ROW(name, h_params, t, HETRUN_TARGET_COLUMNS)

#define HETRUN_TERM(item, target, i, j) term_(HETRUN_ARGUMENTS(item, target, j))

#define HETRUN_OPEN_SUMS(name, at)   \
    hetrun_Misses h_misses = {0, 0}; \
    Sums name;                       \
    name.hetrun_misses = &h_misses;  \
    name.hetrun_at = at
#define HETRUN_SCATTER_ONE(item, target, i, sums)   \
    scatter_(HETRUN_ARGUMENTS(item, target, sums)); \
    if (h_misses.hetrun_has_nan) {                  \
        *h_results = 1 + h_first_item + (i);        \
        return;                                     \
    }
#define HETRUN_CLOSE_SUMS(sums)                            \
    if (HETRUN_COUNTS_MISSES && h_misses.hetrun_count > 0) \
    atomic_add_term(sums.hetrun_at + HETRUN_OUTPUTS, (term_t)h_misses.hetrun_count * HETRUN_MISS_WEIGHT)

