// One round of k-means for CUDA and OpenCL. gpu.rs defines the constants; screen.rs, sums.rs and
// sampler.rs explain the scores, the digits and the draw.
//
// A group takes THREADS rows at a time, one for each thread. It moves SLAB columns of those rows
// and of GROUP centres into shared memory, and each thread keeps GROUP scores in registers. Then
// the threads turn to lie along the rows, so that neighbours add to neighbouring sums.

#if !HAS_DOUBLE
#error "kmeans needs double precision"
#endif

typedef struct {
    // Only a round of seeding has sampler slots.
    u64 clusters, is_last, sampler_salt, sampler_slots;
    double scale, inertia_factor, row_margin, sampler_rate;
    double origin[WIDTH], factors[WIDTH];
} Params;

// The number of centres changes from round to round while seeding. So their arrays follow Params.
#define CLUSTERS ((int)params->clusters)
#define GROUPS ((CLUSTERS + GROUP - 1) / GROUP)
#define CENTRES ((GLOBAL const double *)(params + 1))
#define STARTS ((GLOBAL const float *)(CENTRES + CLUSTERS * WIDTH))
#define MARGINS (STARTS + GROUPS * GROUP)
#define WEIGHTS (MARGINS + GROUPS * GROUP)
// The same as in sums.rs.
#define SIZES_AT (CLUSTERS * STRIDE)
#define CHECKSUM_AT (SIZES_AT + CLUSTERS)
#define INERTIA_AT (CHECKSUM_AT + 1)
#define SAMPLER_AT (INERTIA_AT + INERTIA_DIGITS)

#define BASE ((double)((u64)1 << DIGIT_BITS))
#define NO_SCORE bits_float(0x7f800000u)

FUNCTION double squared(GLOBAL const Params *params, GLOBAL const VALUE *row, int label, int column) {
    const double difference = ((double)row[column] - params->origin[column]) - CENTRES[label * WIDTH + column];
    return difference * difference;
}

// The same operations as distance in metric.rs.
FUNCTION double distance_to(GLOBAL const Params *params, GLOBAL const VALUE *row, int label) {
    double a = 0, b = 0, c = 0, d = 0;
    int column = 0;
#pragma unroll 1
    for (; column + 4 <= WIDTH; column += 4) {
        a += squared(params, row, label, column);
        b += squared(params, row, label, column + 1);
        c += squared(params, row, label, column + 2);
        d += squared(params, row, label, column + 3);
    }
    double sum = (a + c) + (b + d);
    for (; column < WIDTH; column++) sum += squared(params, row, label, column);
    return sum;
}

// The nearest of the centres first, first + step, ... up to last. -1 for a row with a NaN.
FUNCTION int nearest_of(GLOBAL const Params *params, GLOBAL const VALUE *row, int first, int step, int last) {
    double least = NO_SCORE;
    int label = -1;
#pragma unroll 1
    for (int other = first; other <= last; other += step) {
        const double found = distance_to(params, row, other);
        if (found < least) {
            least = found;
            label = other;
        }
    }
    return label;
}

// The same as mix in metric.rs.
FUNCTION u64 mix_bits(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ul;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebul;
    return bits ^ bits >> 31;
}

// The same as Sums::tag.
FUNCTION u64 tag(i64 row, int label) { return mix_bits((u64)row << LABEL_BITS | (u64)label) >> (64 - DIGIT_BITS); }

// The same as Sampler::is_drawn and Sampler::enter.
FUNCTION void draw(GLOBAL sum_t *table, GLOBAL const Params *params, u64 row, double distance) {
    const u64 hash = mix_bits(params->sampler_salt + row * 0x9e3779b97f4a7c15ul), slots = params->sampler_slots;
    if (!((double)(hash >> 11) / (double)((u64)1 << 53) < distance * params->sampler_rate)) return;
#pragma unroll 1
    for (int part = 0; part < SAMPLER_PARTS; part++) {
        const u64 place = part * slots + ((mix_bits(hash + part) >> 32) * slots >> 32);
        GLOBAL sum_t *slot = table + place * (1 + ROW_DIGITS);
        atomic_add_term(slot, 1.0);
        for (int digit = 0; digit < ROW_DIGITS; digit++)
            atomic_add_term(slot + 1 + digit, (double)(row >> digit * DIGIT_BITS & (((u64)1 << DIGIT_BITS) - 1)));
    }
}

// A reproducible job splits the term into so many digits, whose sums lie `apart`.
FUNCTION void add_digits(GLOBAL sum_t *sum, double term, int digits, int apart) {
#if REPRODUCIBLE
    for (int index = 0; index < digits && term != 0; index++) {
        const double digit = rint(term);
        if (digit != 0) atomic_add_term(sum + index * apart, digit);
        term = (term - digit) * BASE;
    }
#else
    atomic_add_term(sum, term);
#endif
}

