// Causal attention on a GPU, in tiles, after FlashAttention-2 (Dao, 2023). It follows kernels.c.
//
// A group owns TILE rows of one head of one window, and goes through the other rows a tile at a time.
// No score reaches device memory. A head that is wider than TILE has a group for each slice of TILE
// columns. The backward step has a kernel that owns queries and one that owns keys, so it needs no atomics.
//
// Scores are scaled for exp2f. The softmax_stats of a head are two lists with a number for each row:
// the base-2 logarithm of its softmax's sum, and the product of its output with the output's gradient.

#if TILE != 64 || THREADS != 128
#error "the threads do not cover a square"
#endif
#define QUADS (TILE / 4)
#define SLICES ((HEAD + TILE - 1) / TILE)
#define SCORE_SCALE (SCALE * 1.44269504f)
// So many heads are under way together. Their keys and values then stay in the L2 cache.
#define BUNCH 32

// Of a square of TILE, a thread has 4 rows and two quads of columns, one in each half. So 12 reads of
// shared memory serve 128 multiplications. Eight neighbouring threads share their rows.
#define OWN_ROW(r) (THREAD_INDEX / 8 * 4 + (r))
#define OWN_QUAD(h) (THREAD_INDEX % 8 + 8 * (h))
#define OWN_COLUMN(c) (4 * OWN_QUAD((c) / 4) + (c) % 4)
#define EACH_OWN(r, c) UNROLLED(r, 4) UNROLLED(c, 8)
// The halves in which a head has columns.
#define HALVES (HEAD > TILE / 2 ? 2 : 1)

// One instruction moves a quad.
typedef struct __attribute__((aligned(16))) {
    float at[4];
} Quad;

// Each four rows of a tile have their quads in another order, so that threads meet in no bank. Padding
// would do that too, but two tiles would then pass the 32 KiB that every OpenCL device has.
#define IN_TILE(row, quad) ((row) * QUADS + ((quad) ^ ((row) >> 2 & 7)))

// What a group works on.
typedef struct {
    LOCAL Quad *left, *right;
    // The rows of a window, and the first that the group owns.
    int rows, own;
    int head, slice;
    i64 window;
} Task;

// One head's columns in the rows of one window. Queries, keys and values get their bias as they are read.
typedef struct {
    GLOBAL float *start, *bias;
    int pitch;
    bool has_bias;
} Matrix;

// The groups with the most work start first: those of late queries, and of early keys.
FUNCTION Task find_task(LOCAL Quad *left, LOCAL Quad *right, int rows, bool owns_keys) {
    const int tiles = (rows + TILE - 1) / TILE, group = (int)GROUP_INDEX;
    const int before = group / (BUNCH * tiles) * BUNCH, place = group % (BUNCH * tiles);
    const int bunch = min(BUNCH, (int)GROUP_COUNT / tiles - before);
    const int tile = place / bunch, index = before + place % bunch;
    const Task task = {left, right, rows, TILE * (owns_keys ? tile : tiles - 1 - tile),
                       index / SLICES % HEADS, index % SLICES, index / SLICES / HEADS};
    return task;
}

// In a tensor with one width of columns.
FUNCTION Matrix head_of(Task task, GLOBAL float *tensor) {
    const Matrix matrix = {tensor + task.window * task.rows * WIDTH + task.head * HEAD, tensor, WIDTH, false};
    return matrix;
}

enum { QUERIES, KEYS, VALUES };

FUNCTION Matrix part_of(Task task, GLOBAL float *qkv, GLOBAL float *bias, int part) {
    const int column = part * WIDTH + task.head * HEAD;
    const Matrix matrix = {qkv + task.window * task.rows * 3 * WIDTH + column, bias + column, 3 * WIDTH, true};
    return matrix;
}

FUNCTION GLOBAL float *stats_of(Task task, GLOBAL float *softmax_stats) {
    return softmax_stats + (task.window * HEADS + task.head) * 2 * task.rows;
}

