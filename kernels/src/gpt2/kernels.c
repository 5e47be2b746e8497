// The operations of ops.rs on a GPU. Every value has one writer, and every sum a fixed order, so a
// run gives the same bits each time. The host defines WIDTH, HEADS, HEAD, EPSILON, SCALE, THREADS and COLUMNS.

#ifdef __OPENCL_VERSION__
#define expf exp
#define logf log
#define sqrtf sqrt
#define LOCAL __local
#else
#define LOCAL
#endif
#define LOWEST (-3.0e38f)
#define EACH(i, count) for (int i = THREAD_INDEX; i < (int)(count); i += THREADS)
#define OVER_HEAD(i) _Pragma("unroll") for (int i = 0; i < HEAD; i++)

// Gives all threads of a group the sum, or the largest, of their values.
FUNCTION float join(LOCAL float *shared, float value, int is_largest) {
    const int own = THREAD_INDEX;
    shared[own] = value;
    BARRIER();
    for (int step = THREADS / 2; step > 0; step /= 2) {
        if (own < step) shared[own] = is_largest ? fmaxf(shared[own], shared[own + step]) : shared[own] + shared[own + step];
        BARRIER();
    }
    value = shared[0];
    BARRIER();
    return value;
}

FUNCTION float mean_of(LOCAL float *shared, GLOBAL const float *row) {
    float sum = 0.0f;
    EACH(i, WIDTH) sum += row[i];
    return join(shared, sum, 0) / WIDTH;
}

// The reciprocal of a row's deviation.
FUNCTION float scale_of(LOCAL float *shared, GLOBAL const float *row, float mean) {
    float sum = 0.0f;
    EACH(i, WIDTH) sum += (row[i] - mean) * (row[i] - mean);
    return 1.0f / sqrtf(join(shared, sum, 0) / WIDTH + EPSILON);
}

// From here on, a group takes a row.

KERNEL void norm_rows(TENSOR(output), TENSOR(input), TENSOR(gains)) {
    OPEN(output); OPEN(input); OPEN(gains);
    SHARED float shared[THREADS];
    const i64 row = GROUP_INDEX * WIDTH;
    const float mean = mean_of(shared, input + row), scale = scale_of(shared, input + row, mean);
    EACH(i, WIDTH) output[row + i] = (input[row + i] - mean) * scale * gains[i] + gains[WIDTH + i];
}

KERNEL void norm_backward(TENSOR(gradient), TENSOR(moments), TENSOR(upstream), TENSOR(input), TENSOR(gains)) {
    OPEN(gradient); OPEN(moments); OPEN(upstream); OPEN(input); OPEN(gains);
    SHARED float shared[THREADS];
    const i64 row = GROUP_INDEX * WIDTH;
    const float mean = mean_of(shared, input + row), scale = scale_of(shared, input + row, mean);
    float level = 0.0f, tilt = 0.0f;
    EACH(i, WIDTH) {
        level += upstream[row + i] * gains[i];
        tilt += upstream[row + i] * gains[i] * (input[row + i] - mean);
    }
    level = join(shared, level, 0) / WIDTH;
    tilt = join(shared, tilt, 0) * scale * scale / WIDTH;
    EACH(i, WIDTH) gradient[row + i] += scale * (upstream[row + i] * gains[i] - level - (input[row + i] - mean) * tilt);
    if (THREAD_INDEX < 2) moments[2 * GROUP_INDEX + THREAD_INDEX] = THREAD_INDEX ? scale : mean;
}

KERNEL void add_bias(TENSOR(rows), TENSOR(bias), i64 columns) {
    OPEN(rows); OPEN(bias);
    EACH(i, columns) rows[GROUP_INDEX * columns + i] += bias[i];
}

KERNEL void gelu(TENSOR(values), TENSOR(input), TENSOR(bias), i64 columns, i64 is_backward) {
    OPEN(values); OPEN(input); OPEN(bias);
    const float linear = 1.5957692f, cubic = 0.044715f * linear;
    EACH(i, columns) {
        const i64 at = GROUP_INDEX * columns + i;
        const float x = input[at] + bias[i], gate = 1.0f / (1.0f + expf(-x * (linear + cubic * x * x)));
        values[at] = is_backward ? values[at] * gate * (1.0f + x * (1.0f - gate) * (linear + 3.0f * cubic * x * x)) : x * gate;
    }
}

