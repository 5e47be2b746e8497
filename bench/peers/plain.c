// The Coulomb sum as one would first write it, left to the compiler.

#include "harness.h"

static void map_planes(Atoms atoms, float spacing, int n, int first, int end, float *out) {
#pragma omp parallel for collapse(2)
    for (int i = first; i < end; i++)
        for (int j = 0; j < n; j++)
            for (int k = 0; k < n; k++) {
                float sum = 0;
                for (int a = 0; a < atoms.count; a++) {
                    float dx = i * spacing - atoms.x[a];
                    float dy = j * spacing - atoms.y[a];
                    float dz = k * spacing - atoms.z[a];
                    sum += atoms.q[a] / sqrtf(dx * dx + dy * dy + dz * dz);
                }
                out[((size_t)(i - first) * n + j) * n + k] = KT_PER_E * sum;
            }
}