// Zero for a row that is not `in_window`, and for columns beyond the head.
FUNCTION Quad read_quad(GLOBAL const float *row, int column, bool in_window) {
    Quad quad = {{0.0f, 0.0f, 0.0f, 0.0f}};
#if IS_ALIGNED
    if (in_window && (HEAD % TILE == 0 || column < HEAD)) quad = *(GLOBAL const Quad *)(row + column);
#else
    UNROLLED(i, 4) if (in_window && column + i < HEAD) quad.at[i] = row[column + i];
#endif
    return quad;
}

// Copies a slice of the rows from `first` on.
FUNCTION void load_tile(Task task, LOCAL Quad *tile, Matrix from, int first, int slice) {
    const int across = 8 * HALVES, down = THREADS / across, row = THREAD_INDEX / across, quad = THREAD_INDEX % across;
    const int column = slice * TILE + 4 * quad, rows_left = task.rows - first - row;
    GLOBAL const float *start = from.start + (i64)(first + row) * from.pitch;
    const Quad bias = read_quad(from.bias, column, from.has_bias);
    UNROLLED(step, TILE * 8 * HALVES / THREADS) {
        Quad values = read_quad(start + (i64)step * down * from.pitch, column, step * down < rows_left);
        if (from.has_bias) UNROLLED(i, 4) values.at[i] += bias.at[i];
        tile[IN_TILE(step * down + row, quad)] = values;
    }
}

// Whether the step before has used the same other rows. Unless there are slices, they are still in place.
enum { NEW_ROWS, SAME_ROWS };
#define MUST_LOAD(which) ((which) == NEW_ROWS || SLICES > 1)

// The products of the group's rows of `own` with the rows of `others` from `first` on.
FUNCTION void compare(Task task, float products[4][8], Matrix own, Matrix others, int first, int which) {
    EACH_OWN(r, c) products[r][c] = 0.0f;
    for (int slice = 0; slice < SLICES; slice++) {
        BARRIER();
        load_tile(task, task.left, own, task.own, slice);
        if (MUST_LOAD(which)) load_tile(task, task.right, others, first, slice);
        BARRIER();
#pragma unroll 2
        for (int quad = 0; quad < min(QUADS, (HEAD + 3) / 4); quad++) {
            LOCAL const Quad *rows = task.left + IN_TILE(OWN_ROW(0), quad);
            LOCAL const Quad *columns = task.right + IN_TILE(OWN_COLUMN(0), quad);
            Quad left[4];
            UNROLLED(r, 4) left[r] = rows[r * QUADS];
            UNROLLED(c, 8) {
                const Quad right = columns[(c / 4 * TILE / 2 + c % 4) * QUADS];
                UNROLLED(i, 4) UNROLLED(r, 4) products[r][c] = fmaf(left[r].at[i], right.at[i], products[r][c]);
            }
        }
    }
}

// Adds the group's slice of the rows of `others` from `first` on, each times its column of `weights`.
FUNCTION void add_weighted(Task task, float sums[4][8], float weights[4][8], Matrix others, int first, int which) {
    BARRIER();
    UNROLLED(r, 4) UNROLLED(h, 2) {
        Quad quad;
        UNROLLED(i, 4) quad.at[i] = weights[r][4 * h + i];
        task.left[IN_TILE(OWN_ROW(r), OWN_QUAD(h))] = quad;
    }
    if (MUST_LOAD(which)) load_tile(task, task.right, others, first, task.slice);
    BARRIER();
#pragma unroll 1
    for (int start = 0; 4 * start < min(TILE, task.rows - first); start += 2) UNROLLED(step, 2) {
        const int quad = start + step;
        LOCAL const Quad *rows = task.left + IN_TILE(OWN_ROW(0), quad);
        LOCAL const Quad *columns = task.right + IN_TILE(4 * quad, OWN_QUAD(0));
        Quad left[4];
        UNROLLED(r, 4) left[r] = rows[r * QUADS];
        UNROLLED(j, 4) UNROLLED(h, HALVES) {
            const Quad right = columns[j * QUADS + 8 * h];
            UNROLLED(r, 4) UNROLLED(i, 4) sums[r][4 * h + i] = fmaf(left[r].at[j], right.at[i], sums[r][4 * h + i]);
        }
    }
}

