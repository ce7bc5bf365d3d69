#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef cl_khr_int64_base_atomics
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#endif

typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;
typedef char i8; typedef short i16; typedef int i32; typedef long i64;

#define FUNCTION static inline __attribute__((always_inline))
#define GLOBAL global
#define I64 "%ld"
#define SWAP_IF_32 atomic_cmpxchg
#define SWAP_IF_64 atom_cmpxchg
#define block_id get_group_id(0)
#define thread_id get_local_id(0)
#define LOCAL local
#define SHARED local
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define UNROLL _Pragma("unroll")

// For CPU devices, which get the same loops as C does.
#ifdef __INTEL_LLVM_COMPILER  // it crashes when told to vectorise a loop that calls sqrt or fmod
#define SIMD
#else
#define SIMD _Pragma("clang loop vectorize(assume_safety)")
#endif
#define SIMD_OF(lanes) SIMD
#define IN_REGISTER(vector)
#define HIDDEN_ZERO 0
#define ROLLED _Pragma("unroll 1")
#define MAD(a, b, c) fma((float)(a), (float)(b), (float)(c))
#define LOAD4(from) vload4(0, from)
#define ZERO(type) 0
#define PICK4 __builtin_shufflevector
#if VECTOR_BYTES == 64
#define float_vector float16
#define double_vector double8
#elif VECTOR_BYTES == 32
#define float_vector float8
#define double_vector double4
#else
#define float_vector float4
#define double_vector double2
#endif
#define float_mad(a, b, c) ({ _Pragma("OPENCL FP_CONTRACT ON") (a) * (b) + (c); })
#define double_mad float_mad
