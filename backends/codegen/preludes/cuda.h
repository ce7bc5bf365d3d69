typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32; typedef unsigned long long u64;
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;

#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define I64 "%lld"
#define SWAP_IF_32 atomicCAS
#define SWAP_IF_64 atomicCAS
#define block_id blockIdx.x
#define thread_id threadIdx.x
#define LOCAL
#define SHARED __shared__
#define BARRIER __syncthreads()
#define ESCAPE(pointer) asm volatile("" :: "l"(pointer) : "memory")
#define AWAIT_EARLIER_KERNEL asm volatile("griddepcontrol.wait;" ::: "memory")
#define UNROLL _Pragma("unroll")
#define EXCHANGE(value, distance) __shfl_xor_sync(0xffffffff, value, distance)

#define as_float __uint_as_float
#define as_uint __float_as_uint
#define mul_hi __umul64hi
#define INFINITY as_float(0x7f800000)
#define NAN as_float(0x7fc00000)
#if __CUDA_ARCH__ >= 800
#define HAS_TENSOR_CORES

FUNCTION float as_tf32(float x) {
    u32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return as_float(bits);
}

FUNCTION u32 pack_bfloat16(float low, float high) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// A warp's 16 x 8 by 8 x 8 matmul. Each thread brings two depths of two rows and of a column, and has four totals.
FUNCTION void multiply_16x8x8(float *upper, float *lower, const float *a, const float *b, const float *column) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(as_uint(a[0])), "r"(as_uint(b[0])), "r"(as_uint(a[1])), "r"(as_uint(b[1])),
          "r"(as_uint(column[0])), "r"(as_uint(column[1])));
}

// The same, 16 deep. Each register holds two 16-bit floats.
#define DEFINE_MULTIPLY(dtype, type) \
    FUNCTION void multiply_16x8x16_##dtype(float *upper, float *lower, const u32 *a, const u32 *b, const u32 *column) { \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32" \
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
            : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1]) \
            : "r"(a[0]), "r"(b[0]), "r"(a[1]), "r"(b[1]), "r"(column[0]), "r"(column[1])); \
    }
DEFINE_MULTIPLY(float16, "f16")
DEFINE_MULTIPLY(bfloat16, "bf16")

// Two or four 8 x 8 matrices of 16-bit floats from shared memory, each into one register of every thread of a warp.
// They must come in the order of `mma`'s registers, or the compiler has to move them.
#define DEFINE_LOADS(suffix, modifier) \
    FUNCTION void load_2_matrices##suffix(const u16 *row, u32 *a, u32 *b) { \
        asm volatile("ldmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 {%0, %1}, [%2];" \
            : "=r"(*a), "=r"(*b) : "r"((u32)__cvta_generic_to_shared(row)) : "memory"); \
    } \
    FUNCTION void load_4_matrices##suffix(const u16 *row, u32 *a, u32 *b, u32 *c, u32 *d) { \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
            : "=r"(*a), "=r"(*b), "=r"(*c), "=r"(*d) : "r"((u32)__cvta_generic_to_shared(row)) : "memory"); \
    }
DEFINE_LOADS(, "")
DEFINE_LOADS(_transposed, ".trans")
#endif
