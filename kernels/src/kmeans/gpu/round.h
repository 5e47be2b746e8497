// What both halves of the kernel know of a round. mod.rs defines the constants.

#if !HAS_DOUBLE
#error "kmeans needs double precision"
#endif

#ifdef __OPENCL_VERSION__
// PoCL's compiler crashes on a function that is given shared memory and is not inlined.
#undef FUNCTION
#define FUNCTION static inline __attribute__((always_inline))
#define IN_SHARED __local
#define LAUNCH_BOUNDS
#define shared_add atomic_add
#else
#define IN_SHARED
// Several groups share a multiprocessor, so that one computes while another waits for its rows.
#define LAUNCH_BOUNDS __launch_bounds__(THREADS, 3)
#define shared_add atomicAdd
#endif

typedef struct {
    // Only a round of seeding has sampler slots.
    u64 clusters, is_last, sampler_salt, sampler_slots;
    double scale, inertia_factor, row_margin, sampler_rate;
    double origin[WIDTH], factors[WIDTH];
} Params;

// The number of centres changes from round to round while seeding. So their arrays follow Params.
#define CLUSTERS ((int)params->clusters)
#define PANELS ((CLUSTERS + PANEL - 1) / PANEL)
#define WEIGHTS ((GLOBAL const float *)(params + 1))
#define STARTS (WEIGHTS + (i64)PANELS * PANEL * WIDTH)
#define MARGINS (STARTS + PANELS * PANEL)
#define CENTRES ((GLOBAL const double *)(MARGINS + PANELS * PANEL))

FUNCTION double squared(GLOBAL const Params *params, GLOBAL const VALUE *row, int label, int column) {
    const double difference = ((double)row[column] - params->origin[column]) - CENTRES[label * WIDTH + column];
    return difference * difference;
}

// The same operations as distance in metric.rs.
FUNCTION double distance_to(GLOBAL const Params *params, GLOBAL const VALUE *row, int label) {
    double a = 0, b = 0, c = 0, d = 0;
    int column = 0;
#pragma unroll 2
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
