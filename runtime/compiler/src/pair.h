// The calls of the user's function, which is HETRUN_FUNCTION. This follows the user's source, whose
// names are in scope: hence the h_ before each name. A form without targets ignores h_target.

#if HETRUN_PAIRS
#define HETRUN_ARGUMENTS(last) h_item, h_target, last
#elif HETRUN_TARGETS
#define HETRUN_ARGUMENTS(last) h_item, h_target
#else
#define HETRUN_ARGUMENTS(last) h_item, last
#endif

// With a cut-off the loops have made the image already, and the trial makes it in place.
#if HETRUN_PERIODS && !HETRUN_CUTOFF && !HETRUN_TRIAL
#define HETRUN_TAKE_IMAGE                                                                              \
    real h_moved[HETRUN_ITEM_COLUMNS];                                                                 \
    for (int h_c = 0; h_c < HETRUN_PERIODS; h_c++)                                                     \
        h_moved[h_c] = h_image(hetrun_context, h_c, h_item[h_c], h_target[h_c]);                       \
    for (int h_c = HETRUN_PERIODS; h_c < HETRUN_ITEM_COLUMNS; h_c++) h_moved[h_c] = h_item[h_c];       \
    h_item = h_moved
#else
#define HETRUN_TAKE_IMAGE
#endif

#if HETRUN_SCATTER

HETRUN_INLINE void h_scatter(hetrun_Context hetrun_context, hetrun_Row h_item, hetrun_Row h_target, Sums h_sums) {
    HETRUN_TAKE_IMAGE;
    HETRUN_FUNCTION(HETRUN_ARGUMENTS(h_sums));
}

#else

HETRUN_INLINE void h_call(hetrun_Context hetrun_context, hetrun_Row h_item, hetrun_Row h_target, long h_j, real *h_terms) {
    HETRUN_TAKE_IMAGE;
#if HETRUN_HAS_OUT
    HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_TERM_VALUES; h_v++) h_terms[h_v] = h_identity(h_v);
    HETRUN_FUNCTION(HETRUN_ARGUMENTS(h_j), h_terms);
#else
    h_terms[0] = HETRUN_FUNCTION(HETRUN_ARGUMENTS(h_j));
#endif
}

// Gives the HETRUN_VALUES values of a pair for output h_j.
HETRUN_INLINE void h_pair(hetrun_Context h_context, hetrun_Row h_item, hetrun_Row h_target, long h_j, real *h_out) {
    real h_terms[HETRUN_TERM_VALUES];
    h_call(h_context, h_item, h_target, h_j, h_terms);
    h_convert(h_context, h_j, h_terms, h_out);
}

#endif
