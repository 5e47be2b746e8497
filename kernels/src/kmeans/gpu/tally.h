// Adds a batch of labelled rows to the sums. sums.rs and sampler.rs explain the digits and the draw.
//
// The group sorts the batch by label. Then each few threads walk along a part of that order, a slab of
// columns at a time, and add the rows up in registers. Only the end of a run of equal labels costs
// atomic additions. No sums lie in shared memory, so any number of clusters and columns goes this way.

// The same as in sums.rs.
#define SIZES_AT (CLUSTERS * STRIDE)
#define CHECKSUM_AT (SIZES_AT + CLUSTERS)
#define INERTIA_AT (CHECKSUM_AT + 1)
#define SAMPLER_AT (INERTIA_AT + INERTIA_DIGITS)

#define BASE ((double)((u64)1 << DIGIT_BITS))
#define BATCH (BATCH_TILES * THREADS)
// With more clusters than this, several share a bucket. Runs would be short then in any case.
#define BUCKETS BATCH
// The threads that walk together, and the columns of a slab that each of them holds.
#define SPAN (SLAB < 32 ? 4 : 8)
#define HELD (SLAB / SPAN)
#define INERTIA_PARTS (REPRODUCIBLE ? INERTIA_DIGITS : 1)

typedef struct __attribute__((aligned(8))) {
    unsigned row;
    int label;
} Entry;

typedef struct {
    // Each thread's part of the checksum, and of the inertia's digits, which follow it in the sums.
    double totals[1 + INERTIA_PARTS][THREADS + 1];
    // First the rows in each bucket, and then where its next row goes.
    int buckets[BUCKETS], sorted_count;
    Entry sorted[BATCH];
} Tally;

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

// Takes the next digit off `term`, as split in sums.rs does. Only a reproducible job has digits.
FUNCTION double take_digit(double *term) {
    const double shift = (double)((u64)3 << 51), digit = REPRODUCIBLE ? (*term + shift) - shift : *term;
    *term = (*term - digit) * BASE;
    return digit;
}

// Adds the batch's checksum and inertia, draws from its rows, and writes their item outputs.
FUNCTION void note_rows(GLOBAL sum_t *sums, IN_SHARED Tally *tally, IN_SHARED const int *labels,
                        GLOBAL const Params *params, GLOBAL const VALUE *rows, int count, i64 first_item,
                        GLOBAL double *item_outputs) {
    const int is_seeding = params->sampler_slots != 0, has_inertia = is_seeding || params->is_last != 0;
    u64 checksum = 0;
    double inertia[INERTIA_PARTS] = {0};
#pragma unroll 1
    for (int row = THREAD_INDEX; row < count; row += THREADS) {
        const int label = labels[row];
        double output = label;
        if (label >= 0) checksum += tag(first_item + row, label);
        if (label >= 0 && (has_inertia || ITEM_OUTPUTS)) {
            const double found = distance_to(params, rows + (i64)row * WIDTH, label);
            double term = found * params->inertia_factor;
#pragma unroll
            for (int part = 0; part < INERTIA_PARTS; part++) inertia[part] += take_digit(&term);
            if (is_seeding) draw(sums + SAMPLER_AT, params, first_item + row, found);
            if (!has_inertia) output = found;
        }
        if (ITEM_OUTPUTS) item_outputs[row] = output;
    }
    tally->totals[0][THREAD_INDEX] = (double)checksum;
#pragma unroll
    for (int part = 0; part < INERTIA_PARTS; part++) tally->totals[1 + part][THREAD_INDEX] = inertia[part];
    BARRIER();
    if (THREAD_INDEX <= (has_inertia ? INERTIA_PARTS : 0)) {
        double total = 0;
#pragma unroll 8
        for (int thread = 0; thread < THREADS; thread++) total += tally->totals[THREAD_INDEX][thread];
        atomic_add_term(sums + CHECKSUM_AT + THREAD_INDEX, total);
    }
}

