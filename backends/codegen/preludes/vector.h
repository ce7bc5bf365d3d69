
#if defined(__OPENCL_VERSION__) && !defined(cl_khr_fp64)
typedef float wide_float;
#else
typedef double wide_float;
#endif

// Four rows of four, stored as columns `pitch` apart.
FUNCTION void store_transposed(float *to, int pitch, float4 a, float4 b, float4 c, float4 d) {
    float4 ab_low = PICK4(a, b, 0, 4, 1, 5), ab_high = PICK4(a, b, 2, 6, 3, 7);
    float4 cd_low = PICK4(c, d, 0, 4, 1, 5), cd_high = PICK4(c, d, 2, 6, 3, 7);
    *(float4 *)to = PICK4(ab_low, cd_low, 0, 1, 4, 5);
    *(float4 *)(to + pitch) = PICK4(ab_low, cd_low, 2, 3, 6, 7);
    *(float4 *)(to + 2 * pitch) = PICK4(ab_high, cd_high, 0, 1, 4, 5);
    *(float4 *)(to + 3 * pitch) = PICK4(ab_high, cd_high, 2, 3, 6, 7);
}

// The C library's functions are calls, which stop a loop from being vectorised. These have no branches, and are
// within 3 units in the last place. Their polynomials are minimax fits on the intervals named, evaluated in pairs
// of terms, since a long chain of dependent operations leaves the processor waiting.

// Only for results that are normal numbers.
FUNCTION float normal_exp(float x) {
    float shifted = MAD(x, 1.44269504f, 12582912.0f), n = shifted - 12582912.0f;  // rounds to an integer
    float r = MAD(n, -1.42860677e-6f, MAD(n, -0.693145752f, x)), z = r * r;       // |r| <= log(2) / 2
    float p = MAD(MAD(0.00139505067f, z, MAD(0.00836890191f, r, 0.041666206f)), z, MAD(0.166665182f, r, 0.5f));
    return as_float(as_uint(MAD(p, z, r) + 1.0f) + (as_uint(shifted) << 23));
}

FUNCTION float exp_float(float x) {
    float inside = normal_exp(x), outside = x < 0 ? 0.0f : x * INFINITY;
    return (x >= -87.3365402f) & (x <= 88.7228317f) ? inside : outside;
}

