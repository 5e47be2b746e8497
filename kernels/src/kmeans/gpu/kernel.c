// One round of k-means for CUDA and OpenCL. Each group has an equal share of the rows, in whole
// tiles. It labels a batch of tiles, and adds those rows up while the cache still holds them.

KERNEL void LAUNCH_BOUNDS add_items(GLOBAL sum_t *sums, GLOBAL const Params *params, GLOBAL const VALUE *rows,
                                    i64 first_output, i64 output_count, i64 item_count, i64 first_item,
                                    i64 copies, GLOBAL double *item_outputs) {
    SHARED union {
        Search search;
        Tally tally;
    } scratch;
    SHARED int labels[BATCH];

    // Neighbouring groups run at the same time, so they add to different copies.
    GLOBAL sum_t *own_sums = sums + GROUP_INDEX % copies * output_count;
    const i64 all_tiles = (item_count + THREADS - 1) / THREADS;
    const int start = (int)(all_tiles * GROUP_INDEX / GROUP_COUNT) * THREADS;
    const int end = (int)min(all_tiles * (GROUP_INDEX + 1) / GROUP_COUNT * THREADS, item_count);

#pragma unroll 1
    for (int first = start; first < end; first += BATCH) {
        const int count = min(end - first, BATCH), tiles = (count + THREADS - 1) / THREADS;
        GLOBAL const VALUE *batch = rows + (i64)first * WIDTH;
        // PoCL takes twice as long to compile a loop with barriers that may have no trip.
        int row = 0;
#pragma unroll 1
        do {
            labels[row + THREAD_INDEX] = nearest_centre(&scratch.search, params, batch + (i64)row * WIDTH, count - row);
        } while ((row += THREADS) < count);
        BARRIER();
        note_rows(own_sums, &scratch.tally, labels, params, batch, count, first_item + first, item_outputs + first);
        sort_rows(own_sums, &scratch.tally, labels, params, tiles);
        if (params->is_last == 0) add_sorted_rows(own_sums, &scratch.tally, params, batch, tiles);
    }
}