KERNEL void scan(TENSOR(scans), TENSOR(logits), TENSOR(targets), i64 columns, i64 first) {
    OPEN(scans); OPEN(logits); OPEN(targets);
    SHARED float shared[THREADS];
    GLOBAL const float *row = logits + GROUP_INDEX * columns;
    GLOBAL float *own = scans + 3 * GROUP_INDEX;
    const float before = first ? own[0] : LOWEST;
    float most = before, sum = 0.0f;
    EACH(i, columns) most = fmaxf(most, row[i]);
    most = join(shared, most, 1);
    EACH(i, columns) sum += expf(row[i] - most);
    sum = join(shared, sum, 0);
    if (THREAD_INDEX == 0) {
        const i64 place = (i64)targets[GROUP_INDEX] - first;
        own[0] = most;
        own[1] = first ? own[1] * expf(before - most) + sum : sum;
        if (place >= 0 && place < columns) own[2] = row[place];
    }
}

KERNEL void softmax_backward(TENSOR(logits), TENSOR(scans), TENSOR(targets), i64 columns, i64 first, float scale) {
    OPEN(logits); OPEN(scans); OPEN(targets);
    GLOBAL float *row = logits + GROUP_INDEX * columns;
    const float most = scans[3 * GROUP_INDEX], factor = scale / scans[3 * GROUP_INDEX + 1];
    const i64 place = (i64)targets[GROUP_INDEX] - first;
    EACH(i, columns) row[i] = expf(row[i] - most) * factor - (i == place ? scale : 0.0f);
}

// Here a group takes COLUMNS columns, and its threads share out the rows.

#define COLUMN (GROUP_INDEX * COLUMNS + THREAD_INDEX % COLUMNS)
#define OWN_ROWS(row, columns) \
    for (i64 row = THREAD_INDEX / COLUMNS; row < (COLUMN < (columns) ? count : 0); row += THREADS / COLUMNS)

FUNCTION void add_to_column(LOCAL float *shared, GLOBAL float *sums, i64 columns, float sum) {
    shared[THREAD_INDEX] = sum;
    BARRIER();
    if (THREAD_INDEX < COLUMNS && COLUMN < columns) {
        for (int other = THREAD_INDEX + COLUMNS; other < THREADS; other += COLUMNS) sum += shared[other];
        sums[COLUMN] += sum;
    }
}

KERNEL void add_columns(TENSOR(sums), TENSOR(rows), i64 columns, i64 count) {
    OPEN(sums); OPEN(rows);
    SHARED float shared[THREADS];
    float sum = 0.0f;
    OWN_ROWS(row, columns) sum += rows[row * columns + COLUMN];
    add_to_column(shared, sums, columns, sum);
}

KERNEL void add_gain_gradient(TENSOR(sums), TENSOR(upstream), TENSOR(input), TENSOR(moments), i64 count) {
    OPEN(sums); OPEN(upstream); OPEN(input); OPEN(moments);
    SHARED float shared[THREADS];
    float sum = 0.0f;
    OWN_ROWS(row, WIDTH) sum += upstream[row * WIDTH + COLUMN] * (input[row * WIDTH + COLUMN] - moments[2 * row]) * moments[2 * row + 1];
    add_to_column(shared, sums, WIDTH, sum);
}

// Attention has a thread for each row and head, which keeps its vectors in registers. Neighbouring
// threads have the same head of one window, so that one read of another row serves them all. A row's
// softmax_stats are the logarithm of its softmax's sum, and the product of its output with the
// output's gradient.

#define FIND_PLACE                                                     \
    const i64 thread = GROUP_INDEX * THREADS + THREAD_INDEX;           \
    if (thread >= count) return;                                       \
    const i64 head = thread / rows % HEADS, first = thread / rows / HEADS * rows, own = first + thread % rows
#define QUERY(tensor, row) (tensor + (row) * 3 * WIDTH + head * HEAD)
#define KEY(tensor, row) (QUERY(tensor, row) + WIDTH)
#define VALUE(tensor, row) (QUERY(tensor, row) + 2 * WIDTH)
#define OUTPUT(tensor, row) (tensor + (row) * WIDTH + head * HEAD)
// The same row, which the compiler cannot tell. It would keep a fourth vector, and run out of registers.
#define AGAIN(row) ((row) + (rows >> 62))
#define SOFTMAX_STATS(row) (softmax_stats + 2 * ((row) * HEADS + head))

