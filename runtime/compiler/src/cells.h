// Finds the items that may lie within the cut-off of a target. This precedes the user's source.
//
// cells.rs has cut the items into slabs along one axis, cut each slab into pillars along the next,
// and sorted each pillar by its height along the third. With fewer dimensions the first axes are
// flat, and further dimensions are not used here. Coordinates are those inside the period.
//
//   h_Walk walk = h_start_walk(context, target);
//   while (h_next_run(context, &walk)) ... the resident rows from walk.h_from to walk.h_to ...
//
// No row comes twice, but some are too far: test each with h_image and h_is_near. The user's row
// numbers are HETRUN_TABLE(int, constants, h_item_rows)[resident row], and
// HETRUN_TABLE(int, constants, h_target_rows)[the job's item].

#define HETRUN_FLAT_AXES (HETRUN_DIMENSIONS < 3 ? 3 - HETRUN_DIMENSIONS : 0)

// A slab of pillars, or a pillar of rows. A pillar has a bucket for each row, and one for its end.
// Bucket b holds the first row whose (height - h_floor) * h_scale is b or more.
typedef struct {
    real h_low, h_high, h_floor, h_scale;
    int h_first, h_count;
} h_Cell;

// Parts of a cell, counted from its first. Around a period they start below 0 or end past the count.
typedef struct { int h_next, h_end; } h_Span;

typedef struct {
    real h_at[3], h_periods[3];
    // More than all rounding can move a coordinate.
    real h_margin;
    // The squares of the cut-off, and of what the slab's distance leaves of it.
    real h_square, h_slab_square;
    h_Span h_slabs, h_pillars, h_rows;
    int h_first_pillar, h_pillar_count, h_first_row, h_row_count;
    int h_from, h_to;
} h_Walk;

// How many of the cells lie wholly below a place, or if h_is_end, begin at or below it.
HETRUN_INLINE int h_cells_before(HETRUN_GLOBAL const h_Cell *h_cells, int h_count, real h_place, bool h_is_end) {
    int h_first = 0;
    while (h_count > 0) {
        const int h_half = h_count / 2;
        const bool h_is_before =
            h_is_end ? h_cells[h_first + h_half].h_low <= h_place : h_cells[h_first + h_half].h_high < h_place;
        h_first += h_is_before ? h_count - h_half : 0;
        h_count = h_half;
    }
    return h_first;
}

// The rows of a pillar below a height: at most all of them, or if h_is_end, at least.
HETRUN_INLINE int h_rows_before(hetrun_Context h_context, int h_pillar, real h_height, bool h_is_end) {
    const h_Cell h_cell = HETRUN_TABLE(h_Cell, h_context.h_constants, h_pillars)[h_pillar];
    const real h_scaled = (h_height - h_cell.h_floor) * h_cell.h_scale;
    const int h_bucket = !(h_scaled > 0) ? 0 : h_scaled < h_cell.h_count - 1 ? (int)h_scaled : h_cell.h_count - 1;
    HETRUN_GLOBAL const int *h_starts =
        HETRUN_TABLE(int, h_context.h_constants, h_buckets) + h_cell.h_first + h_pillar + h_bucket;
    int h_least = h_starts[0], h_most = h_starts[1];
    // Only where the heights are uneven does a bucket hold so many.
    while (h_most - h_least > 8) {
        const int h_middle = h_least + (h_most - h_least) / 2;
        if (HETRUN_TABLE(real, h_context.h_constants, h_heights)[h_cell.h_first + h_middle] < h_height)
            h_least = h_middle;
        else
            h_most = h_middle;
    }
    return h_is_end ? h_most : h_least;
}

// Sets `span` to the parts within the root of `square` along an axis. `before` is an expression of
// h_place and h_is_end.
#define HETRUN_FIND(span, walk, axis, square, count, before)                                 \
    do {                                                                                     \
        const real h_reach = HETRUN_MATH(sqrt)(square) + (walk)->h_margin;                   \
        const real h_period = (walk)->h_periods[axis];                                       \
        real h_place = (walk)->h_at[axis] - h_reach;                                         \
        bool h_is_end = false, h_wraps = h_period > 0 && h_place < 0;                        \
        h_place += h_wraps ? h_period : 0;                                                   \
        (span).h_next = (before) - (h_wraps ? (count) : 0);                                  \
        h_place = (walk)->h_at[axis] + h_reach;                                              \
        h_is_end = true, h_wraps = h_period > 0 && h_place >= h_period;                      \
        h_place -= h_wraps ? h_period : 0;                                                   \
        (span).h_end = (before) + (h_wraps ? (count) : 0);                                   \
        if ((span).h_end > (span).h_next + (count)) (span).h_end = (span).h_next + (count);  \
    } while (0)

HETRUN_INLINE int h_around(int h_part, int h_count) {
    return h_part < 0 ? h_part + h_count : h_part < h_count ? h_part : h_part - h_count;
}

