
// More functions without branches, as in vector.h: those of doubles, and those of floats that need a double's precision.
// The polynomials of doubles are Taylor series, or Chebyshev fits where an interval is named.
#if defined(__OPENCL_VERSION__) && !defined(cl_khr_fp64)
#define sin_float sin
#define cos_float cos
#define tan_float tan
#define pow_float pow
#define fmod_float fmod
#else
#ifdef __OPENCL_VERSION__
#define WIDE_MAD fma
#else
#define WIDE_MAD MAD
#endif
#define CUBIC(x, a, b, c, d) WIDE_MAD(WIDE_MAD(d, x, c), x * x, WIDE_MAD(b, x, a))
#define TO_INTEGER 0x1.8p52  // adding it rounds to an integer, which is then in the low bits
#define LN2_HIGH 0x1.62e42fee00000p-1
#define LN2_LOW 0x1.a39ef35793c76p-33

FUNCTION double power_of_two(double n) { return as_double(as_ulong(n + (TO_INTEGER + 1023)) << 52); }

// (exp(r) - 1 - r) / r^2, for |r| <= log(2) / 2.
FUNCTION double exp_curve(double r) {
    double z = r * r, zz = z * z, p = CUBIC(r, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800);
    p = WIDE_MAD(p, zz, CUBIC(r, 1.0 / 720, 1.0 / 5040, 1.0 / 40320, 1.0 / 362880));
    return WIDE_MAD(p, zz, CUBIC(r, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120));
}

FUNCTION double small_expm1(double r) { return WIDE_MAD(exp_curve(r), r * r, r); }
FUNCTION double doublings(double x) { return rint(x * 1.4426950408889634); }
FUNCTION double less_doublings(double x, double n) { return WIDE_MAD(n, -LN2_LOW, WIDE_MAD(n, -LN2_HIGH, x)); }

// exp(x), from exp(x) / 2^n. The power is applied in halves, since it may be out of range where the result is not.
FUNCTION double doubled(double reduced, double n, double x) {
    double half_n = rint(0.5 * n), inside = reduced * power_of_two(half_n) * power_of_two(n - half_n);
    double outside = x < 0 ? 0.0 : x * INFINITY;
    return fabs(x) < 750.0 ? inside : outside;
}

FUNCTION double exp_double(double x) {
    double n = doublings(x);
    return doubled(small_expm1(less_doublings(x, n)) + 1.0, n, x);
}

FUNCTION double expm1_double(double x) {
    double n = doublings(x), scale = power_of_two(n), far = exp_double(x) - 1.0;
    double near = WIDE_MAD(small_expm1(less_doublings(x, n)), scale, scale - 1.0);
    return copysign(fabs(x) < 8.0 ? near : far, x);
}

// A positive x is 2^n (1 + f), where 1 + f is between 1 / sqrt(2) and sqrt(2). These give n and f.
FUNCTION u64 centred_bits(double x) {
    return as_ulong(x < 0x1p-1022 ? x * 0x1p52 : x) + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd);
}

FUNCTION double octave(double x) {
    return as_double(centred_bits(x) >> 52 | 0x4330000000000000) - (x < 0x1p-1022 ? 0x1p52 + 1075 : 0x1p52 + 1023);
}

FUNCTION double within_octave(double x) {
    return as_double((centred_bits(x) & 0xfffffffffffff) + 0x3fe6a09e667f3bcd) - 1.0;
}

FUNCTION double log_double(double x) {
    double n = octave(x), f = within_octave(x);  // as in log_float
    double s = f / (2.0 + f), z = s * s, zz = z * z * (z * z), p = WIDE_MAD(2.0 / 21, z, 2.0 / 19);
    p = WIDE_MAD(p, zz, CUBIC(z, 2.0 / 11, 2.0 / 13, 2.0 / 15, 2.0 / 17));
    double tail = z * WIDE_MAD(p, zz, CUBIC(z, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9));
    double result = WIDE_MAD(n, LN2_HIGH, WIDE_MAD(n, LN2_LOW, WIDE_MAD(s, tail - f, f)));
    result = x < INFINITY ? result : x;
    result = x < 0 ? (double)NAN : result;
    return x == 0 ? (double)-INFINITY : result;
}

