// Put before every GPU kernel, so that one source serves CUDA and OpenCL. docs/gpu-kernels.md lists
// the names. The host defines REPRODUCIBLE, ITEM_OUTPUTS and the HETRUN_ flags of the job's fold,
// and SUM_LIMIT and SUM_SCALE if the job has a bound.

#ifdef __OPENCL_VERSION__
#if HETRUN_ARITHMETIC == 0
// A product and a sum are fused only where the source says fmaf, as under NVRTC's --fmad=false.
#pragma OPENCL FP_CONTRACT OFF
#endif
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define HAS_DOUBLE 1
#else
#define HAS_DOUBLE 0
#endif
typedef long i64;
typedef unsigned long u64;
#define KERNEL __kernel
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED __local
#define GROUP_INDEX ((i64)get_group_id(0))
#define GROUP_COUNT ((i64)get_num_groups(0))
#define GROUP_THREADS ((int)get_local_size(0))
#define THREAD_INDEX ((int)get_local_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define WIDE_MUL_HIGH mul_hi
#define fmaf fma
#define fmaxf fmax
#define fabsf fabs
#define float_bits as_uint
#define bits_float as_float
#define fast_rsqrtf rsqrt
#define nearest_i64 convert_long_rte
#define hetrun_nearest_wide convert_long_rte
#define hetrun_double_bits as_ulong
#define hetrun_bits_double as_double
#ifdef cl_khr_int64_base_atomics
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#define HETRUN_ATOMICS
#define hetrun_atomic_add(at, value) atom_add((volatile GLOBAL u64 *)(at), value)
#define hetrun_atomic_swap(at, old, value) atom_cmpxchg((volatile GLOBAL u64 *)(at), old, value)
#endif
#else
typedef long long i64;
typedef unsigned long long u64;
#define HAS_DOUBLE 1
#define KERNEL extern "C" __global__
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__
#define GROUP_INDEX ((i64)blockIdx.x)
#define GROUP_COUNT ((i64)gridDim.x)
#define GROUP_THREADS ((int)blockDim.x)
#define THREAD_INDEX ((int)threadIdx.x)
#define BARRIER() __syncthreads()
#define WIDE_MUL_HIGH __umul64hi
#define float_bits __float_as_uint
#define bits_float __uint_as_float
#define nearest_i64 __float2ll_rn
#define hetrun_nearest_wide __double2ll_rn
#define hetrun_double_bits (u64) __double_as_longlong
#define hetrun_bits_double __longlong_as_double
#define HETRUN_ATOMICS
#define hetrun_atomic_add(at, value) atomicAdd((u64 *)(at), value)
#define hetrun_atomic_swap(at, old, value) atomicCAS((u64 *)(at), old, value)
// One instruction; rsqrtf spends three more on subnormal arguments.
FUNCTION float fast_rsqrtf(float x) {
    float y;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
#endif

#if HETRUN_SIGNED
typedef i64 term_t;
#elif HETRUN_UNSIGNED
typedef u64 term_t;
#elif HAS_DOUBLE
typedef double term_t;
#elif defined(SUM_SCALE)
typedef float term_t;
#else
#error "this device has no double precision, so the job must declare a bound"
#endif

#ifdef SUM_SCALE
// Integer sums do not depend on order, and need no double precision from the device.
typedef i64 sum_t;
// Marks a sum that met NaN or a term beyond the bound. The host reads it as NaN.
#define SUM_INVALID (-0x7fffffffffffffff - 1)
FUNCTION sum_t add_term(sum_t sum, float term) {
    if (sum == SUM_INVALID || !(fabsf(term) <= SUM_LIMIT)) return SUM_INVALID;
    return sum + nearest_i64(term * SUM_SCALE);
}
FUNCTION sum_t add_wide_term(sum_t sum, term_t term) {
    if (sum == SUM_INVALID || !(fabs(term) <= SUM_LIMIT)) return SUM_INVALID;
    return sum + hetrun_nearest_wide(term * SUM_SCALE);
}
#elif HETRUN_RANKED
// The same code as in the core's fold.rs: the better term has the greater rank, and none has 0.
typedef u64 sum_t;
FUNCTION sum_t add_wide_term(sum_t sum, term_t term) {
#if HETRUN_SIGNED || HETRUN_UNSIGNED
    u64 rank = (u64)term ^ (u64)HETRUN_SIGNED << 63;
#else
    if (term != term) return ~(u64)0;
    u64 rank = hetrun_double_bits(term);
    rank = rank >> 63 ? ~rank : rank ^ (u64)1 << 63;
#endif
    rank = HETRUN_MIN ? ~rank : rank;
    return rank > sum ? rank : sum;
}
#define add_term add_wide_term
#else
#if HETRUN_SIGNED || HETRUN_UNSIGNED
typedef u64 sum_t;
#else
typedef double sum_t;
#endif
FUNCTION sum_t add_wide_term(sum_t sum, term_t term) { return sum + (sum_t)term; }
#define add_term add_wide_term
#endif

#ifdef HETRUN_ATOMICS
// Each loop tries again with what another thread has put there meanwhile.
FUNCTION void atomic_add_term(GLOBAL sum_t *sum, term_t term) {
#if defined(SUM_SCALE)
    const sum_t quanta = add_wide_term(0, term);
    if (quanta != SUM_INVALID) {
        hetrun_atomic_add(sum, (u64)quanta);
        return;
    }
    for (u64 old = 0, seen; (seen = hetrun_atomic_swap(sum, old, (u64)quanta)) != old;) old = seen;
#elif HETRUN_RANKED
    const u64 rank = add_wide_term(0, term);
    for (u64 old = *(volatile GLOBAL u64 *)sum, seen; old < rank && (seen = hetrun_atomic_swap(sum, old, rank)) != old;)
        old = seen;
#elif HETRUN_SIGNED || HETRUN_UNSIGNED
    hetrun_atomic_add(sum, (u64)term);
#elif !defined(__OPENCL_VERSION__) && __CUDA_ARCH__ >= 600
    atomicAdd(sum, term);
#else
    union { u64 bits; double value; } old;
    old.bits = *(volatile GLOBAL u64 *)sum;
    for (u64 seen; (seen = hetrun_atomic_swap(sum, old.bits, hetrun_double_bits(old.value + term))) != old.bits;)
        old.bits = seen;
#endif
}
#endif

#line 1
