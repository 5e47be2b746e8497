// A pair's way into the lanes that a thread holds. This follows the user's source, whose macros are
// still in force: hence the h_ before each name.

// Neighbouring lanes of one share. Those past the launch's last repeat the first, and keep nothing.
typedef struct {
    // The number of the first one's output, or in a scatter of its target.
    hetrun_index h_output;
    int h_owned;
#if !HETRUN_SCATTER
    GLOBAL h_word_t *h_records;
    h_Fold h_folds[HETRUN_HELD];
#endif
} h_Hand;

FUNCTION void h_open_hand(h_Hand *h_hand, int h_held, const h_Work *h_work, i64 h_lane, i64 h_share) {
    h_hand->h_owned = h_lane < h_work->h_lanes ? h_least(h_work->h_lanes - h_lane, h_held) : 0;
    h_lane = h_hand->h_owned ? h_lane : 0;
    h_hand->h_output = h_work->h_first_output + h_lane;
#if !HETRUN_SCATTER
    h_hand->h_records = (GLOBAL h_word_t *)h_work->h_sums + h_share * h_work->h_copy_words + h_lane * HETRUN_WORDS;
#endif
}

FUNCTION int h_place_in(const h_Hand *h_hand, int h_k) { return h_k < h_hand->h_owned ? h_k : 0; }

FUNCTION void h_begin_segment(h_Hand *h_hand, int h_held) {
#if !HETRUN_SCATTER
#pragma unroll
    for (int h_k = 0; h_k < h_held; h_k++)
        h_begin(h_hand->h_folds + h_k, h_hand->h_records + h_k * HETRUN_WORDS, h_k < h_hand->h_owned);
#endif
}

FUNCTION void h_end_segment(const h_Hand *h_hand, int h_held) {
#if !HETRUN_SCATTER
#pragma unroll
    for (int h_k = 0; h_k < h_held; h_k++)
        if (h_k < h_hand->h_owned) h_end(h_hand->h_folds + h_k, h_hand->h_records + h_k * HETRUN_WORDS);
#endif
}

// Lanes that hold targets have them one after another. `h_target_row` is for a target that is no lane's.
FUNCTION void h_take_pairs(h_Hand *h_hand, int h_held, h_Work *h_work, hetrun_Row h_item, hetrun_index h_item_row,
                           hetrun_Row h_targets, hetrun_index h_target_row) {
    const bool h_lanes_are_targets = HETRUN_HOLDS_TARGETS && !HETRUN_CUTOFF;
    hetrun_Context h_context = h_work->h_context;
    h_context.h_item_row = h_item_row;
    if (!*h_context.h_failures) h_work->h_failed_row = h_item_row;
#if HETRUN_SCATTER
    h_context.h_target_row = h_lanes_are_targets ? h_hand->h_output : h_target_row;
    h_scatter(h_context, h_item, h_targets, h_work->h_own);
#else
    real h_out[HETRUN_HELD][HETRUN_VALUES];
    bool h_any_is_rare = false;
#pragma unroll
    for (int h_k = 0; h_k < h_held; h_k++) {
        const hetrun_index h_j = h_hand->h_output + h_place_in(h_hand, h_k);
        h_context.h_target_row = h_lanes_are_targets ? h_j : h_target_row;
        h_pair(h_context, h_item, h_targets + (h_lanes_are_targets ? h_k * HETRUN_TARGET_COLUMNS : 0), h_j, h_out[h_k]);
        h_any_is_rare |= h_is_rare(h_hand->h_folds + h_k, h_out[h_k]);
    }
    if (__builtin_expect(h_any_is_rare, 0)) {
#pragma unroll
        for (int h_k = 0; h_k < h_held; h_k++)
            h_take_rare(h_hand->h_folds + h_k, h_out[h_k], h_hand->h_records + h_k * HETRUN_WORDS, h_item_row);
    }
#pragma unroll
    for (int h_k = 0; h_k < h_held; h_k++) h_take(h_hand->h_folds + h_k, h_out[h_k]);
#endif
}