FUNCTION double log1p_double(double x) {
    double sum = 1.0 + x, lost = (x - (sum - 1.0)) / sum;
    return copysign(log_double(sum) + ((sum > 0.0) & (sum < 0x1p53) ? lost : 0.0), x < -1.0 ? (double)NAN : x);
}

FUNCTION double tanh_double(double x) {
    double t = expm1_double(2.0 * fabs(x));
    return copysign(fabs(x) > 20.0 ? 1.0 : t / (t + 2.0), x);
}

FUNCTION double sinh_double(double x) {
    double size = fabs(x), t = expm1_double(size), root = exp_double(0.5 * size);
    return copysign(size > 700.0 ? 0.5 * root * root : 0.5 * (t + t / (t + 1.0)), x);
}

FUNCTION double cosh_double(double x) {
    double size = fabs(x), t = exp_double(size > 700.0 ? 0.5 * size : size);
    return size > 700.0 ? 0.5 * t * t : WIDE_MAD(0.5, t, 0.5 / t);
}

// As in vector.h. A slope above a half is measured from the diagonal.
FUNCTION double wide_first_quadrant(double rise, double run) {
    double slope = rise == run ? (rise == 0.0 ? 0.0 : 1.0) : (rise < run ? rise : run) / (rise < run ? run : rise);
    double turned = (slope - 1.0) / (slope + 1.0), t = slope > 0.5 ? turned : slope, z = t * t, zz = z * z * (z * z);
    // (atan(t) / t - 1) / t^2, up to a half
    double p = CUBIC(z, -0.05157516225552972, 0.04283578705573422, -0.02895352123252625, 0.011152908092096216);
    p = WIDE_MAD(p, zz,
        CUBIC(z, -0.09090904370311348, 0.07692198451257941, -0.06665052856794013, 0.058664967492257074));
    p = WIDE_MAD(p, zz,
        CUBIC(z, -0.33333333333333326, 0.199999999999916, -0.14285714284106285, 0.11111110990139533));
    double angle = WIDE_MAD(p, z * t, t), from_diagonal = 0.7853981633974483 + (angle + 3.061616997868383e-17);
    angle = slope > 0.5 ? from_diagonal : angle;
    return rise > run ? 1.5707963267948966 - (angle - 6.123233995736766e-17) : angle;
}

FUNCTION double atan2_double(double y, double x) {
    double angle = wide_first_quadrant(fabs(y), fabs(x));
    return copysign((i64)as_ulong(x) < 0 ? 3.141592653589793 - (angle - 1.2246467991473532e-16) : angle, y);
}

FUNCTION double atan_double(double x) { return copysign(wide_first_quadrant(fabs(x), 1.0), x); }
FUNCTION double other_leg(double x) { return sqrt(fabs(x) < 0.7 ? WIDE_MAD(-x, x, 1.0) : (1.0 - x) * (1.0 + x)); }
FUNCTION double asin_double(double x) { return atan2_double(x, other_leg(x)); }
FUNCTION double acos_double(double x) { return atan2_double(other_leg(x), x); }

FUNCTION double erf_double(double x) {
    double size = fabs(x), z = x * x, zz = z * z * (z * z), t = (size - 3.0) / (size + 3.0), tt = t * t * (t * t);
    // erf(x) / x - 1, below 1
    double p = CUBIC(z, 1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10);
    p = WIDE_MAD(p, zz,
        CUBIC(z, 0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05));
    p = WIDE_MAD(p, zz,
        CUBIC(z, 0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777));
    // erfc(x) exp(x^2), from 1 to 6
    double q = CUBIC(t, -8.00978093907608e-06, 2.0135111426447427e-06, 1.2755818949624478e-06, 3.381355142042904e-09);
    q = WIDE_MAD(q, tt,
        CUBIC(t, -0.0005970624964924544, 4.525434558991009e-05, 6.406279226046039e-05, -1.2845780030775907e-05));
    q = WIDE_MAD(q, tt,
        CUBIC(t, 0.07166583719747308, -0.024392499318915004, 0.004269136356961225, 0.0007077464666941425));
    q = WIDE_MAD(q, tt,
        CUBIC(t, 0.17900115118138996, -0.3262335600430372, 0.24560380171233487, -0.15011593650077898));
    double near = WIDE_MAD(p, size, size), far = WIDE_MAD(-q, exp_double(-z), 1.0);
    return copysign(size > 6.0 ? 1.0 : size < 1.0 ? near : far, x);
}