// Gives the threads that share four rows the sum, or the largest, of their values for each row.
FUNCTION Quad join_rows(Task task, Quad values, bool is_largest) {
    BARRIER();
    task.right[THREAD_INDEX] = values;
    BARRIER();
    values = task.right[THREAD_INDEX / 8 * 8];
    UNROLLED(other, 7) {
        const Quad others = task.right[THREAD_INDEX / 8 * 8 + 1 + other];
        UNROLLED(r, 4) values.at[r] = JOINED(values.at[r], others.at[r], is_largest);
    }
    return values;
}

// Writes the group's slice of its rows, each times its factor.
FUNCTION void store_tile(Task task, Matrix to, float sums[4][8], Quad factors) {
    UNROLLED(r, 4) UNROLLED(h, HALVES) {
        const int row = task.own + OWN_ROW(r), column = task.slice * TILE + 4 * OWN_QUAD(h);
        Quad quad;
        UNROLLED(i, 4) quad.at[i] = sums[r][4 * h + i] * factors.at[r];
#if IS_ALIGNED
        if (row < task.rows && column < HEAD) *(GLOBAL Quad *)(to.start + (i64)row * to.pitch + column) = quad;
#else
        UNROLLED(i, 4) if (row < task.rows && column + i < HEAD) to.start[(i64)row * to.pitch + column + i] = quad.at[i];
#endif
    }
}

// One thread writes the numbers of four rows.
FUNCTION void store_stats(Task task, GLOBAL float *list, Quad values) {
    UNROLLED(r, 4) {
        const int row = task.own + OWN_ROW(r);
        if (task.slice == 0 && THREAD_INDEX % 8 == 0 && row < task.rows) list[row] = values.at[r];
    }
}

// The number of the row that is the thread's column `c`, in the tile from `first` on.
FUNCTION float read_stat(Task task, GLOBAL const float *list, int first, int c) {
    const int start = first + OWN_COLUMN(0), offset = c / 4 * TILE / 2 + c % 4;
    return offset < task.rows - start ? (list + start)[offset] : 0.0f;
}

FUNCTION Quad all_four(float value) {
    const Quad quad = {{value, value, value, value}};
    return quad;
}

#define BEGIN_TASK(owns_keys)                                               \
    SHARED Quad left[TILE * QUADS], right[TILE * QUADS];                    \
    const Task task = find_task(left, right, (int)rows, owns_keys);         \
    const Matrix queries = part_of(task, qkv, bias, QUERIES);               \
    const Matrix keys = part_of(task, qkv, bias, KEYS), values = part_of(task, qkv, bias, VALUES); \
    GLOBAL float *const log_sums = stats_of(task, softmax_stats)

KERNEL void attend(TENSOR(qkv), TENSOR(softmax_stats), TENSOR(bias), TENSOR(output), i64 rows) {
    OPEN(qkv); OPEN(softmax_stats); OPEN(bias); OPEN(output);
    BEGIN_TASK(false);
    float mixed[4][8], weights[4][8];
    Quad most = all_four(LOWEST), sums = all_four(0.0f);
    EACH_OWN(r, c) mixed[r][c] = 0.0f;
    for (int first = 0; first <= task.own; first += TILE) {
        compare(task, weights, queries, keys, first, NEW_ROWS);
        EACH_OWN(r, c) weights[r][c] *= SCORE_SCALE;
        if (first == task.own) EACH_OWN(r, c) weights[r][c] = OWN_COLUMN(c) <= OWN_ROW(r) ? weights[r][c] : LOWEST;
        Quad higher = most;
        EACH_OWN(r, c) higher.at[r] = fmaxf(higher.at[r], weights[r][c]);
        higher = join_rows(task, higher, true);
        UNROLLED(r, 4) {
            const float fading = exp2f(most.at[r] - higher.at[r]);
            sums.at[r] *= fading;
            UNROLLED(c, 8) {
                mixed[r][c] *= fading;
                weights[r][c] = exp2f(weights[r][c] - higher.at[r]);
                sums.at[r] += weights[r][c];
            }
        }
        most = higher;
        add_weighted(task, mixed, weights, values, first, NEW_ROWS);
    }
    sums = join_rows(task, sums, false);
    UNROLLED(r, 4) most.at[r] += log2f(sums.at[r]), sums.at[r] = 1.0f / sums.at[r];
    store_tile(task, head_of(task, output), mixed, sums);
    store_stats(task, log_sums, most);
}

