// The Coulomb sum tuned by hand: five vector instructions a pair, at the widest vectors.
//
// |q|/r is rsqrt(r^2/q^2). Within a plane, r^2/q^2 is an entry of a table over y plus an entry of
// a table over z. One Newton step is fused with the sum. N must be a multiple of 16.

#include "harness.h"

#if defined(__AVX512F__)
#include <immintrin.h>
typedef __m512 Vector;
#define splat _mm512_set1_ps
#define estimate _mm512_rsqrt14_ps
#elif defined(__AVX2__)
#include <immintrin.h>
typedef __m256 Vector;
#define splat _mm256_set1_ps
#define estimate _mm256_rsqrt_ps
#else
#include <arm_neon.h>
typedef float32x4_t Vector;
#define splat vdupq_n_f32
static inline Vector estimate(Vector s) {
    Vector e = vrsqrteq_f32(s);
    return e * vrsqrtsq_f32(s * e, e);
}
#endif

enum { LANES = sizeof(Vector) / sizeof(float), BLOCK = 128, ROWS = 8, PLANES = 2 };

// Adds a block of atoms of one sign to eight rows of one vector's width.
static inline void add_rows(int count, const float (*over_y)[ROWS], const Vector *over_z, float scale, float *out, int n) {
    Vector sums[ROWS] = {0};
    for (int a = 0; a < count; a++)
#pragma GCC unroll 8
        for (int row = 0; row < ROWS; row++) {
            Vector s = over_z[a] + splat(over_y[a][row]), e = estimate(s);
            sums[row] += e * (splat(3) - s * e * e);
        }
    for (int row = 0; row < ROWS; row++) *(Vector *)(out + row * n) += sums[row] * splat(scale);
}

static void add_block(Atoms atoms, const int *ids, int count, float h, int n, int first, int end, float *out) {
    Vector over_z[n / LANES][BLOCK], lanes;
    float over_y[BLOCK][ROWS] __attribute__((aligned(32))), x[BLOCK], y[BLOCK], w[BLOCK];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    for (int a = 0; a < count; a++) {
        x[a] = atoms.x[ids[a]], y[a] = atoms.y[ids[a]];
        w[a] = 1 / (atoms.q[ids[a]] * atoms.q[ids[a]]);
        for (int v = 0; v < n / LANES; v++) {
            Vector dz = (lanes + splat(v * LANES)) * splat(h) - splat(atoms.z[ids[a]]);
            over_z[v][a] = dz * dz * splat(w[a]);
        }
    }
    const float scale = copysignf(0.5f * KT_PER_E, atoms.q[ids[0]]);
    for (int i = first; i < end; i++)
        for (int j = 0; j < n; j += ROWS) {
            for (int a = 0; a < count; a++)
#pragma omp simd
                for (int row = 0; row < ROWS; row++) {
                    float dx = i * h - x[a], dy = (j + row) * h - y[a];
                    over_y[a][row] = (dx * dx + 1e-9f + dy * dy) * w[a];
                }
            for (int v = 0; v < n / LANES; v++)
                add_rows(count, over_y, over_z[v], scale, out + ((size_t)(i - first) * n + j) * n + v * LANES, n);
        }
}

static void map_planes(Atoms atoms, float spacing, int n, int first, int end, float *out) {
    int *ids[2], counts[2] = {0, 0};
    for (int sign = 0; sign < 2; sign++) ids[sign] = malloc(atoms.count * sizeof(int));
    for (int a = 0; a < atoms.count; a++)
        if (fabsf(atoms.q[a]) > 1e-12f) ids[atoms.q[a] < 0][counts[atoms.q[a] < 0]++] = a;

#pragma omp parallel for schedule(dynamic)
    for (int i = first; i < end; i += PLANES)
        for (int sign = 0; sign < 2; sign++)
            for (int a = 0; a < counts[sign]; a += BLOCK) {
                int count = counts[sign] - a < BLOCK ? counts[sign] - a : BLOCK;
                int until = i + PLANES < end ? i + PLANES : end;
                add_block(atoms, ids[sign] + a, count, spacing, n, i, until, out + (size_t)(i - first) * n * n);
            }
}