// The special cases of a^b, where `power` gives |a|^exponent. Either operand may be fixed in a loop. GCC 12 would not
// vectorise a condition on both, so there is none.
#define DEFINE_POW(T, power) \
    FUNCTION T pow_##T(T a, T b) { \
        T unless_one = a == 1 ? 0 : b, exponent = (a == -1 ? fabs(b) : 0) == INFINITY ? 0 : unless_one; \
        T size = (T)power, half_b = 0.5f * b; \
        size = exponent == 0 ? 1 : size; \
        T of_whole_b = rint(half_b) == half_b ? size : copysign(size, a); \
        T of_other_b = size + ((a > -INFINITY) & (a < 0) ? NAN : 0.0f); \
        return rint(b) == b ? of_whole_b : of_other_b; \
    }

// 2^x, within 2e-11 wherever a float can hold it.
FUNCTION double rough_exp2(double x) {
    double shifted = x + (TO_INTEGER + 1023), r = (x - (shifted - (TO_INTEGER + 1023))) * 0.6931471805599453;
    double z = r * r, p = CUBIC(r, 1.0 / 720, 1.0 / 5040, 1.0 / 40320, 1.0 / 362880);
    p = WIDE_MAD(WIDE_MAD(p, z * z, CUBIC(r, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120)), z, 1.0 + r);
    double inside = p * as_double(as_ulong(shifted) << 52), outside = x < 0 ? 0.0 : x * INFINITY;
    return fabs(x) < 160.0 ? inside : outside;
}
DEFINE_POW(float, rough_exp2(exponent * (log_double(fabs(a)) * 1.4426950408889634)))

// Long division by 28 bits at a time. Each product of a quotient and the divisor is exact, and so is each remainder.
#define LESS_MULTIPLE(scale) rest -= rint(rest * (inverse / scale)) * (divisor * scale);
FUNCTION float fmod_float(float a, float b) {
    double rest = fabs(a), divisor = fabs(b), inverse = 1.0 / divisor;
    LESS_MULTIPLE(0x1p252) LESS_MULTIPLE(0x1p224) LESS_MULTIPLE(0x1p196) LESS_MULTIPLE(0x1p168) LESS_MULTIPLE(0x1p140)
    LESS_MULTIPLE(0x1p112) LESS_MULTIPLE(0x1p84) LESS_MULTIPLE(0x1p56) LESS_MULTIPLE(0x1p28) LESS_MULTIPLE(1.0)
    float size = (float)(rest + (rest < 0.0 ? divisor : 0.0));
    return fabs(a) < fabs(b) ? a : copysign(size, a);
}

FUNCTION double fraction(double x) { return x - rint(x); }

// The turns in x radians, less some whole ones, as a sum of two terms. Each piece of 1 / 2 pi but the last has 29 bits,
// so its product with any float is exact, and whole turns can be dropped from it however large x is.
FUNCTION double coarse_turns(double x, double shift) {
    double turns = fraction(x * 0x1.45f306dp-3) + fraction(x * 0x1.9391054p-32) + shift;
    return turns + (fraction(x * 0x1.4fe13abp-61) + fraction(x * 0x1.d1f534dp-90));
}

FUNCTION double fine_turns(double x) { return fraction(x * 0x1.b81b6c5p-119) + x * 0x1.5993c439041fep-150; }

// The sine of x plus a part of a turn.
FUNCTION float shifted_sine(double x, double shift) {
    double turns = coarse_turns(x, shift), rest = fine_turns(x), halves = rint(2 * (turns + rest));
    float r = (float)((turns - 0.5 * halves + rest) * 6.283185307179586), z = r * r;  // |r| <= pi / 2
    float p = MAD(MAD(MAD(2.60578039e-6f, z, -0.000198096028f), z, 0.00833306624f), z, -0.166666596f);
    float sine = MAD(p, z * r, r), size = fabs(sine) > 1.0f ? copysign(1.0f, sine) : sine;
    return as_float(as_uint(size) ^ as_uint((float)halves + 12582912.0f) << 31);  // each half turn flips the sign
}

