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
