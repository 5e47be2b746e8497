// Computes the terms of a panel of rows. Each lane of a vector computes one whole term, so the C
// compiler vectorises the CPU's loops without reordering any operation of the user's. lanes.rs
// chooses among them.

// The most reals that any CPU's vector holds, twice. A panel has room for whole groups.
#define HETRUN_LANE_GROUP 32
// The rows of a panel are items, unless a sum over all pairs has its targets there.
#define HETRUN_TARGET_LANES (HETRUN_PAIRS && !HETRUN_CUTOFF)
#define HETRUN_COLUMNS (HETRUN_TARGET_LANES ? HETRUN_TARGET_COLUMNS : HETRUN_ITEM_COLUMNS)
// The targets that each item is paired with.
#define HETRUN_PARTNERS (HETRUN_PAIRS ? h_context.h_constants->h_rows : 1)

typedef struct {
    // Column by column if HETRUN_ACROSS_ROWS, so that a vector loads one column of several rows.
    // Otherwise these are the table's own rows, or with a cut-off all resident rows.
    const real *h_values;
    int h_count;
    hetrun_index h_first_row;
    // With a cut-off, the resident row of each.
    const hetrun_RealBits *h_list;
} h_Panel;

static void h_transpose(real *restrict h_panel, int h_lanes, const real *h_rows, int h_count, int h_columns) {
    for (int h_r = 0; h_r < h_count; h_r++)
        for (int h_c = 0; h_c < h_columns; h_c++) h_panel[h_c * h_lanes + h_r] = h_rows[h_r * h_columns + h_c];
}

// One lane's row of a panel, as an array that the compiler keeps in registers.
#define HETRUN_COPY_ROW(name, panel, lanes, lane, columns) \
    real name[columns];                                    \
    HETRUN_UNROLL for (int h_c = 0; h_c < (columns); h_c++) name[h_c] = (panel)[h_c * (lanes) + (lane)]

// A row that all lanes share. A loop that reads it only under a condition gets no vectors, so a
// short one is read beforehand.
#if HETRUN_WIDE_ROWS
#define HETRUN_SHARED_ROW(name, row, columns) const real *name = (row)
#else
#define HETRUN_SHARED_ROW(name, row, columns) HETRUN_COPY_ROW(name, row, 1, 0, columns)
#endif
#define HETRUN_OTHER_COLUMNS (HETRUN_TARGET_LANES ? HETRUN_ITEM_COLUMNS : HETRUN_TARGET_COLUMNS)

// Declares h_row, which is row h_r of h_panel, as it pairs with the row h_other.
#if HETRUN_STRIDED
// The function's indices into this row have been multiplied by HETRUN_PANEL_ROWS.
#define HETRUN_ROW const real *h_row = h_panel.h_values + h_r
#elif HETRUN_ACROSS_ROWS
#define HETRUN_ROW HETRUN_COPY_ROW(h_row, h_panel.h_values, HETRUN_PANEL_ROWS, h_r, HETRUN_COLUMNS)
#elif HETRUN_CUTOFF
#define HETRUN_ROW                                                                                          \
    real h_row[HETRUN_COLUMNS];                                                                             \
    for (int h_c = 0; h_c < HETRUN_COLUMNS; h_c++)                                                          \
        h_row[h_c] = h_panel.h_values[h_c * h_context.h_constants->h_stride + h_panel.h_list[h_r]];         \
    for (int h_c = 0; h_c < HETRUN_PERIODS; h_c++) h_row[h_c] = h_image(h_context, h_c, h_row[h_c], h_other[h_c])
#else
#define HETRUN_ROW const real *h_row = h_panel.h_values + (long)h_r * HETRUN_COLUMNS
#endif

// The context, with the number of a panel's row. It has that of the other row already.
static hetrun_Context h_at_row(hetrun_Context h_context, h_Panel h_panel, int h_r) {
#if HETRUN_CUTOFF
    h_context.h_item_row = HETRUN_TABLE(int, h_context.h_constants, h_item_rows)[h_panel.h_list[h_r]];
#elif HETRUN_TARGET_LANES
    h_context.h_target_row = h_panel.h_first_row + h_r;
#else
    h_context.h_item_row = h_panel.h_first_row + h_r;
#endif
    return h_context;
}

#if !HETRUN_SCATTER
typedef real h_Terms[HETRUN_PANEL_ROWS];

// Whatever the function does with j or with the other row is done once for the whole panel.
static void h_compute(hetrun_Context h_context, h_Panel h_panel, const real *h_shared, hetrun_index h_j,
                      h_Terms *restrict h_terms) {
    HETRUN_SHARED_ROW(h_other, h_shared, HETRUN_OTHER_COLUMNS);
    for (int h_r = 0; h_r < h_panel.h_count; h_r++) {
        HETRUN_ROW;
        real h_out[HETRUN_VALUES];
        h_pair(h_at_row(h_context, h_panel, h_r), HETRUN_TARGET_LANES ? h_other : h_row,
               HETRUN_TARGET_LANES ? h_row : h_other, h_j, h_out);
        for (int h_v = 0; h_v < HETRUN_VALUES; h_v++) h_terms[h_v][h_r] = h_out[h_v];
    }
}
#endif