FUNCTION float sin_float(float x) {
    float sine = shifted_sine(x, 0.0);
    return x == 0.0f ? x : sine;
}

FUNCTION float cos_float(float x) { return shifted_sine(x, 0.25); }

FUNCTION float tan_float(float x) {
    double turns = coarse_turns(x, 0.0), rest = fine_turns(x), quarters = rint(4 * (turns + rest));
    double r = (turns - 0.25 * quarters + rest) * 6.283185307179586, z = r * r;  // |r| <= pi / 4
    double above = r * WIDE_MAD(z - 105.0, z, 945.0), below = WIDE_MAD(WIDE_MAD(15.0, z, -420.0), z, 945.0);  // Pade's
    double is_odd = fraction(0.5 * quarters);
    float tangent = (float)((is_odd != 0.0 ? -below : above) / (is_odd != 0.0 ? above : below));
    return x == 0.0f ? x : tangent;
}
#endif

// The rest need products that are exact, which only a fused multiply-add gives cheaply.
#if defined(__OPENCL_VERSION__) || !(defined(__FMA__) || defined(__ARM_FEATURE_FMA))
#define sin_double sin
#define cos_double cos
#define tan_double tan
#define pow_double pow
#define fmod_double fmod
#else
// x^y for an x that is not negative. The exponential magnifies the logarithm's error up to 700 times, so each value on
// the way has a `_low` part for what it rounded away. A power that a double can hold comes out exactly.
FUNCTION double power_of_size(double x, double y) {
    double f = within_octave(x), inverse = 1.0 / (2.0 + f), s = f * inverse;  // log(1 + f) = 2 atanh(s)
    double s_low = fma(-s, f, fma(-2.0, s, f)) * inverse, z = s * s, zz = z * z * (z * z);
    double cube = z * s, cube_low = fma(fma(s, s, -z), s, fma(z, s, -cube));
    double third = cube * (2.0 / 3), third_low = fma(cube, 3.700743415417188e-17, fma(cube, 2.0 / 3, -third));
    double p = CUBIC(z, 2.0 / 21, 2.0 / 23, 2.0 / 25, 2.0 / 27);
    p = fma(p, zz, CUBIC(z, 2.0 / 13, 2.0 / 15, 2.0 / 17, 2.0 / 19));
    double fifth = fma(p, zz, CUBIC(z, 2.0 / 5, 2.0 / 7, 2.0 / 9, 2.0 / 11)) * (cube * z);
    double low = fma(2.0 * s_low, fma(z, z, z) + 1.0, fma(cube_low, 2.0 / 3, third_low));
    double whole = octave(x) * LN2_HIGH, first = whole + 2.0 * s, second = first + third;
    low += fma(octave(x), LN2_LOW, (whole - first + 2.0 * s) + (first - second + third)) + fifth;
    double logarithm = second + low, logarithm_low = second - logarithm + low;
    double product = y * (x == 0.0 ? -INFINITY : x < INFINITY ? logarithm : x), n = doublings(product);
    double product_low = fma(y, logarithm_low, fma(y, logarithm, -product));
    double near = fma(n, -LN2_HIGH, product), rest = fma(n, -LN2_LOW, product_low);
    double r = near + rest, r_low = near - r + rest, one_more = 1.0 + r;
    return doubled(one_more + fma(exp_curve(r), r * r, fma(r_low, one_more, 1.0 - one_more + r)), n, product);
}
DEFINE_POW(double, power_of_size(fabs(a), exponent))

// The one function here with a branch: a huge quotient needs up to forty steps, which are left to the C library.
FUNCTION double fmod_double(double a, double b) {
    double divisor = fabs(b), quotient = fabs(a) / divisor, rest = fma(-trunc(quotient), divisor, fabs(a));
    if (!(quotient < 0x1p52 && divisor > 0x1p-900 && divisor < INFINITY)) return fmod(a, b);
    return copysign(rest < 0.0 ? rest + divisor : rest, a);  // the quotient may have been rounded up
}

