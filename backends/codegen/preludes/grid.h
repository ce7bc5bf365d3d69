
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
// The nearest TF32. What an infinity or a NaN gives does not matter, since the rest, `x - head(x)`, is then NaN.
FUNCTION float head(float x) { return as_float((as_uint(x) + 0x1000) & 0xffffe000); }

// "3xTF32": three TF32 matmuls of heads and rests have float32's accuracy. A tensor core truncates its sums, so it starts
// from zero, and the totals are added up outside it.
FUNCTION void multiply_split_16x8x8(float *upper, float *lower, const float *a, const float *b, const float *column) {
    float heads[3][2], rests[3][2], sums[2][2] = {{0, 0}, {0, 0}};
    UNROLL for (int d = 0; d < 2; d++) {
        const float whole[3] = {a[d], b[d], column[d]};
        UNROLL for (int n = 0; n < 3; n++) heads[n][d] = head(whole[n]), rests[n][d] = whole[n] - heads[n][d];
    }
    multiply_16x8x8(sums[0], sums[1], rests[0], rests[1], heads[2]);
    multiply_16x8x8(sums[0], sums[1], heads[0], heads[1], rests[2]);
    multiply_16x8x8(sums[0], sums[1], heads[0], heads[1], heads[2]);
    UNROLL for (int x = 0; x < 2; x++) upper[x] += sums[0][x], lower[x] += sums[1][x];
}
#endif

// A barrier after which a block also sees what its own threads have stored to global memory.
#ifdef __OPENCL_VERSION__
#define GLOBAL_BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#else
#define GLOBAL_BARRIER BARRIER
#endif
