// The shifted sums of exponentials of one lane. A segment starts from the stored shift, and moves it
// only for a term that is well above it. So most pairs cost one comparison and one exponential.

#define HETRUN_RECORDS (HETRUN_VALUES / HETRUN_GROUP)
// A larger step above the shift would cost the weight accuracy.
#define HETRUN_STEP_MAX 2

typedef double h_word_t;
// A step is the latest term's height above the shift.
typedef struct { real h_shifts[HETRUN_RECORDS], h_steps[HETRUN_RECORDS], h_parts[HETRUN_VALUES]; } h_Fold;

// The shift of an empty record is finite, so that a term of minus infinity gets the weight 0.
FUNCTION void h_begin(h_Fold *h_fold, GLOBAL const double *h_record, bool h_is_owned) {
    HETRUN_OVER_VALUES for (int h_r = 0; h_r < HETRUN_RECORDS; h_r++) {
        GLOBAL const double *h_stored = h_record + h_r * (HETRUN_GROUP + 1);
        h_fold->h_shifts[h_r] = !h_is_owned || h_stored[1] == 0 ? -HETRUN_GREATEST : (real)h_stored[0];
    }
    HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_VALUES; h_v++) h_fold->h_parts[h_v] = 0;
}

FUNCTION bool h_is_rare(h_Fold *h_fold, const real *h_out) {
    bool h_moves = false;
    HETRUN_OVER_VALUES for (int h_r = 0; h_r < HETRUN_RECORDS; h_r++) {
        h_fold->h_steps[h_r] = h_out[h_r * HETRUN_GROUP] - h_fold->h_shifts[h_r];
        h_moves |= !(h_fold->h_steps[h_r] <= HETRUN_STEP_MAX);
    }
    return h_moves;
}

FUNCTION void h_take_rare(h_Fold *h_fold, const real *h_out, GLOBAL double *h_record, i64 h_row) {
    HETRUN_OVER_VALUES for (int h_r = 0; h_r < HETRUN_RECORDS; h_r++) {
        const real h_term = h_out[h_r * HETRUN_GROUP];
        // Infinity is no step above itself.
        if (h_term == h_fold->h_shifts[h_r]) h_fold->h_steps[h_r] = 0;
        if (!(h_fold->h_steps[h_r] > HETRUN_STEP_MAX)) continue;
        const real h_scale = exp(-h_fold->h_steps[h_r]);
        HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_GROUP; h_v++)
            h_fold->h_parts[h_r * HETRUN_GROUP + h_v] *= h_scale;
        h_fold->h_shifts[h_r] = h_term;
        h_fold->h_steps[h_r] = 0;
    }
}

FUNCTION void h_take(h_Fold *h_fold, const real *h_out) {
    HETRUN_OVER_VALUES for (int h_r = 0; h_r < HETRUN_RECORDS; h_r++) {
        const int h_at = h_r * HETRUN_GROUP;
        const real h_weight = exp(h_fold->h_steps[h_r]);
        h_fold->h_parts[h_at] += h_weight;
        // A pair that is left out may have any values.
        HETRUN_OVER_VALUES for (int h_v = h_at + 1; h_v < h_at + HETRUN_GROUP; h_v++)
            if (h_out[h_at] != -INFINITY) h_fold->h_parts[h_v] += h_weight * h_out[h_v];
    }
}

FUNCTION void h_end(const h_Fold *h_fold, GLOBAL double *h_record) {
    HETRUN_OVER_VALUES for (int h_r = 0; h_r < HETRUN_RECORDS; h_r++) {
        GLOBAL double *h_stored = h_record + h_r * (HETRUN_GROUP + 1);
        const real h_earlier = h_stored[0], h_shift = h_fold->h_shifts[h_r];
        const real h_scale = h_stored[1] != 0 && h_earlier != h_shift ? exp(h_earlier - h_shift) : 1;
        h_stored[0] = h_shift;
        HETRUN_OVER_VALUES for (int h_v = 0; h_v < HETRUN_GROUP; h_v++)
            h_stored[1 + h_v] = h_stored[1 + h_v] * h_scale + h_fold->h_parts[h_r * HETRUN_GROUP + h_v];
    }
}
