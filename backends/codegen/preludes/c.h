#include <stdint.h>
int printf(const char *, ...);
#include <tgmath.h>
#undef I

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t i8; typedef int16_t i16; typedef int32_t i32; typedef int64_t i64;

#define FUNCTION static inline __attribute__((always_inline))
#define GLOBAL
#define I64 "%lld"
#define SWAP_IF_32 __sync_val_compare_and_swap
#define SWAP_IF_64 __sync_val_compare_and_swap
#define SIMD _Pragma("omp simd")
#define PRAGMA(text) _Pragma(#text)
#define SIMD_OF(lanes) PRAGMA(omp simd simdlen(lanes))
#if defined(__AVX__) && !defined(__clang__)  // GCC would load it again for each use
#define IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define IN_REGISTER(vector)
#endif
#define HIDDEN_ZERO (block_id >> 62)
#define ROLLED _Pragma("GCC unroll 1")

FUNCTION float as_float(u32 bits) { float x; __builtin_memcpy(&x, &bits, 4); return x; }
FUNCTION u32 as_uint(float x) { u32 bits; __builtin_memcpy(&bits, &x, 4); return bits; }
FUNCTION double as_double(u64 bits) { double x; __builtin_memcpy(&x, &bits, 8); return x; }
FUNCTION u64 as_ulong(double x) { u64 bits; __builtin_memcpy(&bits, &x, 8); return bits; }
FUNCTION u64 mul_hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }

typedef float float_vector __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef double double_vector __attribute__((vector_size(VECTOR_BYTES), aligned(8), may_alias));
typedef float float4 __attribute__((vector_size(16), aligned(4), may_alias));
#define LOAD4(from) (*(const float4 *)(from))
#define ZERO(type) (type){0}
#if defined(__clang__) || __GNUC__ >= 12
#define PICK4 __builtin_shufflevector
#else
#define PICK4(a, b, ...) __builtin_shuffle(a, b, (i32 __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

// Contraction is off, so a fused multiply-add has to be asked for. Without the instruction it would be a slow call.
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define MAD fma
#else
#define MAD(a, b, c) ((a) * (b) + (c))
#endif

#if defined(__FMA__) && !defined(__clang__) && VECTOR_BYTES == 64
#define float_mad(a, b, c) __builtin_ia32_vfmaddps512_mask((a) - (float_vector){0}, b, c, -1, 4)
#define double_mad(a, b, c) __builtin_ia32_vfmaddpd512_mask((a) - (double_vector){0}, b, c, -1, 4)
#elif defined(__FMA__) && !defined(__clang__) && VECTOR_BYTES == 32
#define float_mad(a, b, c) __builtin_ia32_vfmaddps256((a) - (float_vector){0}, b, c)
#define double_mad(a, b, c) __builtin_ia32_vfmaddpd256((a) - (double_vector){0}, b, c)
#else
#define DEFINE_MAD(T) \
    FUNCTION T##_vector T##_mad(T a, T##_vector b, T##_vector c) { \
        _Pragma("GCC unroll 16") for (int lane = 0; lane < VECTOR_BYTES / sizeof(T); lane++) \
            c[lane] = MAD(a, b[lane], c[lane]); \
        return c; \
    }
DEFINE_MAD(float)
DEFINE_MAD(double)
#endif

#if defined(__AVX512BF16__)  // in assembly, since compilers disagree on the types of the built-in
FUNCTION float_vector pairs_mad(float a, float_vector b, float_vector c) {
    typedef u32 words __attribute__((vector_size(64)));
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(b), "v"((words){0} + as_uint(a)));
    return c;
}
#endif
