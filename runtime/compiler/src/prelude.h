// What a kernel file may use, on every device. generate.rs defines the HETRUN_ settings.

#if HETRUN_WIDE
typedef double real;
#else
typedef float real;
#endif
#if HETRUN_NARROW_MATH
#define HETRUN_REAL(literal) literal##f
#else
#define HETRUN_REAL(literal) literal
#endif

#if !HETRUN_GPU
#ifdef __clang__
// As gcc's -Werror=overflow. gcc refuses this option's name.
#pragma clang diagnostic error "-Winteger-overflow"
#endif
#include <float.h>
#if HETRUN_VECTOR_MATH
// glibc tells the compiler which math functions have vector forms only if it sees this macro. They
// are within 4 ulp, and keep NaN and infinity.
#define __FAST_MATH__ 1
#include <math.h>
#undef __FAST_MATH__
#else
#include <math.h>
#endif
// A vector loop may call only functions without effects, which these are even if they are not built in.
__attribute__((const)) double cos(double);
__attribute__((const)) float cosf(float);
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#define HETRUN_INLINE static inline
#define HETRUN_CONSTANT
#else
#define HETRUN_INLINE FUNCTION
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;
#define INT32_MAX 0x7fffffff
#define UINT32_MAX 0xffffffffU
#define INT64_MAX 0x7fffffffffffffffL
#define UINT64_MAX 0xffffffffffffffffUL
#define INT32_C(value) value
#define UINT32_C(value) value##U
#define INT64_C(value) ((int64_t)(value))
#define UINT64_C(value) ((uint64_t)(value))
#ifdef __OPENCL_VERSION__
#define HETRUN_CONSTANT __constant
#define HETRUN_VALUE_OF(type) (type)
#define HETRUN_VALUE_OF_STRUCT(tag) (struct tag)
#else
#define HETRUN_CONSTANT constexpr
#define HETRUN_VALUE_OF(type) type
#define HETRUN_VALUE_OF_STRUCT(tag) tag
#define restrict __restrict__
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
#define DBL_EPSILON 0x1p-52
#endif
#endif

#undef M_PI
#undef M_E
#undef M_SQRT2
#undef M_LN2
#define M_PI HETRUN_REAL(3.14159265358979323846)
#define M_E HETRUN_REAL(2.71828182845904523536)
#define M_SQRT2 HETRUN_REAL(1.41421356237309504880)
#define M_LN2 HETRUN_REAL(0.69314718055994530942)

// For any types, and each argument is evaluated once.
#if HETRUN_GPU && !defined(__OPENCL_VERSION__)
template <class A, class B> auto hetrun_min(A a, B b) { return b < a ? b : a; }
template <class A, class B> auto hetrun_max(A a, B b) { return a < b ? b : a; }
template <class A> A hetrun_abs(A a) { return a < 0 ? -a : a; }
#else
#define HETRUN_CHOOSE(a, b, choice) ({ __auto_type hetrun_a = (a); __auto_type hetrun_b = (b); choice; })
#define hetrun_min(a, b) HETRUN_CHOOSE(a, b, hetrun_b < hetrun_a ? hetrun_b : hetrun_a)
#define hetrun_max(a, b) HETRUN_CHOOSE(a, b, hetrun_a < hetrun_b ? hetrun_b : hetrun_a)
#define hetrun_abs(a) HETRUN_CHOOSE(a, 0, hetrun_a < hetrun_b ? -hetrun_a : hetrun_a)
#endif

#define M HETRUN_ITEM_COLUMNS
#define TARGET_COLUMNS HETRUN_TARGET_COLUMNS
// A long, as j is, so that its square does not wrap.
#define HETRUN_SUFFIXED(number) number##L
#define HETRUN_LONG(number) HETRUN_SUFFIXED(number)
#define OUTPUTS HETRUN_LONG(HETRUN_OUTPUTS)

#ifdef HETRUN_CHECKS_CONSTANTS
// A constant index outside a row stops the compiler, even in a branch that no sample would take.
__attribute__((error("outside"))) long hetrun_past_item(void), hetrun_past_target(void), hetrun_past_out(void);
enum {
    hetrun_item_columns = HETRUN_ITEM_COLUMNS,
    hetrun_target_columns = HETRUN_TARGET_COLUMNS,
    hetrun_out_columns = HETRUN_TERM_VALUES
};
#define HETRUN_CHECKED(row, index) \
    (__builtin_constant_p(index) && (unsigned long)index >= hetrun_##row##_columns ? hetrun_past_##row() : index)
#else
#define HETRUN_CHECKED(row, index) index
#endif
