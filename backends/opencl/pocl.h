// The built-in functions that generated kernels call. PoCL's own header declares every function for every vector
// type, and reading that takes longer than building a small kernel does.
#define BUILT_IN __attribute__((overloadable))
#define PURE_BUILT_IN __attribute__((overloadable, const))
#define DECLARE_MATH(T) \
    T PURE_BUILT_IN acos(T), PURE_BUILT_IN asin(T), PURE_BUILT_IN atan(T), PURE_BUILT_IN atan2(T, T), \
      PURE_BUILT_IN ceil(T), PURE_BUILT_IN copysign(T, T), PURE_BUILT_IN cos(T), PURE_BUILT_IN cosh(T), \
      PURE_BUILT_IN erf(T), PURE_BUILT_IN exp(T), PURE_BUILT_IN expm1(T), PURE_BUILT_IN fabs(T), \
      PURE_BUILT_IN floor(T), PURE_BUILT_IN fma(T, T, T), PURE_BUILT_IN fmax(T, T), PURE_BUILT_IN fmod(T, T), \
      PURE_BUILT_IN log(T), PURE_BUILT_IN log1p(T), PURE_BUILT_IN pow(T, T), PURE_BUILT_IN rint(T), \
      PURE_BUILT_IN sin(T), PURE_BUILT_IN sinh(T), PURE_BUILT_IN sqrt(T), PURE_BUILT_IN tan(T), \
      PURE_BUILT_IN tanh(T), PURE_BUILT_IN trunc(T), PURE_BUILT_IN ldexp(T, int)

DECLARE_MATH(float);
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
DECLARE_MATH(double);
#endif

size_t PURE_BUILT_IN get_group_id(uint), PURE_BUILT_IN get_local_id(uint);
ulong PURE_BUILT_IN mul_hi(ulong, ulong);
float4 BUILT_IN __attribute__((pure)) vload4(size_t, const global float *);
float4 BUILT_IN __attribute__((pure)) vload4(size_t, const private float *);
uint BUILT_IN atomic_cmpxchg(volatile global uint *, uint, uint);
ulong BUILT_IN atom_cmpxchg(volatile global ulong *, ulong, ulong);
void BUILT_IN __attribute__((convergent)) barrier(cl_mem_fence_flags);