// The digits of 2 / pi in base 2^52, each rounded to the nearest.
static const double TWO_OVER_PI[] = {
    2867080569611329, 1453537852117493, 930032448317786, -1904063956255151, 1753437238482459, 2010380679400915,
    -562517991579491, 442128196823837, -1386920304277469, 1676955942683882, -1751511633365020, 344773503845203,
    1019564171589820, -570473744172904, -2334960582925, -262184767951585, 1921293170670769, -1768773728115042,
    1687350234217388, 2229697668398343, 1019765445963431, -1130986471453347, 146648219283400,
};

// Adds a product to `part`, and moves the whole quarter turns to `quarters`, less whole turns.
#define ADD_QUARTERS(digit) \
    whole = rint(fma(scaled, digit, part)), part = fma(scaled, digit, part - whole); \
    quarters += fma(rint(0.25 * whole), -4.0, whole);

// Gives x less its nearest multiple of pi / 2, for any x. That multiple's count is left in the low bits of `quadrant`.
// The digits whose product with x is whole turns are skipped. Where products cancel, `part` is short, and so exact.
FUNCTION double less_quarter_turns(double x, u64 *quadrant) {
    double excess = as_double(as_ulong(fabs(x)) >> 52 | 0x4330000000000000) - (0x1p52 + 1077);
    double count = excess < 0.0 ? 0.0 : floor((excess + 0.5) * (1.0 / 52));
    i64 skipped = as_ulong(count + TO_INTEGER) & 31;
    double scaled = x * power_of_two(-52 * count), part = 0.0, quarters = TO_INTEGER, whole;
    ADD_QUARTERS(TWO_OVER_PI[skipped] * 0x1p-52)
    ADD_QUARTERS(TWO_OVER_PI[skipped + 1] * 0x1p-104)
    ADD_QUARTERS(TWO_OVER_PI[skipped + 2] * 0x1p-156)
    double rest = scaled * (fma(TWO_OVER_PI[skipped + 4], 0x1p-52, TWO_OVER_PI[skipped + 3]) * 0x1p-208);
    *quadrant = as_ulong(quarters);
    double angle = fma(part, 1.5707963267948966, fma(rest, 1.5707963267948966, part * 6.123233995736766e-17));
    return fabs(x) < 0.75 ? x : angle;
}

// These two are for |r| <= pi / 4.
FUNCTION double small_sine(double r) {
    double z = r * r;
    double p = CUBIC(z, -0.00019841269836722418, 2.755731608381636e-06, -2.5051127944014188e-08, 1.5917848524808262e-10);
    return copysign(fma(fma(p, z * z, fma(0.008333333333330925, z, -1.0 / 6)), z * r, r), r);
}

FUNCTION double small_cosine(double r) {
    double z = r * r;
    double p = CUBIC(z, 2.480158729874307e-05, -2.7557317260008837e-07, 2.0876143827993133e-09, -1.1382456778061306e-11);
    return fma(fma(fma(p, z * z, fma(-0.0013888888888887382, z, 1.0 / 24)), z, -0.5), z, 1.0);
}

// The sine of r plus some quarter turns.
FUNCTION double turned_sine(double r, u64 quadrant) {
    u64 is_odd = -(quadrant & 1), bits = (as_ulong(small_cosine(r)) & is_odd) | (as_ulong(small_sine(r)) & ~is_odd);
    return as_double(bits ^ quadrant >> 1 << 63);
}

#define DEFINE_TURNED(name, value) \
    FUNCTION double name##_double(double x) { \
        u64 quadrant; \
        double r = less_quarter_turns(x, &quadrant); \
        return value; \
    }
DEFINE_TURNED(sin, turned_sine(r, quadrant))
DEFINE_TURNED(cos, turned_sine(r, quadrant + 1))
DEFINE_TURNED(tan, turned_sine(r, quadrant) / turned_sine(r, quadrant + 1))
#endif