KERNEL void query_gradient(TENSOR(qkv), TENSOR(softmax_stats), TENSOR(bias), TENSOR(gradient), TENSOR(upstream), TENSOR(output), i64 rows) {
    OPEN(qkv); OPEN(softmax_stats); OPEN(bias); OPEN(gradient); OPEN(upstream); OPEN(output);
    BEGIN_TASK(false);
    const Matrix upstreams = head_of(task, upstream), outputs = head_of(task, output);
    Quad levels = all_four(0.0f), log_sum;
    UNROLLED(r, 4) {
        const i64 row = min(task.own + OWN_ROW(r), task.rows - 1);
        log_sum.at[r] = log_sums[row];
        for (int column = 4 * OWN_QUAD(0); column < HEAD; column += TILE / 2) {
            const Quad grad = read_quad(upstreams.start + row * WIDTH, column, true);
            const Quad own = read_quad(outputs.start + row * WIDTH, column, true);
            UNROLLED(i, 4) levels.at[r] = fmaf(grad.at[i], own.at[i], levels.at[r]);
        }
    }
    levels = join_rows(task, levels, false);
    store_stats(task, log_sums + task.rows, levels);
    float sums[4][8], scores[4][8], of_scores[4][8];
    EACH_OWN(r, c) sums[r][c] = 0.0f;
    for (int first = 0; first <= task.own; first += TILE) {
        compare(task, of_scores, upstreams, values, first, NEW_ROWS);
        compare(task, scores, queries, keys, first, NEW_ROWS);
        EACH_OWN(r, c) of_scores[r][c] = exp2f(scores[r][c] * SCORE_SCALE - log_sum.at[r]) * (of_scores[r][c] - levels.at[r]);
        if (first == task.own) EACH_OWN(r, c) of_scores[r][c] = OWN_COLUMN(c) <= OWN_ROW(r) ? of_scores[r][c] : 0.0f;
        add_weighted(task, sums, of_scores, keys, first, SAME_ROWS);
    }
    store_tile(task, part_of(task, gradient, bias, QUERIES), sums, all_four(SCALE));
}

// Here the rows of a square are keys, and its columns queries. This runs after query_gradient.
KERNEL void key_value_gradient(TENSOR(qkv), TENSOR(softmax_stats), TENSOR(bias), TENSOR(gradient), TENSOR(upstream), i64 rows) {
    OPEN(qkv); OPEN(softmax_stats); OPEN(bias); OPEN(gradient); OPEN(upstream);
    BEGIN_TASK(true);
    const Matrix upstreams = head_of(task, upstream);
    float of_keys[4][8], of_values[4][8], weights[4][8], of_scores[4][8];
    EACH_OWN(r, c) of_keys[r][c] = of_values[r][c] = 0.0f;
    for (int first = task.own; first < task.rows; first += TILE) {
        compare(task, weights, keys, queries, first, NEW_ROWS);
        UNROLLED(c, 8) {
            const float log_sum = read_stat(task, log_sums, first, c);
            UNROLLED(r, 4) weights[r][c] = exp2f(weights[r][c] * SCORE_SCALE - log_sum);
        }
        if (first == task.own || first + TILE > task.rows) EACH_OWN(r, c) {
            const int query = first + OWN_COLUMN(c);
            weights[r][c] = task.own + OWN_ROW(r) <= query && query < task.rows ? weights[r][c] : 0.0f;
        }
        add_weighted(task, of_values, weights, upstreams, first, NEW_ROWS);
        compare(task, of_scores, values, upstreams, first, SAME_ROWS);
        UNROLLED(c, 8) {
            const float level = read_stat(task, log_sums + task.rows, first, c);
            UNROLLED(r, 4) of_scores[r][c] = weights[r][c] * (of_scores[r][c] - level);
        }
        add_weighted(task, of_keys, of_scores, queries, first, NEW_ROWS);
    }
    store_tile(task, part_of(task, gradient, bias, KEYS), of_keys, all_four(SCALE));
    store_tile(task, part_of(task, gradient, bias, VALUES), of_values, all_four(1.0f));
}