FUNCTION float log_float(float x) {
    u32 bits = as_uint(x < 1.17549435e-38f ? x * 8388608.0f : x) - 0x3f3504f3;
    float n = (float)((i32)bits >> 23) - (x < 1.17549435e-38f ? 23.0f : 0.0f);
    float f = as_float((bits & 0x7fffff) + 0x3f3504f3) - 1.0f;  // 1 + f is between 1 / sqrt(2) and sqrt(2)
    float s = f / (2.0f + f), z = s * s;                        // log(1 + f) = 2 atanh(s)
    float tail = z * MAD(MAD(MAD(2.0f / 9, z, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
    float result = MAD(n, 0.693145752f, MAD(n, 1.42860677e-6f, MAD(s, tail - f, f)));
    result = x < INFINITY ? result : x;
    result = x < 0 ? NAN : result;
    return x == 0 ? -INFINITY : result;
}

FUNCTION float tanh_float(float x) {
    float size = fabs(x), z = x * x, zz = z * z;
    float p = MAD(MAD(-0.00572163006f, zz, MAD(0.0206552185f, z, -0.0537451431f)), zz, MAD(0.133315146f, z, -0.333332837f));
    float near = MAD(p, z * size, size), far = 1.0f - 2.0f / (normal_exp(size + size) + 1.0f);
    float other = size > 10.0f ? 1.0f : near;  // which is NaN for NaN
    return copysign((size >= 0.625f) & (size <= 10.0f) ? far : other, x);
}

FUNCTION float erf_float(float x) {
    float size = fabs(x), z = x * x, zz = z * z, t = size - 1.5f, tt = t * t;
    // erf(x) / x - 1, below 1
    float p = MAD(MAD(7.8891193e-05f, zz, MAD(-0.000802084105f, z, 0.00518953521f)), zz, MAD(-0.0268544443f, z, 0.112836003f));
    p = MAD(p, zz, MAD(-0.37612626f, z, 0.128379166f));
    // the fourth root of erfc(x), from 1 to 4
    float upper = MAD(MAD(-0.000157278831f, t, 0.00127876294f), tt, MAD(-0.00153111643f, t, -0.0125189871f));
    float lower = MAD(MAD(0.0329389013f, t, 0.0693321675f), tt, MAD(-0.37638405f, t, 0.429075211f));
    float root = MAD(upper, tt * tt, lower), square = root * root;
    float near = MAD(p, size, size), far = MAD(-square, square, 1.0f);
    return copysign(size > 4.0f ? 1.0f : size < 1.0f ? near : far, x);
}

FUNCTION float expm1_float(float x) {
    float z = x * x, zz = z * z;  // (expm1(x) - x) / x^2, within 0.7 of zero
    float upper = MAD(2.51332479e-5f, z, MAD(0.000201022424f, x, 0.00138875559f));
    float lower = MAD(MAD(0.00833259053f, x, 0.0416666864f), z, MAD(0.166666727f, x, 0.5f));
    float near = MAD(MAD(upper, zz, lower), z, x), far = exp_float(x) - 1.0f;
    return copysign(fabs(x) <= 0.7f ? near : far, x);
}

FUNCTION float log1p_float(float x) {
    float sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum;  // the logarithm's share of what the sum rounded away
    return copysign(log_float(sum) + ((sum > 0.0f) & (sum < 16777216.0f) ? lost : 0.0f), x < -1.0f ? NAN : x);
}

// The angle of (run, rise), neither of which is negative.
FUNCTION float first_quadrant(float rise, float run) {
    float t = rise == run ? (rise == 0.0f ? 0.0f : 1.0f) : (rise < run ? rise : run) / (rise < run ? run : rise);
    float z = t * t, zz = z * z;  // (atan(t) / t - 1) / t^2, up to 1
    float upper = MAD(MAD(0.002974581f, z, -0.0165811484f), zz, MAD(0.0435534849f, z, -0.0758057382f));
    float lower = MAD(MAD(0.106789384f, z, -0.142142087f), zz, MAD(0.199941372f, z, -0.33333167f));
    float angle = MAD(MAD(upper, zz * zz, lower), z * t, t);
    return rise > run ? 1.57079637f - (angle + 4.37113883e-8f) : angle;
}

FUNCTION float atan2_float(float y, float x) {
    float angle = first_quadrant(fabs(y), fabs(x));
    return copysign((i32)as_uint(x) < 0 ? 3.14159274f - (angle + 8.74227766e-8f) : angle, y);
}

FUNCTION float atan_float(float x) { return copysign(first_quadrant(fabs(x), 1.0f), x); }

FUNCTION float asin_float(float x) { return copysign(first_quadrant(fabs(x), sqrt((1.0f - x) * (1.0f + x))), x); }
FUNCTION float acos_float(float x) { return atan2_float(sqrt((1.0f - x) * (1.0f + x)), x); }

// Half of exp(size) for a size above 16, which is finite a little further than exp is.
FUNCTION float halved_exp(float size) { return exp_float(size - 1.0f) * 1.35914091f; }

FUNCTION float sinh_float(float x) {
    float size = fabs(x), t = expm1_float(size), near = 0.5f * (t + t / (t + 1.0f)), far = halved_exp(size);
    return copysign(size > 16.0f ? far : near, x);
}

FUNCTION float cosh_float(float x) {
    float size = fabs(x), t = exp_float(size), near = MAD(0.5f, t, 0.5f / t), far = halved_exp(size);
    return size > 16.0f ? far : near;
}
