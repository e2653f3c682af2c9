// What the readers of weights share. `blocks.cuh` and `codes.cuh` each define a struct `Weights`,
// whose `read(row, column, count)` decodes a unit of a stored row. Values from `count` on are zero.
//
// Parameters: RUNS_ALONG_INPUTS, which says whether a stored row belongs to one output.

constexpr int UNIT = 16;

// A value is `scale × code + offset`.
struct Unit {
    float codes[UNIT], scale = 1.f, offset = -0.f;

    DEVICE float operator[](int i) const { return fmaf(scale, codes[i], offset); }
};

// `first` and `pitch` count the stored weight's elements. The sections' starts count bytes.
struct Matrix {
    i64 first, pitch;
    i64 scales_at, grid_width, block_height, block_width, grid_columns;
    i64 codes_at, index_at, escapes_at, min_exponent;
};

DEVICE float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// One of a word's bytes less `bias`. Putting it in the mantissa of 2²³ is faster than a conversion.
DEVICE float unbiased(u32 word, int byte, u32 bias) {
    return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)) - (float)((1 << 23) + bias);
}
