// Decodes weights that have one code for each value: dense ones, casts and lossless packing. The
// core's `storage::codec` describes the layouts.
//
// Parameters: CODE and SCALES, as the enums below number them; IS_ALIGNED, if every unit can be
// loaded in vectors; and IS_RAGGED, if a row's last unit is not whole.

enum { F32, BF16, F16, E4M3, E5M2, INT8, INT4, LOSSLESS };
// How the scales of an aligned unit lie.
enum { NO_SCALES, ONE_SCALE, ADJACENT_SCALES };

constexpr bool HAS_OFFSET = false;
// For lossless packing, these are the bits of a sign and a mantissa.
constexpr int BITS = CODE == F32 ? 32 : CODE == BF16 || CODE == F16 ? 16 : CODE == INT4 ? 4 : 8;
constexpr u32 ESCAPE = 15, SPAN = 4096;

// The code is in the low bits.
DEVICE float decode(u32 code) {
    switch (CODE) {
        case F32: return __uint_as_float(code);
        case BF16: return __uint_as_float(code << 16);
        case F16: return from_half(code);
        case E5M2: return from_half(code << 8);
        case INT8: return unbiased(code ^ 128, 0, 128);
        case INT4: return unbiased(code & 15 ^ 8, 0, 8);
        default:
            // As an f16, these bits have an exponent that is too small by 8.
            const float value = 256.f * from_half((code & 0x80) << 8 | (code & 0x7f) << 7);
            return (code & 0x7f) == 0x7f ? __int_as_float(0x7fc00000) : value;
    }
}

DEVICE float from_parts(u32 fraction, u32 exponent) {
    return __uint_as_float((fraction & 0x80) << 24 | (exponent & 255) << 23 | (fraction & 0x7f) << 16);
}

// The exponent of a losslessly packed value that has no code for it. This is rare.
__device__ __noinline__ u32 escaped_exponent(const u32* index, const u32* escapes, u32 at) {
    u32 low = index[at / SPAN], high = index[at / SPAN + 1];
    while (high - low > 1) {
        const u32 middle = low + (high - low) / 2;
        (escapes[middle] >> 8 <= at % SPAN ? low : high) = middle;
    }
    return escapes[low];
}

struct Weights {
    const u8* stored;
    Matrix matrix;

    DEVICE Unit read(int row, int column, int count) const {
        const i64 first = matrix.first + row * matrix.pitch + column;
        Unit unit;
        if (!IS_ALIGNED || IS_RAGGED && count < UNIT) {
            UNROLL for (int i = 0; i < UNIT; i++) unit.codes[i] = i < count ? value_at(first + i) : 0.f;
            return unit;
        }
        u32 words[UNIT * BITS / 32];
        load_words(words, stored + first / 2 * BITS / 4);
        const auto code = [&](int i) { return words[i * BITS / 32] >> i * BITS % 32; };
        if (CODE == LOSSLESS) {
            u32 exponents[2], escapes = 0;
            load_words(exponents, stored + matrix.codes_at + first / 2);
            UNROLL for (int i = 0; i < UNIT; i++) {
                unit.codes[i] = from_parts(code(i), (exponents[i / 8] >> i % 8 * 4 & 15) + (u32)matrix.min_exponent);
            }
            UNROLL for (const u32 word : exponents) escapes |= word & word >> 1 & word >> 2 & word >> 3 & 0x11111111;
            if (escapes == 0) return unit;
            UNROLL for (int i = 0; i < UNIT; i++) {
                if ((exponents[i / 8] >> i % 8 * 4 & 15) == ESCAPE) unit.codes[i] = from_parts(code(i), escape(first + i));
            }
            return unit;
        }
        u32 scales[UNIT];
        if (SCALES == ONE_SCALE) scales[0] = __ldg(scale_of(first));
        if (SCALES == ADJACENT_SCALES) load_words(scales, scale_of(first));
        UNROLL for (int i = 0; i < UNIT; i++) unit.codes[i] = scaled(decode(code(i)), scales[SCALES == ONE_SCALE ? 0 : i]);
        return unit;
    }

    DEVICE float value_at(i64 at) const {
        const auto nibble = [&](const u8* nibbles) { return __ldg(nibbles + at / 2) >> at % 2 * 4 & 15; };
        if (CODE == LOSSLESS) {
            const u32 code = nibble(stored + matrix.codes_at);
            return from_parts(__ldg(stored + at), code == ESCAPE ? escape(at) : code + (u32)matrix.min_exponent);
        }
        const u32 code = BITS == 32   ? __ldg((const u32*)stored + at)
                         : BITS == 16 ? __ldg((const u16*)stored + at)
                         : BITS == 8  ? __ldg(stored + at)
                                      : nibble(stored);
        return scaled(decode(code), SCALES == NO_SCALES ? 0 : __ldg(scale_of(at)));
    }

    // Each value is rounded on its own, so that a unit has the same bits however it was loaded.
    static DEVICE float scaled(float value, u32 scale) {
        return SCALES == NO_SCALES ? value : __fmul_rn(value, __uint_as_float(scale));
    }

    DEVICE const u32* scale_of(u32 at) const {
        const u32 row = at / (u32)matrix.grid_width, column = at % (u32)matrix.grid_width;
        const u32 index = row / (u32)matrix.block_height * (u32)matrix.grid_columns + column / (u32)matrix.block_width;
        return (const u32*)(stored + matrix.scales_at) + index;
    }

    DEVICE u32 escape(u32 at) const {
        return escaped_exponent((const u32*)(stored + matrix.index_at), (const u32*)(stored + matrix.escapes_at), at);
    }
};