FUNCTION float dot_with(const float *kept, GLOBAL const float *other) {
    float sum = 0.0f;
    OVER_HEAD(i) sum = fmaf(kept[i], other[i], sum);
    return sum;
}

KERNEL void attend(TENSOR(qkv), TENSOR(output), TENSOR(softmax_stats), i64 rows, i64 count) {
    OPEN(qkv); OPEN(output); OPEN(softmax_stats);
    FIND_PLACE;
    float query[HEAD], mixed[HEAD], most = LOWEST, sum = 0.0f;
    OVER_HEAD(i) query[i] = SCALE * QUERY(qkv, own)[i], mixed[i] = 0.0f;
    for (i64 row = first; row <= own; row++) {
        const float score = dot_with(query, KEY(qkv, row)), higher = fmaxf(most, score);
        const float fading = expf(most - higher), weight = expf(score - higher);
        OVER_HEAD(i) mixed[i] = fmaf(weight, VALUE(qkv, row)[i], fading * mixed[i]);
        sum = fading * sum + weight, most = higher;
    }
    OVER_HEAD(i) OUTPUT(output, own)[i] = mixed[i] / sum;
    SOFTMAX_STATS(own)[0] = most + logf(sum);
}

KERNEL void query_gradient(TENSOR(qkv), TENSOR(gradient), TENSOR(upstream), TENSOR(softmax_stats), TENSOR(output), i64 rows, i64 count) {
    OPEN(qkv); OPEN(gradient); OPEN(upstream); OPEN(softmax_stats); OPEN(output);
    FIND_PLACE;
    float query[HEAD], grad[HEAD], sums[HEAD];
    OVER_HEAD(i) query[i] = SCALE * QUERY(qkv, own)[i], grad[i] = OUTPUT(upstream, own)[i], sums[i] = 0.0f;
    const float log_sum = SOFTMAX_STATS(own)[0], level = dot_with(grad, OUTPUT(output, own));
    for (i64 row = first; row <= own; row++) {
        const float of_weight = dot_with(grad, VALUE(qkv, row)) - level;
        const float of_score = expf(dot_with(query, KEY(qkv, row)) - log_sum) * of_weight;
        OVER_HEAD(i) sums[i] = fmaf(of_score, KEY(qkv, AGAIN(row))[i], sums[i]);
    }
    OVER_HEAD(i) QUERY(gradient, own)[i] = SCALE * sums[i];
    SOFTMAX_STATS(own)[1] = level;
}

KERNEL void key_gradient(TENSOR(qkv), TENSOR(gradient), TENSOR(upstream), TENSOR(softmax_stats), i64 rows, i64 count) {
    OPEN(qkv); OPEN(gradient); OPEN(upstream); OPEN(softmax_stats);
    FIND_PLACE;
    float key[HEAD], value[HEAD], sums[HEAD];
    OVER_HEAD(i) key[i] = SCALE * KEY(qkv, own)[i], value[i] = VALUE(qkv, own)[i], sums[i] = 0.0f;
    for (i64 row = first + rows - 1; row >= own; row--) {
        const float of_weight = dot_with(value, OUTPUT(upstream, row)) - SOFTMAX_STATS(row)[1];
        const float of_score = expf(dot_with(key, QUERY(qkv, row)) - SOFTMAX_STATS(row)[0]) * of_weight;
        OVER_HEAD(i) sums[i] = fmaf(of_score, QUERY(qkv, AGAIN(row))[i], sums[i]);
    }
    OVER_HEAD(i) KEY(gradient, own)[i] = SCALE * sums[i];
}

KERNEL void value_gradient(TENSOR(qkv), TENSOR(gradient), TENSOR(upstream), TENSOR(softmax_stats), i64 rows, i64 count) {
    OPEN(qkv); OPEN(gradient); OPEN(upstream); OPEN(softmax_stats);
    FIND_PLACE;
    float key[HEAD], sums[HEAD];
    OVER_HEAD(i) key[i] = SCALE * KEY(qkv, own)[i], sums[i] = 0.0f;
    for (i64 row = first + rows - 1; row >= own; row--) {
        const float weight = expf(dot_with(key, QUERY(qkv, row)) - SOFTMAX_STATS(row)[0]);
        OVER_HEAD(i) sums[i] = fmaf(weight, OUTPUT(upstream, row)[i], sums[i]);
    }
    OVER_HEAD(i) VALUE(gradient, own)[i] = sums[i];
}