KERNEL void add_items(GLOBAL sum_t *sums, GLOBAL const Params *params, GLOBAL const VALUE *rows,
                      i64 first_output, i64 output_count, i64 item_count, i64 first_item,
                      i64 copies, GLOBAL double *item_outputs) {
    // The odd length spreads a row's columns over the banks.
    SHARED float values[SLAB][THREADS + 1];
    SHARED float weights[SLAB * GROUP] __attribute__((aligned(16)));
    SHARED int labels[THREADS];

    const int thread = THREAD_INDEX, is_last = params->is_last != 0, is_seeding = params->sampler_slots != 0;
    // Neighbouring groups run at the same time, so they add to different copies.
    GLOBAL sum_t *own_sums = sums + GROUP_INDEX % copies * output_count;
    u64 checksum = 0;

    for (i64 first = GROUP_INDEX * THREADS; first < item_count; first += GROUP_COUNT * THREADS) {
        const int count = item_count - first < THREADS ? (int)(item_count - first) : THREADS;
        GLOBAL const VALUE *own_rows = rows + first * WIDTH;
        float square = 0, best = NO_SCORE, second = NO_SCORE, third = NO_SCORE;
        int label = 0, rival = 0;

#pragma unroll 1
        for (int group = 0; group < GROUPS; group++) {
            float scores[GROUP];
#pragma unroll
            for (int index = 0; index < GROUP; index++) scores[index] = STARTS[group * GROUP + index];
#pragma unroll 1
            for (int left = 0; left < WIDTH; left += SLAB) {
                const int columns = WIDTH - left < SLAB ? WIDTH - left : SLAB;
                BARRIER();
                // Rows that fit one slab stay there for all centres.
                const int places = WIDTH > SLAB || group == 0 ? THREADS * SLAB : 0;
#pragma unroll 2
                for (int place = thread; place < places; place += THREADS) {
                    const int row = place / SLAB, column = place % SLAB;
                    float value = 0;
                    if (row < count && column < columns) {
                        const double found = own_rows[row * WIDTH + left + column];
                        value = (float)((found - params->origin[left + column]) * params->scale);
                    }
                    values[column][row] = value;
                }
                for (int place = thread; place < columns * GROUP; place += THREADS)
                    weights[place] = WEIGHTS[(group * WIDTH + left) * GROUP + place];
                BARRIER();
#pragma unroll 2
                for (int column = 0; column < columns; column++) {
                    const float value = values[column][thread];
                    if (group == 0) square = fmaf(value, value, square);
#pragma unroll
                    for (int index = 0; index < GROUP; index++)
                        scores[index] = fmaf(value, weights[column * GROUP + index], scores[index]);
                }
            }
#pragma unroll
            for (int index = 0; index < GROUP; index++) {
                const float score = scores[index];
                if (score < third) {
                    third = score < second ? second : score;
                    rival = score < best ? label : score < second ? group * GROUP + index : rival;
                    second = score < best ? best : score < second ? score : second;
                    label = score < best ? group * GROUP + index : label;
                    best = score < best ? score : best;
                }
            }
        }

        if (thread < count) {
            GLOBAL const VALUE *row = own_rows + thread * WIDTH;
            const float margin = fmaf(square, (float)params->row_margin, MARGINS[label]);
            // A whole warp waits for a close call, so it is kept to two centres where possible.
            if (!(second - best > margin)) {
                const int is_duel = third - best > margin, low = min(label, rival), high = max(label, rival);
                label = nearest_of(params, row, is_duel ? low : 0, is_duel ? max(high - low, 1) : 1,
                                   is_duel ? high : CLUSTERS - 1);
            }
            double output = label;
            if (label >= 0) {
                atomic_add_term(own_sums + SIZES_AT + label, 1.0);
                checksum += tag(first_item + first + thread, label);
                if (is_last || is_seeding || ITEM_OUTPUTS) {
                    const double found = distance_to(params, row, label);
                    if (is_last || is_seeding)
                        add_digits(own_sums + INERTIA_AT, found * params->inertia_factor, INERTIA_DIGITS, 1);
                    else
                        output = found;
                    if (is_seeding) draw(own_sums + SAMPLER_AT, params, first_item + first + thread, found);
                }
            }
            if (ITEM_OUTPUTS) item_outputs[first + thread] = output;
        }
        labels[thread] = label;
        BARRIER();

#pragma unroll 1
        for (int place = thread; place < (is_last ? 0 : count * WIDTH); place += THREADS) {
            const int owner = labels[place / WIDTH], column = place % WIDTH;
            const double term = ((double)own_rows[place] - params->origin[column]) * params->factors[column];
            if (owner >= 0) add_digits(own_sums + (i64)owner * STRIDE + column, term, 2, WIDTH);
        }
    }
    if (checksum != 0) atomic_add_term(own_sums + CHECKSUM_AT, (double)checksum);
}
