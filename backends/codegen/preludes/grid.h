
// Neighbouring elements that one instruction moves. See `grid/vectors.py`.
#define VECTOR_OF(type, width) struct __attribute__((aligned(sizeof(type) * width))) { type lanes[width]; }
#define IS_ALIGNED(pointer, bytes) ((u64)(pointer) % bytes == 0)

#ifdef __CUDA_ARCH__  // the card converts 16-bit floats in one instruction, with the same rounding
FUNCTION float native_from_float16(u32 bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)bits)); return x; }
FUNCTION u32 native_to_float16(float x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
#define from_float16 native_from_float16
#define to_float16 native_to_float16
#if __CUDA_ARCH__ >= 800
FUNCTION u32 native_to_bfloat16(float x) { u16 bits; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
#define to_bfloat16 native_to_bfloat16
#endif
#endif

#ifdef HAS_TENSOR_CORES
// A float32 is exactly the sum of three bfloat16 numbers, from the largest. This splits two, and packs each pair of parts.
FUNCTION void split_pair(float low, float high, u32 *parts) {
    UNROLL for (int n = 0; n < 3; n++) {
        parts[n] = pack_bfloat16(low, high);
        low -= as_float(parts[n] << 16), high -= as_float(parts[n] & 0xffff0000);
    }
}

// Six of the nine matmuls of parts give float32's accuracy. A tensor core truncates its sums, so it starts from zero and
// from the smallest, and the totals are added up outside it.
#define MULTIPLY_SPLIT(upper, lower, left, right, column) { \
    float sums[2][2] = {{0, 0}, {0, 0}}; \
    UNROLL for (int order = 2; order >= 0; order--) UNROLL for (int n = 0; n <= order; n++) \
        multiply_16x8x16_bfloat16(sums[0], sums[1], left[n][0], left[n][1], right[order - n][column]); \
    UNROLL for (int n = 0; n < 2; n++) (upper)[n] += sums[0][n], (lower)[n] += sums[1][n]; \
}
#endif

// A barrier after which a block also sees what its own threads have stored to global memory.
#ifdef __OPENCL_VERSION__
#define GLOBAL_BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#else
#define GLOBAL_BARRIER BARRIER
#endif

// A GPU's pow may be a few ULPs off even for a whole power of two, which `ldexp` and `exp2` need exactly.
#define POW(a, b) ((a) == 2 && (b) == trunc(b) && fabs(b) < 4096 ? ldexp(a, (int)(b) - 1) : pow(a, b))
