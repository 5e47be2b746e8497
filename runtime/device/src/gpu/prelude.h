// Put before every GPU kernel, so that one source serves CUDA and OpenCL.
// The host defines REPRODUCIBLE (0 or 1), and SUM_LIMIT and SUM_SCALE if the job has a bound.

#ifdef __OPENCL_VERSION__
// A product and a sum are fused only where the source says fmaf, as under NVRTC's --fmad=false.
#pragma OPENCL FP_CONTRACT OFF
typedef long i64;
#define KERNEL __kernel
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED __local
#define GROUP_INDEX ((i64)get_group_id(0))
#define THREAD_INDEX ((int)get_local_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define fmaf fma
#define fmaxf fmax
#define fabsf fabs
#define float_bits as_uint
#define bits_float as_float
#define fast_rsqrtf rsqrt
#define nearest_i64 convert_long_rte
#else
typedef long long i64;
#define KERNEL extern "C" __global__
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__
#define GROUP_INDEX ((i64)blockIdx.x)
#define THREAD_INDEX ((int)threadIdx.x)
#define BARRIER() __syncthreads()
#define float_bits __float_as_uint
#define bits_float __uint_as_float
#define nearest_i64 __float2ll_rn
// One instruction; rsqrtf spends three more on subnormal arguments.
FUNCTION float fast_rsqrtf(float x) {
    float y;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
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
#else
#ifdef __OPENCL_VERSION__
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef double sum_t;
FUNCTION sum_t add_term(sum_t sum, float term) { return sum + term; }
#endif

#line 1
