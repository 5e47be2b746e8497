// Put before a model's own kernels: the macros for tensors, and the operations that hetrun supplies.

// OpenCL has no pointers into a buffer, so a tensor is passed as a buffer and a start.
#define TENSOR(name) GLOBAL float *name##_buffer, i64 name##_start
#define OPEN(name) GLOBAL float *const name = name##_buffer + name##_start

KERNEL void hetrun_set(TENSOR(to), TENSOR(from), i64 count, i64 copies) {
    OPEN(to);
    OPEN(from);
    const i64 i = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX;
    if (i < count) to[i] = copies ? from[i] : 0.0f;
}

#define HETRUN_TILE 64
#define HETRUN_DEPTH 16
// One more than the tile, so that threads which store down a column meet in no bank.
#define HETRUN_PITCH 65

// c = a b, or c += a b. A group of 256 threads takes a square of 64, and each thread 4 x 4 values
// of that, 16 apart. Every value is summed in the order of k.
KERNEL void hetrun_multiply(TENSOR(c), TENSOR(a), TENSOR(b), i64 m, i64 n, i64 k, i64 adds,
                            i64 a_down, i64 a_along, i64 b_down, i64 b_along) {
    OPEN(c);
    OPEN(a);
    OPEN(b);
    SHARED float left[HETRUN_DEPTH * HETRUN_PITCH], right[HETRUN_DEPTH * HETRUN_PITCH];
    const int across = (int)((n + HETRUN_TILE - 1) / HETRUN_TILE);
    const i64 row = (int)GROUP_INDEX / across * HETRUN_TILE;
    const i64 column = (int)GROUP_INDEX % across * HETRUN_TILE;
    const int thread = THREAD_INDEX, y = thread / 16, x = thread % 16;
    float sums[4][4];
#pragma unroll
    for (int i = 0; i < 16; i++) sums[i / 4][i % 4] = 0.0f;
    for (i64 first = 0; first < k; first += HETRUN_DEPTH) {
        // Neighbouring threads read neighbouring values, whichever way a matrix lies.
#pragma unroll
        for (int at = thread; at < HETRUN_TILE * HETRUN_DEPTH; at += 256) {
            const int i = a_along == 1 ? at / HETRUN_DEPTH : at % HETRUN_TILE;
            const int p = a_along == 1 ? at % HETRUN_DEPTH : at / HETRUN_TILE;
            const int j = b_along == 1 ? at % HETRUN_TILE : at / HETRUN_DEPTH;
            const int q = b_along == 1 ? at / HETRUN_TILE : at % HETRUN_DEPTH;
            left[p * HETRUN_PITCH + i] =
                row + i < m && first + p < k ? a[(row + i) * a_down + (first + p) * a_along] : 0.0f;
            right[q * HETRUN_PITCH + j] =
                column + j < n && first + q < k ? b[(first + q) * b_down + (column + j) * b_along] : 0.0f;
        }
        BARRIER();
        if (row + y < m && column + x < n) {
#pragma unroll
            for (int p = 0; p < HETRUN_DEPTH; p++) {
                float from_left[4], from_right[4];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    from_left[i] = left[p * HETRUN_PITCH + y + 16 * i];
                    from_right[i] = right[p * HETRUN_PITCH + x + 16 * i];
                }
#pragma unroll
                for (int i = 0; i < 16; i++)
                    sums[i / 4][i % 4] = fmaf(from_left[i / 4], from_right[i % 4], sums[i / 4][i % 4]);
            }
        }
        BARRIER();
    }
#pragma unroll
    for (int i = 0; i < 16; i++) {
        const i64 r = row + y + 16 * (i / 4), s = column + x + 16 * (i % 4);
        if (r < m && s < n) c[r * n + s] = sums[i / 4][i % 4] + (adds ? c[r * n + s] : 0.0f);
    }
}
