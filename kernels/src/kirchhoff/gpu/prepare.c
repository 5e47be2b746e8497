// Turns traces, as they have crossed the bus, into what kernel.c reads. A group takes one trace: it
// filters the samples and makes their bank, with the operations of traces.rs in the same order.

#ifdef __OPENCL_VERSION__
#define GLOBAL_BARRIER() barrier(CLK_GLOBAL_MEM_FENCE)
#else
#define GLOBAL_BARRIER() BARRIER()
#endif

// The same as TraceGeometry.
typedef struct {
    float source[2], receiver[2], shift;
    unsigned is_live;
} Geometry;

typedef struct {
    Geometry geometry;
    int count;
#if INTEGER_BYTES
    unsigned char bytes[SAMPLE_BYTES];
#else
    float samples[SAMPLE_BYTES / 4];
#endif
} RawTrace;

typedef struct {
    Geometry geometry;
    // In the first trace of a block: the least and the greatest coordinates of the block's midpoints.
    float low[2], high[2];
    float bank[BANK_VALUES];
} Trace;

// A sample times the gain, or zero outside the trace.
FUNCTION float sample_at(GLOBAL const RawTrace *raw, int index) {
    if (index < 0 || index >= raw->count) return 0;
#if INTEGER_BYTES
    int word = 0;
    for (int byte = 0; byte < INTEGER_BYTES; byte++)
        word = word << 8 | raw->bytes[index * INTEGER_BYTES + (IS_BIG_ENDIAN ? byte : INTEGER_BYTES - 1 - byte)];
    const int sign = IS_SIGNED << (8 * INTEGER_BYTES - 1);
    return (float)((word ^ sign) - sign) * GAIN;
#else
    return raw->samples[index];
#endif
}

// The bounds have some slack, since kernel.c finds a midpoint with other roundings. A block of dead
// traces has empty ones.
FUNCTION void bound_block(GLOBAL Trace *trace, GLOBAL const RawTrace *raws, int count, int axis) {
    float low = FAR, high = -FAR;
    for (int index = 0; index < count; index++) {
        GLOBAL const Geometry *geometry = &raws[index].geometry;
        const float source = geometry->source[axis], receiver = geometry->receiver[axis];
        const float middle = 0.5f * (source + receiver), slack = 1e-6f * (fabsf(source) + fabsf(receiver));
        if (geometry->is_live) low = fmin(low, middle - slack), high = fmax(high, middle + slack);
    }
    trace->low[axis] = low, trace->high[axis] = high;
}

KERNEL void prepare_items(GLOBAL Trace *traces, GLOBAL const float *tables, GLOBAL const RawTrace *raws,
                          i64 item_count) {
    SHARED float window[PREPARING_THREADS + TAPS - 1];
    GLOBAL const RawTrace *raw = raws + GROUP_INDEX;
    GLOBAL Trace *trace = traces + GROUP_INDEX;
    const int thread = THREAD_INDEX, count = raw->count, end = raw->geometry.is_live ? BANK_STRIDE : 0;
    if (thread == 0) trace->geometry = raw->geometry;
    if (GROUP_INDEX % BLOCK_TRACES == 0 && thread < 2)
        bound_block(trace, raw, (int)min(item_count - GROUP_INDEX, (i64)BLOCK_TRACES), thread);

    for (int first = 0; first < end; first += PREPARING_THREADS) {
        for (int place = thread; place < PREPARING_THREADS + TAPS - 1; place += PREPARING_THREADS)
            window[place] = sample_at(raw, first + place - BANK_MARGIN - TAPS / 2);
        BARRIER();
        const int at = first + thread;
        float sum = 0;
        if (at >= BANK_MARGIN && at < BANK_MARGIN + count) {
#pragma unroll 8
            for (int ahead = 0; ahead < TAPS; ahead++) sum += window[thread + ahead] * tables[TAPS_AT + ahead];
        }
        if (at < end) trace->bank[at] = sum;
        BARRIER();
    }

#pragma unroll 1
    for (int level = 0; level < BANK_LEVELS; level++) {
        GLOBAL_BARRIER();
        GLOBAL float *narrow = trace->bank + level * BANK_STRIDE;
        const int step = 1 << level;
        for (int at = thread; at < end; at += PREPARING_THREADS) {
            const int is_reached = at >= BANK_MARGIN - 2 * step && at < BANK_MARGIN + BANK_SAMPLES + 2 * step;
            narrow[BANK_STRIDE + at] = is_reached ? 0.5f * narrow[at] + 0.25f * (narrow[at - step] + narrow[at + step]) : 0;
        }
    }
}