// Brings equal labels together by a counting sort, and adds the clusters' sizes. The order ends with
// entries of label -1, up to whole tiles.
FUNCTION void sort_rows(GLOBAL sum_t *sums, IN_SHARED Tally *tally, IN_SHARED const int *labels,
                        GLOBAL const Params *params, int tiles) {
    const int buckets = min(CLUSTERS, BUCKETS), is_shared = CLUSTERS > BUCKETS;
    for (int bucket = THREAD_INDEX; bucket < buckets; bucket += THREADS) tally->buckets[bucket] = 0;
    if (THREAD_INDEX == 0) tally->sorted_count = 0;
    BARRIER();
#pragma unroll 1
    for (int row = THREAD_INDEX; row < tiles * THREADS; row += THREADS) {
        const Entry none = {0, -1};
        tally->sorted[row] = none;
        if (labels[row] < 0) continue;
        shared_add(tally->buckets + labels[row] % BUCKETS, 1);
        if (is_shared) atomic_add_term(sums + SIZES_AT + labels[row], 1.0);
    }
    BARRIER();
    // The buckets may lie in any order, so each takes the next free places.
#pragma unroll 1
    for (int bucket = THREAD_INDEX; bucket < buckets; bucket += THREADS) {
        const int size = tally->buckets[bucket];
        if (size == 0) continue;
        tally->buckets[bucket] = shared_add(&tally->sorted_count, size);
        if (!is_shared) atomic_add_term(sums + SIZES_AT + bucket, (double)size);
    }
    BARRIER();
#pragma unroll 1
    for (int row = THREAD_INDEX; row < tiles * THREADS; row += THREADS) {
        const Entry entry = {(unsigned)row, labels[row]};
        if (entry.label >= 0) tally->sorted[shared_add(tally->buckets + entry.label % BUCKETS, 1)] = entry;
    }
    BARRIER();
}

// `sums` are those of the thread's first column in cluster 0. A cluster's second digits follow its first ones.
FUNCTION void end_run(GLOBAL sum_t *sums, int label, int left, double totals[HELD][2]) {
#pragma unroll
    for (int held = 0; held < HELD; held++) {
        if (label >= 0 && (WIDTH % SLAB == 0 || left + held * SPAN < WIDTH)) {
            GLOBAL sum_t *sum = sums + label * STRIDE + held * SPAN;
            atomic_add_term(sum, totals[held][0]);
            if (REPRODUCIBLE && totals[held][1] != 0) atomic_add_term(sum + WIDTH, totals[held][1]);
        }
        totals[held][0] = totals[held][1] = 0;
    }
}

FUNCTION void add_sorted_rows(GLOBAL sum_t *sums, IN_SHARED const Tally *tally, GLOBAL const Params *params,
                              GLOBAL const VALUE *rows, int tiles) {
    const int length = tiles * SPAN;
    IN_SHARED const Entry *entries = tally->sorted + THREAD_INDEX / SPAN * length;
#pragma unroll 1
    for (int left = THREAD_INDEX % SPAN; left < WIDTH; left += SLAB) {
        double origin[HELD], factors[HELD], totals[HELD][2] = {{0}};
#pragma unroll
        for (int held = 0; held < HELD; held++) {
            const int column = min(left + held * SPAN, WIDTH - 1);
            origin[held] = params->origin[column], factors[held] = REPRODUCIBLE ? params->factors[column] : 1;
        }
        int label = -1;
#pragma unroll 1
        for (int at = 0; at < length; at += SPAN) {
            // All these loads are under way before the first is waited for.
            VALUE values[SPAN][HELD];
#pragma unroll
            for (int index = 0; index < SPAN; index++) {
                GLOBAL const VALUE *row = rows + (u64)entries[at + index].row * WIDTH + left;
#pragma unroll
                for (int held = 0; held < HELD; held++)
                    values[index][held] = WIDTH % SLAB == 0 || left + held * SPAN < WIDTH ? row[held * SPAN] : 0;
            }
#pragma unroll
            for (int index = 0; index < SPAN; index++) {
                if (entries[at + index].label != label) {
                    end_run(sums + left, label, left, totals);
                    label = entries[at + index].label;
                }
#pragma unroll
                for (int held = 0; held < HELD; held++) {
                    double term = ((double)values[index][held] - origin[held]) * factors[held];
                    totals[held][0] += take_digit(&term);
                    if (REPRODUCIBLE) totals[held][1] += take_digit(&term);
                }
            }
        }
        end_run(sums + left, label, left, totals);
    }
}
