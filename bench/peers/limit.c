// Measures the clock, and how many vector multiplications all cores together can issue.
// A pair needs three of them in the five-instruction loop, so that rate sets the loop's limit.

#include <omp.h>
#include <stdio.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX2__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
#ifdef __x86_64__
#define VECTOR_REGISTER "+v"
#else
#define VECTOR_REGISTER "+w"
#endif
typedef float Vector __attribute__((vector_size(4 * LANES)));
enum { STEPS = 20000000, CHAINS = 12 };

int main(void) {
    double hertz = 0, lanes_per_s = 0;
    for (int repeat = 0; repeat < 10; repeat++) {
        // A chain of additions takes a cycle each on every core that hetrun runs on.
        double started = omp_get_wtime();
        long sum = 1;
        for (int step = 0; step < STEPS / 8; step++)
#pragma GCC unroll 64
            for (int link = 0; link < 64; link++) {
                long term = step;
                __asm__ volatile("" : "+r"(term), "+r"(sum));
                sum += term;
            }
        double clock = 8.0 * STEPS / (omp_get_wtime() - started);
        hertz = clock > hertz ? clock : hertz;

        started = omp_get_wtime();
#pragma omp parallel
        {
            Vector one = (Vector){0} + 1;
            __asm__ volatile("" : VECTOR_REGISTER(one));
#define EACH_CHAIN(DO) DO(a) DO(b) DO(c) DO(d) DO(e) DO(f) DO(g) DO(h) DO(i) DO(j) DO(k) DO(l)
#define DECLARE(chain) Vector chain = one;
#define MULTIPLY(chain) chain *= one; __asm__ volatile("" : VECTOR_REGISTER(chain));
            EACH_CHAIN(DECLARE)
            for (int step = 0; step < STEPS; step++) { EACH_CHAIN(MULTIPLY) }
        }
        double rate = (double)omp_get_max_threads() * STEPS * CHAINS * LANES / (omp_get_wtime() - started);
        lanes_per_s = rate > lanes_per_s ? rate : lanes_per_s;
    }
    printf("{\"hertz\": %f, \"threads\": %d, \"multiplications_per_s\": %f}\n", hertz, omp_get_max_threads(), lanes_per_s);
}
