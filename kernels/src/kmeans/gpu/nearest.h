// Finds the nearest centres of a tile of THREADS rows. screen.rs explains the scores.
//
// The scores are a matrix product, taken a panel of PANEL centres and a slab of SLAB columns at a
// time through shared memory. LANES threads share a row, with 8 of the panel's centres each, and a
// thread has LANES rows. So with 8 lanes, 16 reads of shared memory feed 256 multiplications.
// Centres go to the lanes in fours: centre c belongs to lane c / 4 % LANES.

#define NO_SCORE bits_float(0x7f800000u)
#define SLAB_QUADS (SLAB / 4)

typedef union {
    // The odd length of a row spreads neighbouring rows over the banks.
    struct {
        union {
            float values[THREADS][4 * (SLAB_QUADS | 1)];
            float4 quads[THREADS][SLAB_QUADS | 1];
        } rows;
        float4 weights[SLAB][PANEL / 4];
    } slab;
    // What each lane has found for each row: its two least scores, and the centre of the least.
    struct {
        float best[LANES][THREADS + 32 / LANES], second[LANES][THREADS + 32 / LANES];
        int label[LANES][THREADS + 32 / LANES];
    } found;
} Search;

// Brings the columns from `left` on to shared memory, centred and scaled. Zeros fill the rest.
FUNCTION void load_rows(IN_SHARED Search *search, GLOBAL const Params *params, GLOBAL const VALUE *rows,
                        int count, int left) {
    const int first = THREAD_INDEX / SLAB, column = THREAD_INDEX % SLAB, step = THREADS / SLAB;
    const int is_inside = WIDTH % SLAB == 0 || left + column < WIDTH;
    const CENTRED origin = is_inside ? (CENTRED)params->origin[left + column] : 0, scale = (CENTRED)params->scale;
    const int end = is_inside ? count - first : 0;
    GLOBAL const VALUE *own = rows + (i64)first * WIDTH + left + column;
    // All loads of a part are under way at once. A whole slab of doubles would take too many registers.
    const int part_rows = sizeof(CENTRED) * SLAB > 128 ? THREADS / 2 : THREADS;
#pragma unroll 1
    for (int part = 0; part < THREADS; part += part_rows) {
#pragma unroll
        for (int row = 0; row < part_rows; row += step) {
            const CENTRED value = row < end - part ? (CENTRED)(own + (i64)part * WIDTH)[(i64)row * WIDTH] : origin;
            search->slab.rows.values[first + part + row][column] = (float)((value - origin) * scale);
        }
    }
}

FUNCTION void load_weights(IN_SHARED Search *search, GLOBAL const Params *params, int panel, int left) {
    GLOBAL const float4 *weights = (GLOBAL const float4 *)WEIGHTS + (panel * WIDTH + left) * (PANEL / 4);
    const float4 zeros = {0, 0, 0, 0};
#pragma unroll
    for (int first = 0; first < SLAB * PANEL / 4; first += THREADS) {
        const int place = first + THREAD_INDEX, column = place / (PANEL / 4);
        if (SLAB * PANEL / 4 % THREADS == 0 || column < SLAB)
            search->slab.weights[column][place % (PANEL / 4)] =
                WIDTH % SLAB == 0 || left + column < WIDTH ? weights[place] : zeros;
    }
}

FUNCTION float4 add_multiple(float4 sums, float factor, float4 terms) {
    const float4 result = {fmaf(factor, terms.x, sums.x), fmaf(factor, terms.y, sums.y),
                           fmaf(factor, terms.z, sums.z), fmaf(factor, terms.w, sums.w)};
    return result;
}

FUNCTION void keep_least(float score, int centre, float *best, float *second, int *label) {
    *second = fmin(*second, fmax(*best, score));
    *label = score < *best ? centre : *label;
    *best = fmin(*best, score);
}

