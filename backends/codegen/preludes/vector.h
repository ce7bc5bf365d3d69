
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
// within 3 units in the last place. Their polynomials are minimax fits on the intervals named.

FUNCTION float exp_float(float x) {
    float bounded = x < -104.0f ? -104.0f : x;  // NaN passes both tests
    bounded = bounded > 89.0f ? 89.0f : bounded;
    float shifted = MAD(bounded, 1.44269504f, 12582912.0f), n = shifted - 12582912.0f;  // rounds to an integer
    float r = MAD(n, -1.42860677e-6f, MAD(n, -0.693145752f, bounded));  // |r| <= log(2) / 2
    float p = MAD(MAD(MAD(MAD(0.00139505067f, r, 0.00836890191f), r, 0.041666206f), r, 0.166665182f), r, 0.5f);
    i32 power = (i32)(as_uint(shifted) - 0x4b400000), half_power = power >> 1;  // in two steps, to reach 0 and infinity
    return (MAD(p * r, r, r) + 1.0f) * as_float((u32)(half_power + 127) << 23) * as_float((u32)(power - half_power + 127) << 23);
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
    float size = fabs(x), z = x * x;
    float p = MAD(MAD(MAD(MAD(-0.00572163006f, z, 0.0206552185f), z, -0.0537451431f), z, 0.133315146f), z, -0.333332837f);
    float near = MAD(p * z, size, size), far = 1.0f - 2.0f / (exp_float(size + size) + 1.0f);
    return copysign(size < 0.625f ? near : far, x);
}

FUNCTION float erf_float(float x) {
    float size = fabs(x) > 4.0f ? 4.0f : fabs(x), z = x * x;
    float p = MAD(MAD(MAD(7.8891193e-05f, z, -0.000802084105f), z, 0.00518953521f), z, -0.0268544443f);
    p = MAD(MAD(MAD(p, z, 0.112836003f), z, -0.37612626f), z, 0.128379166f);  // erf(x) / x - 1, below 1
    float q = MAD(MAD(MAD(0.00015424173f, size, -0.00263911276f), size, 0.0206313394f), size, -0.10064365f);
    q = MAD(MAD(MAD(q, size, -0.640914977f), size, -1.12545991f), size, -0.000733457156f);  // log(erfc(x)), from 1 to 4
    float near = MAD(p, size, size), far = 1.0f - exp_float(q);
    return copysign(size < 1.0f ? near : far, x);
}
