
#define LEAST(a, b) ((a) < (b) ? (a) : (b))

// The 16-bit floats are held as their bits. These round to nearest even, and need no support from the device.
FUNCTION float from_bfloat16(u32 bits) { return as_float(bits << 16); }

FUNCTION u32 to_bfloat16(float x) {
    u32 bits = as_uint(x);
    return (x != x ? bits | 0x400000 : bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

FUNCTION float from_float16(u32 bits) {
    u32 size = bits & 0x7fff;
    u32 wide = size < 0x400 ? as_uint((float)(i32)size * 5.9604644775390625e-8f)
             : (size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000);
    return as_float(wide | (bits & 0x8000) << 16);
}

FUNCTION u32 to_float16(float x) {
    u32 size = as_uint(x) & 0x7fffffff;
    u32 narrow = size > 0x7f800000 ? 0x7e00
               : size >= 0x47800000 ? 0x7c00
               // Beside 0.5 a float's last bit is worth 2^-24, so this addition rounds to a denormal.
               : size < 0x38800000 ? as_uint(as_float(size) + 0.5f) - 0x3f000000
               : (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
    return narrow | ((as_uint(x) >> 16) & 0x8000);
}
