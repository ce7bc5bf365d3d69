#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef PRINTS
#include <inttypes.h>
#include <stdio.h>
#define I64 "%" PRId64
#endif

#if FLT_RADIX != 2 || FLT_MANT_DIG != 24 || DBL_MANT_DIG != 53 || INT_MAX < 2147483647
#error "This file needs IEEE 754 floats and doubles, and an int of at least 32 bits."
#endif
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "Compile this file without -ffast-math or -Ofast, which would change its results."
#endif

// A value that is computed twice must have the same bits twice, so nothing may be fused. GCC's other options change no
// value, and only let it vectorise.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off", "no-trapping-math", "tree-vectorize", "vect-cost-model=dynamic")
#elif defined(_MSC_VER) && !defined(__clang__)
#pragma fp_contract(off)
#else
#pragma STDC FP_CONTRACT OFF
#endif

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t i8; typedef int16_t i16; typedef int32_t i32; typedef int64_t i64;

#ifdef __GNUC__
// The kernels come from templates, which declare what some sizes and dtypes do not need.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#pragma clang diagnostic ignored "-Wtautological-constant-out-of-range-compare"
#pragma clang diagnostic ignored "-Wbitwise-conditional-parentheses"  // `a & b ? c : d` is meant: `&&` would branch
#endif
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-local-typedefs"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wtype-limits"
#define KERNEL static __attribute__((noinline))  // or their stack frames would add up
#else
#define KERNEL static
#endif
#if defined(__GNUC__) && defined(__OPTIMIZE__) && !defined(__OPTIMIZE_SIZE__)
#define FUNCTION static inline __attribute__((always_inline))
#else
#define FUNCTION static inline
#endif
#if defined(__clang__)
#define ROLLED _Pragma("nounroll")
#elif defined(__GNUC__) && __GNUC__ >= 8
#define ROLLED _Pragma("GCC unroll 1")
#else
#define ROLLED
#endif
#define GLOBAL
#define SIMD
#define SIMD_OF(lanes)
#define IN_REGISTER(vector)
#define HIDDEN_ZERO 0
#define MAD(a, b, c) ((a) * (b) + (c))

FUNCTION float as_float(u32 bits) { float x; memcpy(&x, &bits, 4); return x; }
FUNCTION u32 as_uint(float x) { u32 bits; memcpy(&bits, &x, 4); return bits; }

FUNCTION u64 mul_hi(u64 a, u64 b) {
    const u64 a_low = (u32)a, a_high = a >> 32, b_low = (u32)b, b_high = b >> 32;
    const u64 middle = a_high * b_low + (a_low * b_low >> 32);
    return a_high * b_high + (middle >> 32) + ((a_low * b_high + (u32)middle) >> 32);
}

// Both forms give the same bits. Define AUTODIFF_PLAIN_C to have the second everywhere.
#if !defined(AUTODIFF_PLAIN_C) && (defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 12)) \
    && (defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__))
typedef float float_vector __attribute__((vector_size(16), aligned(4), may_alias));
typedef double double_vector __attribute__((vector_size(16), aligned(4), may_alias));
#define ZERO(type) (type){0}
#define PICK4 __builtin_shufflevector
#define float_mad MAD
#define double_mad MAD
#else
typedef struct { float x[4]; } float_vector;
typedef struct { double x[2]; } double_vector;
#define ZERO(type) (type){{0}}
#define PICK(a, b, n) ((n) < 4 ? a : b).x[(n) % 4]
#define PICK4(a, b, i, j, k, l) (float_vector){{PICK(a, b, i), PICK(a, b, j), PICK(a, b, k), PICK(a, b, l)}}
#define LANE(n) MAD(a, b.x[n], c.x[n])
FUNCTION float_vector float_mad(float a, float_vector b, float_vector c) {
    return (float_vector){{LANE(0), LANE(1), LANE(2), LANE(3)}};
}
FUNCTION double_vector double_mad(double a, double_vector b, double_vector c) {
    return (double_vector){{LANE(0), LANE(1)}};
}
#endif
typedef float_vector float4;
#define LOAD4(from) (*(const float4 *)(from))
