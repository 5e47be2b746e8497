// The operations of ops.rs on a GPU, but for attention. Every value has one writer, and every sum a
// fixed order, so a run gives the same bits each time. Ops::new defines the model's sizes.

#ifdef __OPENCL_VERSION__
#define expf exp
#define exp2f exp2
#define log2f log2
#define sqrtf sqrt
#define LOCAL __local
#else
#define LOCAL
#endif
#define LOWEST (-3.0e38f)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define JOINED(a, b, is_largest) ((is_largest) ? fmaxf(a, b) : (a) + (b))
// A thread reads so many values before it writes any. With one read at a time, it would mostly wait.
#define BATCH 8

// The shared memory that join needs.
#define JOIN_VALUES (THREADS + 8)

// Gives all threads of a group the sum, or the largest, of their values.
FUNCTION float join(LOCAL float *shared, float value, bool is_largest) {
    shared[THREAD_INDEX] = value;
    BARRIER();
    if (THREAD_INDEX < 8) {
        UNROLLED(i, THREADS / 8 - 1) value = JOINED(value, shared[THREAD_INDEX + 8 + 8 * i], is_largest);
        shared[THREADS + THREAD_INDEX] = value;
    }
    BARRIER();
    value = shared[THREADS];
    UNROLLED(i, 7) value = JOINED(value, shared[THREADS + 1 + i], is_largest);
    return value;
}

// From here on, a group takes a row.

#define COLUMN(k) (start + (k) * THREADS)
#define EACH_BATCH_OF_COLUMNS(columns) for (int start = THREAD_INDEX; start < (int)(columns); start += BATCH * THREADS)
#define EACH_COLUMN(k, columns) UNROLLED(k, BATCH) if (COLUMN(k) < (int)(columns))
// Runs `body` for each value `x` of the thread, which lies in COLUMN(k).
#define EACH_VALUE(x, row, columns, body)                     \
    EACH_BATCH_OF_COLUMNS(columns) {                          \
        float batch[BATCH];                                   \
        EACH_COLUMN(k, columns) batch[k] = (row)[COLUMN(k)];  \
        EACH_COLUMN(k, columns) {                             \
            const float x = batch[k];                         \
            body;                                             \
        }                                                     \
    }

FUNCTION float mean_of(LOCAL float *shared, GLOBAL const float *row) {
    float sum = 0.0f;
    EACH_VALUE(x, row, WIDTH, sum += x);
    return join(shared, sum, false) / WIDTH;
}

// The reciprocal of a row's deviation.
FUNCTION float scale_of(LOCAL float *shared, GLOBAL const float *row, float mean) {
    float sum = 0.0f;
    EACH_VALUE(x, row, WIDTH, sum += (x - mean) * (x - mean));
    return 1.0f / sqrtf(join(shared, sum, false) / WIDTH + EPSILON);
}

KERNEL void norm_rows(TENSOR(output), TENSOR(input), TENSOR(gains)) {
    OPEN(output); OPEN(input); OPEN(gains);
    SHARED float shared[JOIN_VALUES];
    const i64 row = GROUP_INDEX * WIDTH;
    const float mean = mean_of(shared, input + row), scale = scale_of(shared, input + row, mean);
    EACH_VALUE(x, input + row, WIDTH, output[row + COLUMN(k)] = (x - mean) * scale * gains[COLUMN(k)] + gains[WIDTH + COLUMN(k)]);
}

KERNEL void norm_backward(TENSOR(gradient), TENSOR(moments), TENSOR(upstream), TENSOR(input), TENSOR(gains)) {
    OPEN(gradient); OPEN(moments); OPEN(upstream); OPEN(input); OPEN(gains);
    SHARED float shared[JOIN_VALUES];
    const i64 row = GROUP_INDEX * WIDTH;
    const float mean = mean_of(shared, input + row), scale = scale_of(shared, input + row, mean);
    float level = 0.0f, tilt = 0.0f;
    EACH_VALUE(grad, upstream + row, WIDTH, {
        level += grad * gains[COLUMN(k)];
        tilt += grad * gains[COLUMN(k)] * (input[row + COLUMN(k)] - mean);
    });
    level = join(shared, level, false) / WIDTH;
    tilt = join(shared, tilt, false) * scale * scale / WIDTH;
    EACH_VALUE(sum, gradient + row, WIDTH, {
        const i64 at = row + COLUMN(k);
        gradient[at] = sum + scale * (upstream[at] * gains[COLUMN(k)] - level - (input[at] - mean) * tilt);
    });
    if (THREAD_INDEX < 2) moments[2 * GROUP_INDEX + THREAD_INDEX] = THREAD_INDEX ? scale : mean;
}

KERNEL void scan(TENSOR(scans), TENSOR(logits), TENSOR(targets), i64 columns, i64 first) {
    OPEN(scans); OPEN(logits); OPEN(targets);
    SHARED float shared[JOIN_VALUES];
    GLOBAL const float *row = logits + GROUP_INDEX * columns;
    GLOBAL float *own = scans + 3 * GROUP_INDEX;
    const float before = first ? own[0] : LOWEST;
    float most = before, sum = 0.0f;
    EACH_VALUE(logit, row, columns, most = fmaxf(most, logit));
    most = join(shared, most, true);
    EACH_VALUE(logit, row, columns, sum += expf(logit - most));
    sum = join(shared, sum, false);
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
    const int place = (int)targets[GROUP_INDEX] - (int)first;
    EACH_VALUE(logit, row, columns, row[COLUMN(k)] = expf(logit - most) * factor - (COLUMN(k) == place ? scale : 0.0f));
}

