// For a cut-off. The launch's items are the user's targets, and a thread walks the resident rows
// near one of them. Its neighbours' targets lie close by, so they read much the same rows.

FUNCTION void h_take_near(h_Hand *h_hand, h_Work *h_work, const real *h_target, hetrun_index h_target_row) {
    const hetrun_Context h_context = h_work->h_context;
    GLOBAL const int *h_item_rows = HETRUN_TABLE(int, h_context.h_constants, h_item_rows);
    const i64 h_stride = h_context.h_constants->h_stride;
    h_Walk h_walk = h_start_walk(h_context, h_target);
    int h_terms = 0;
    h_begin_segment(h_hand, 1);
    while (h_next_run(h_context, &h_walk))
        for (int h_r = h_walk.h_from; h_r < h_walk.h_to; h_r++) {
            real h_item[HETRUN_ITEM_COLUMNS];
            for (int h_c = 0; h_c < HETRUN_DIMENSIONS; h_c++)
                h_item[h_c] = h_image(h_context, h_c, h_work->h_resident[h_c * h_stride + h_r], h_target[h_c]);
            if (!h_is_near(h_context, h_item, h_target)) continue;
            for (int h_c = HETRUN_DIMENSIONS; h_c < HETRUN_ITEM_COLUMNS; h_c++)
                h_item[h_c] = h_work->h_resident[h_c * h_stride + h_r];
            h_take_pairs(h_hand, 1, h_work, h_item, h_item_rows[h_r], h_target, h_target_row);
            if (HETRUN_WIDE || HETRUN_BEST || HETRUN_SCATTER || ++h_terms % HETRUN_SEGMENT_TERMS) continue;
            h_end_segment(h_hand, 1);
            h_begin_segment(h_hand, 1);
        }
    h_end_segment(h_hand, 1);
}

HETRUN_ENTRY(add_items) {
    HETRUN_OPEN_WORK(h_work);
    const i64 h_threads = GROUP_COUNT * GROUP_THREADS;
    // Only a sum over pairs has lanes, and a copy of them for each share.
    if (!HETRUN_PASSES_TARGETS) h_work.h_lanes = 1, h_work.h_shares = h_threads;
    for (i64 h_unit = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX; h_unit < h_work.h_lanes * h_work.h_shares; h_unit += h_threads) {
        h_Hand h_hand;
        h_open_hand(&h_hand, 1, &h_work, h_unit % h_work.h_lanes, HETRUN_PASSES_TARGETS ? h_unit / h_work.h_lanes : 0);
        for (i64 h_t = h_unit / h_work.h_lanes; h_t < h_count; h_t += h_work.h_shares) {
#if HETRUN_TARGETS
            h_hand.h_records = (GLOBAL h_word_t *)h_results + HETRUN_MAY_FAIL + h_t * HETRUN_WORDS;
            for (int h_w = 0; h_w < HETRUN_WORDS; h_w++) h_hand.h_records[h_w] = 0;
#endif
            HETRUN_ROW(h_target, h_work.h_items + h_t * HETRUN_TARGET_COLUMNS, HETRUN_TARGET_COLUMNS);
            h_take_near(&h_hand, &h_work, h_target, HETRUN_TABLE(int, h_params, h_target_rows)[h_first_item + h_t]);
        }
    }
    HETRUN_CLOSE_WORK(h_work);
}
