// The sums of one lane: a segment's terms are added in `real`, in their order. This precedes the
// user's source, and best.h and shifted.h define the same names:
//
//   h_word_t, h_Fold    a word of the lane's record, and what a segment keeps in registers
//   h_begin, h_end      around a segment. A lane that is not owned has no record, and no h_end.
//   h_is_rare           whether a pair's values need h_take_rare before h_take

typedef sum_t h_word_t;
typedef struct { real h_parts[HETRUN_VALUES]; } h_Fold;

FUNCTION void h_begin(h_Fold *h_fold, GLOBAL const h_word_t *h_record, bool h_is_owned) {
    HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_VALUES; h_v++) h_fold->h_parts[h_v] = 0;
}

FUNCTION bool h_is_rare(h_Fold *h_fold, const real *h_out) { return false; }

FUNCTION void h_take_rare(h_Fold *h_fold, const real *h_out, GLOBAL h_word_t *h_record, i64 h_row) {}

FUNCTION void h_take(h_Fold *h_fold, const real *h_out) {
    HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_VALUES; h_v++) h_fold->h_parts[h_v] += h_out[h_v];
}

FUNCTION void h_end(const h_Fold *h_fold, GLOBAL h_word_t *h_record) {
    HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_VALUES; h_v++)
        h_record[h_v] = add_wide_term(h_record[h_v], h_fold->h_parts[h_v]);
}