// The second step of a column's sum: a row of `band_sums` is that column's sum in each band.
KERNEL void add_bands(TENSOR(sums), TENSOR(band_sums), i64 bands) {
    OPEN(sums); OPEN(band_sums);
    SHARED float shared[JOIN_VALUES];
    float sum = 0.0f;
    EACH_VALUE(x, band_sums + GROUP_INDEX * bands, bands, sum += x);
    sum = join(shared, sum, false);
    if (THREAD_INDEX == 0) sums[GROUP_INDEX] += sum;
}

// From here on, a thread takes one column in a band of rows. The matrix has `count` rows.

#define FIND_BAND                                                                \
    const int across = ((int)columns + THREADS - 1) / THREADS;                   \
    const int column = (int)GROUP_INDEX % across * THREADS + THREAD_INDEX;       \
    const i64 band = (int)GROUP_INDEX / across;                                  \
    const int rows = (int)min(count - band * BAND_ROWS, (i64)BAND_ROWS);         \
    if (column >= columns) return
#define EACH_BATCH_OF_ROWS for (int start = 0; start < rows; start += BATCH)
#define EACH_ROW(k) UNROLLED(k, BATCH) if (start + k < rows)
#define ROW(k) (band * BAND_ROWS + start + (k))
#define AT(k) ((band * BAND_ROWS + start) * columns + column + (k) * (int)columns)

// A lone band needs no second step, and is given the sums themselves.
FUNCTION void note_sum(GLOBAL float *band_sums, int column, i64 band, i64 count, float sum) {
    const i64 bands = (count + BAND_ROWS - 1) / BAND_ROWS;
    band_sums[column * bands + band] = bands == 1 ? band_sums[column] + sum : sum;
}

KERNEL void add_bias(TENSOR(output), TENSOR(input), TENSOR(bias), i64 columns, i64 count) {
    OPEN(output); OPEN(input); OPEN(bias);
    FIND_BAND;
    const float own = bias[column];
    EACH_BATCH_OF_ROWS {
        float x[BATCH];
        EACH_ROW(k) x[k] = input[AT(k)];
        EACH_ROW(k) output[AT(k)] = x[k] + own;
    }
}

KERNEL void sum_columns(TENSOR(input), TENSOR(band_sums), i64 columns, i64 count) {
    OPEN(input); OPEN(band_sums);
    FIND_BAND;
    float sum = 0.0f;
    EACH_BATCH_OF_ROWS {
        float x[BATCH];
        EACH_ROW(k) x[k] = input[AT(k)];
        EACH_ROW(k) sum += x[k];
    }
    note_sum(band_sums, column, band, count, sum);
}

// The gradients of a norm's gains, and after them those of its biases.
KERNEL void sum_norm_columns(TENSOR(upstream), TENSOR(input), TENSOR(moments), TENSOR(band_sums), i64 columns, i64 count) {
    OPEN(upstream); OPEN(input); OPEN(moments); OPEN(band_sums);
    FIND_BAND;
    float of_gain = 0.0f, of_bias = 0.0f;
    EACH_BATCH_OF_ROWS {
        float grad[BATCH], x[BATCH];
        EACH_ROW(k) grad[k] = upstream[AT(k)], x[k] = input[AT(k)];
        EACH_ROW(k) of_gain += grad[k] * (x[k] - moments[2 * ROW(k)]) * moments[2 * ROW(k) + 1], of_bias += grad[k];
    }
    note_sum(band_sums, column, band, count, of_gain);
    note_sum(band_sums, WIDTH + column, band, count, of_bias);
}

// GELU is x times its gate.
#define GELU_LINEAR 1.5957692f
#define GELU_CUBIC (0.044715f * GELU_LINEAR)

FUNCTION float gate_of(float x) { return 1.0f / (1.0f + expf(-x * fmaf(GELU_CUBIC * x, x, GELU_LINEAR))); }

KERNEL void gelu(TENSOR(output), TENSOR(input), TENSOR(bias), i64 columns, i64 count) {
    OPEN(output); OPEN(input); OPEN(bias);
    FIND_BAND;
    const float own = bias[column];
    EACH_BATCH_OF_ROWS {
        float x[BATCH];
        EACH_ROW(k) x[k] = input[AT(k)];
        EACH_ROW(k) output[AT(k)] = (x[k] + own) * gate_of(x[k] + own);
    }
}

KERNEL void gelu_backward(TENSOR(gradient), TENSOR(input), TENSOR(bias), TENSOR(band_sums), i64 columns, i64 count) {
    OPEN(gradient); OPEN(input); OPEN(bias); OPEN(band_sums);
    FIND_BAND;
    const float own = bias[column];
    float sum = 0.0f;
    EACH_BATCH_OF_ROWS {
        float grad[BATCH], inputs[BATCH];
        EACH_ROW(k) grad[k] = gradient[AT(k)], inputs[k] = input[AT(k)];
        EACH_ROW(k) {
            const float x = inputs[k] + own, gate = gate_of(x);
            const float own_grad = grad[k] * gate * fmaf(x * (1.0f - gate), fmaf(3.0f * GELU_CUBIC * x, x, GELU_LINEAR), 1.0f);
            gradient[AT(k)] = own_grad;
            sum += own_grad;
        }
    }
    note_sum(band_sums, column, band, count, sum);
}