// What a cell's distance along an axis leaves of a square.
HETRUN_INLINE real h_left_of(const h_Walk *h_walk, int h_axis, real h_square, h_Cell h_cell) {
    const real h_below = h_cell.h_low - h_walk->h_at[h_axis], h_above = h_walk->h_at[h_axis] - h_cell.h_high;
    real h_gap = h_below > h_above ? h_below : h_above;
    const real h_other_way = h_walk->h_periods[h_axis] + (h_below > h_above ? h_above : h_below);
    if (h_walk->h_periods[h_axis] > 0 && h_other_way < h_gap) h_gap = h_other_way;
    h_gap = h_gap > h_walk->h_margin ? h_gap - h_walk->h_margin : 0;
    return h_square - h_gap * h_gap;
}

HETRUN_INLINE h_Walk h_start_walk(hetrun_Context h_context, const real *h_target) {
    h_Walk h_walk;
    real h_size = h_context.h_constants->h_cutoff;
    for (int h_axis = 0; h_axis < 3; h_axis++) {
        const int h_d = h_axis - HETRUN_FLAT_AXES;
        const real h_at = h_d < 0 ? 0 : h_target[h_d < 0 ? 0 : h_d];
        const real h_period = HETRUN_PERIODS && h_d >= 0 ? h_context.h_periods[HETRUN_PERIODS && h_d >= 0 ? h_d : 0] : 0;
        h_walk.h_at[h_axis] = h_period > 0 ? h_at - h_period * HETRUN_MATH(floor)(h_at / h_period) : h_at;
        h_walk.h_periods[h_axis] = h_period;
        if (HETRUN_MATH(fabs)(h_at) + h_period > h_size) h_size = HETRUN_MATH(fabs)(h_at) + h_period;
    }
    h_walk.h_margin = 8 * HETRUN_EPSILON * h_size;
    h_walk.h_square = h_context.h_cutoff_square * (1 + 16 * HETRUN_EPSILON);
    const int h_count = h_context.h_constants->h_slab_count;
    HETRUN_FIND(h_walk.h_slabs, &h_walk, 0, h_walk.h_square, h_count,
                h_cells_before(HETRUN_TABLE(h_Cell, h_context.h_constants, h_slabs), h_count, h_place, h_is_end));
    h_walk.h_pillars.h_next = h_walk.h_pillars.h_end = h_walk.h_rows.h_next = h_walk.h_rows.h_end = 0;
    h_walk.h_first_pillar = h_walk.h_pillar_count = h_walk.h_first_row = h_walk.h_row_count = 0;
    h_walk.h_slab_square = 0;
    h_walk.h_from = h_walk.h_to = 0;
    return h_walk;
}

HETRUN_INLINE bool h_next_run(hetrun_Context h_context, h_Walk *h_walk) {
    HETRUN_GLOBAL const h_Cell *h_pillars = HETRUN_TABLE(h_Cell, h_context.h_constants, h_pillars);
    while (h_walk->h_rows.h_next >= h_walk->h_rows.h_end) {
        while (h_walk->h_pillars.h_next >= h_walk->h_pillars.h_end) {
            if (h_walk->h_slabs.h_next >= h_walk->h_slabs.h_end) return false;
            const int h_number = h_around(h_walk->h_slabs.h_next++, h_context.h_constants->h_slab_count);
            const h_Cell h_slab = HETRUN_TABLE(h_Cell, h_context.h_constants, h_slabs)[h_number];
            h_walk->h_slab_square = h_left_of(h_walk, 0, h_walk->h_square, h_slab);
            if (!(h_walk->h_slab_square > 0)) continue;
            h_walk->h_first_pillar = h_slab.h_first, h_walk->h_pillar_count = h_slab.h_count;
            HETRUN_FIND(h_walk->h_pillars, h_walk, 1, h_walk->h_slab_square, h_slab.h_count,
                        h_cells_before(h_pillars + h_slab.h_first, h_slab.h_count, h_place, h_is_end));
        }
        const int h_pillar = h_walk->h_first_pillar + h_around(h_walk->h_pillars.h_next++, h_walk->h_pillar_count);
        const real h_square = h_left_of(h_walk, 1, h_walk->h_slab_square, h_pillars[h_pillar]);
        if (!(h_square > 0)) continue;
        h_walk->h_first_row = h_pillars[h_pillar].h_first, h_walk->h_row_count = h_pillars[h_pillar].h_count;
        HETRUN_FIND(h_walk->h_rows, h_walk, 2, h_square, h_walk->h_row_count,
                    h_rows_before(h_context, h_pillar, h_place, h_is_end));
    }
    const int h_start = h_around(h_walk->h_rows.h_next, h_walk->h_row_count);
    const int h_length = hetrun_min(h_walk->h_rows.h_end - h_walk->h_rows.h_next, h_walk->h_row_count - h_start);
    h_walk->h_rows.h_next += h_length;
    h_walk->h_from = h_walk->h_first_row + h_start;
    h_walk->h_to = h_walk->h_from + h_length;
    return true;
}