// Leaves the lanes' findings in `search`, and returns the square of the thread's own row.
FUNCTION float score_tile(IN_SHARED Search *search, GLOBAL const Params *params, GLOBAL const VALUE *rows, int count) {
    const int lane = THREAD_INDEX % LANES, first_row = THREAD_INDEX / LANES, row_step = THREADS / LANES;
    float square = 0, best[LANES], second[LANES];
    int label[LANES];
#pragma unroll
    for (int row = 0; row < LANES; row++) best[row] = second[row] = NO_SCORE, label[row] = 0;

    int panel = 0;
#pragma unroll 1
    do {
        float4 scores[LANES][2];
#pragma unroll
        for (int part = 0; part < 2; part++) {
            const float4 starts = ((GLOBAL const float4 *)STARTS)[panel * (PANEL / 4) + part * LANES + lane];
#pragma unroll
            for (int row = 0; row < LANES; row++) scores[row][part] = starts;
        }
#pragma unroll 1
        for (int left = 0; left < WIDTH; left += SLAB) {
            BARRIER();
            // Rows that fit one slab stay there for all panels.
            if (WIDTH > SLAB || panel == 0) load_rows(search, params, rows, count, left);
            load_weights(search, params, panel, left);
            BARRIER();
            const int quads = WIDTH % SLAB == 0 ? SLAB_QUADS : min(SLAB_QUADS, (WIDTH - left + 3) / 4);
            for (int quad = 0; quad < (panel == 0 ? quads : 0); quad++) {
                const float4 own = search->slab.rows.quads[THREAD_INDEX][quad];
                square = fmaf(own.x, own.x, fmaf(own.y, own.y, fmaf(own.z, own.z, fmaf(own.w, own.w, square))));
            }
#pragma unroll 1
            for (int quad = 0; quad < quads; quad++) {
#pragma unroll
                for (int row = 0; row < LANES; row++) {
                    const float4 values = search->slab.rows.quads[first_row + row * row_step][quad];
#pragma unroll
                    for (int part = 0; part < 2; part++) {
                        const int place = part * LANES + lane;
                        float4 sums = scores[row][part];
                        sums = add_multiple(sums, values.x, search->slab.weights[4 * quad][place]);
                        sums = add_multiple(sums, values.y, search->slab.weights[4 * quad + 1][place]);
                        sums = add_multiple(sums, values.z, search->slab.weights[4 * quad + 2][place]);
                        scores[row][part] = add_multiple(sums, values.w, search->slab.weights[4 * quad + 3][place]);
                    }
                }
            }
        }
#pragma unroll
        for (int row = 0; row < LANES; row++) {
#pragma unroll
            for (int part = 0; part < 2; part++) {
                const int centre = panel * PANEL + 4 * (part * LANES + lane);
                keep_least(scores[row][part].x, centre, best + row, second + row, label + row);
                keep_least(scores[row][part].y, centre + 1, best + row, second + row, label + row);
                keep_least(scores[row][part].z, centre + 2, best + row, second + row, label + row);
                keep_least(scores[row][part].w, centre + 3, best + row, second + row, label + row);
            }
        }
    } while (++panel < PANELS);

    BARRIER();
#pragma unroll
    for (int row = 0; row < LANES; row++) {
        search->found.best[lane][first_row + row * row_step] = best[row];
        search->found.second[lane][first_row + row * row_step] = second[row];
        search->found.label[lane][first_row + row * row_step] = label[row];
    }
    BARRIER();
    return square;
}

// Decides in double among the centres whose scores may be within `margin` of the `best`. A whole
// warp waits for this, so a lane's other centres are tried only if its second score is that near.
FUNCTION int settle(IN_SHARED const Search *search, GLOBAL const Params *params, GLOBAL const VALUE *row, float best,
                    float margin) {
    double least = NO_SCORE;
    int label = -1;
#pragma unroll 1
    for (int lane = 0; lane < LANES; lane++) {
        if (search->found.best[lane][THREAD_INDEX] - best > margin) continue;
        const int is_alone = search->found.second[lane][THREAD_INDEX] - best > margin;
        const int first = is_alone ? search->found.label[lane][THREAD_INDEX] : 4 * lane;
        const int end = is_alone ? first + 1 : CLUSTERS;
#pragma unroll 1
        for (int other = first; other < end; other += other % 4 == 3 ? 4 * LANES - 3 : 1) {
            const double found = distance_to(params, row, other);
            if (found < least || (found == least && other < label)) least = found, label = other;
        }
    }
    return label;
}

// The label of the thread's own row among the `count` of a tile, or -1 if it has a NaN or is none.
FUNCTION int nearest_centre(IN_SHARED Search *search, GLOBAL const Params *params, GLOBAL const VALUE *rows, int count) {
    const float square = score_tile(search, params, rows, count);
    float best = NO_SCORE, second = NO_SCORE;
    int label = 0;
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) {
        keep_least(search->found.best[lane][THREAD_INDEX], search->found.label[lane][THREAD_INDEX], &best, &second, &label);
        second = fmin(second, search->found.second[lane][THREAD_INDEX]);
    }
    const float margin = fmaf(square, (float)params->row_margin, MARGINS[label]);
    if (THREAD_INDEX >= count || square != square) return -1;
    return second - best > margin ? label : settle(search, params, rows + (i64)THREAD_INDEX * WIDTH, best, margin);
}
