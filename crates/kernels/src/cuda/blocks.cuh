// Decodes GGUF's blocks, 16 values at a time. The types below mirror those of the core's
// `storage::codec`, which explains them. A block type is a constant, so the compiler keeps
// only the branches that it takes.
//
// Parameters: BLOCK_TYPE, an initializer of `BlockType`, and POINTS, one of its codebook's words.

// A plane of no bits is absent.
struct Plane {
    u32 at, bits, span;
};

enum Meaning { BIASED, SIGNED, TABLE };

struct Integers {
    Plane low, high;
    Meaning meaning;
    u32 bias;
    // Each entry is a byte, with a bias of 128.
    u32 table[4];
};

// Fields of no bits are absent.
struct Fields {
    u32 at, bits, step, run, run_step;
};

enum Signs { EACH, EVEN, SHIFT };

// It is absent if its points have no size.
struct Codebook {
    u32 size;
    Fields low, high, flags;
    Signs signs;
};

enum Float { ABSENT, HALF, NEGATED_HALF, EXPONENT, SCATTERED };
enum PerGroup { ONE, INTEGERS, SIX_BIT, ODD };

struct Term {
    Float kind;
    u32 at;
    PerGroup per_group;
    // The first field of `integers`, the set of 6-bit numbers, or the divisor of the odd ones.
    u32 number;
    Integers integers;
    Fields odd;
};

struct BlockType {
    u32 elements, bytes, group;
    Integers codes;
    Codebook codebook;
    Term scale, offset;
};

constexpr u32 ONE_IN_EACH_BYTE = 0x01010101;

__device__ __align__(8) const u32 CODEBOOK[] = POINTS;

// The byte that holds a plane's field, and the field's first bit in it.
DEVICE u32 byte_of(Plane plane, u32 index) {
    return plane.at + index / (plane.span * 8 / plane.bits) * plane.span + index % plane.span;
}

DEVICE u32 bit_of(Plane plane, u32 index) { return index % (plane.span * 8 / plane.bits) / plane.span * plane.bits; }

// The 16 fields from `index` on, each in a byte. Blocks start at multiples of `block_bytes`.
DEVICE void read_fields(u32 (&fields)[4], const u8* block, u32 block_bytes, Plane plane, u32 index) {
    const u8* from = block + byte_of(plane, index);
    if (plane.span == 1) {
        // These are single bits. The multiplication puts a copy of bit `n` at `8 n`.
        const u32 bits = __ldg((const u16*)from);
        UNROLL for (int i = 0; i < 4; i++) fields[i] = (bits >> 4 * i & 15) * 0x00204081 & ONE_IN_EACH_BYTE;
        return;
    }
    const u32 alignment = block_bytes | plane.at;
    if (alignment % 16 == 0) {
        load_words(fields, from);
    } else if (alignment % 4 == 0) {
        UNROLL for (int i = 0; i < 4; i++) fields[i] = __ldg((const u32*)from + i);
    } else {
        const u32 skipped = (u64)from % 4, *aligned = (const u32*)(from - skipped);
        u32 words[5];
        // If nothing is skipped, a fifth word could lie beyond the weight.
        UNROLL for (int i = 0; i < 5; i++) words[i] = __ldg(aligned + (i == 4 && skipped == 0 ? 3 : i));
        UNROLL for (int i = 0; i < 4; i++) fields[i] = __funnelshift_r(words[i], words[i + 1], 8 * skipped);
    }
    const u32 mask = ((1 << plane.bits) - 1) * ONE_IN_EACH_BYTE;
    UNROLL for (int i = 0; i < 4; i++) fields[i] = fields[i] >> bit_of(plane, index) & mask;
}

// Replaces each of four bytes, which are below 16, with its entry of the table.
DEVICE u32 look_up(u32 fields, const u32 (&table)[4]) {
    const u32 nibbles = __byte_perm(fields | fields >> 4, 0, 0x4420), within = nibbles & 0x7777;
    const u32 low = __byte_perm(table[0], table[1], within), high = __byte_perm(table[2], table[3], within);
    return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

DEVICE u32 read_field(const u8* block, Fields fields, u32 index) {
    const u32 at = fields.at + index / fields.run * fields.run_step + index % fields.run * fields.step;
    // Blocks and runs start at even bytes, so only a long run has fields across two 16-bit words.
    const u16* words = (const u16*)block;
    u32 bits = __ldg(words + at / 16);
    if (fields.run * fields.step > 16 && fields.bits != 8) bits |= __ldg(words + (at + fields.bits - 1) / 16) << 16;
    return bits >> at % 16 & (1u << fields.bits) - 1;
}

// The codes of the eight values from `first` on, each in a byte with a bias of 128.
DEVICE void read_points(u32* codes, const u8* block, Codebook book, u32 first) {
    const auto index = [&](u32 point) {
        return read_field(block, book.low, point) | (book.high.bits > 0 ? read_field(block, book.high, point) << book.low.bits : 0);
    };
    u32 words[2];
    if (book.size == 8) load_words(words, CODEBOOK + 2 * index(first / 8));
    else UNROLL for (int i = 0; i < 2; i++) words[i] = __ldg(CODEBOOK + index(first / 4 + i));
    u32 flags = read_field(block, book.flags, first / 8);
    if (book.signs == EVEN) flags |= __popc(flags) % 2 << 7;
    UNROLL for (int i = 0; i < 2; i++) {
        const u32 negated = (flags >> 4 * i & 15) * 0x00204081 & ONE_IN_EACH_BYTE, bias = 128 * ONE_IN_EACH_BYTE;
        codes[i] = book.signs == SHIFT ? (words[i] ^ bias) + (1 - 2 * flags) * ONE_IN_EACH_BYTE
                                       : (words[i] ^ negated * 0xff) + negated ^ bias;
    }
}

DEVICE float read_integer(const u8* block, Integers integers, u32 index) {
    const auto field = [&](Plane plane) {
        return __ldg(block + byte_of(plane, index)) >> bit_of(plane, index) & (1u << plane.bits) - 1;
    };
    u32 bits = field(integers.low);
    if (integers.high.bits > 0) bits |= field(integers.high) << integers.low.bits;
    return integers.meaning == SIGNED ? unbiased(bits ^ 128, 0, 128) : unbiased(bits, 0, integers.bias);
}

DEVICE float read_term(const u8* block, Term term, u32 group) {
    if (term.per_group == SIX_BIT) {
        // The two halves and both sets make up the block's first 16 bytes, so one load serves all.
        u32 head[4];
        load_words(head, block);
        const u32 own = head[1 + term.number] >> group % 4 * 8, shared = head[3] >> group % 4 * 8 + 4 * term.number;
        const float half = from_half(head[0] >> 8 * term.at);
        return (term.kind == HALF ? half : -half) * unbiased(group < 4 ? own & 63 : shared & 15 | own >> 2 & 48, 0, 0);
    }
    if (term.kind == EXPONENT) {
        const u32 exponent = __ldg(block + term.at);
        return __uint_as_float(exponent < 2 ? 0x00200000 << exponent : exponent - 1 << 23);
    }
    const u16* words = (const u16*)(block + term.at);
    u32 bits = term.kind == SCATTERED ? 0 : __ldg(words);
    if (term.kind == SCATTERED) UNROLL for (int i = 0; i < 4; i++) bits |= __ldg(words + i) >> 12 << 4 * i;
    const float value = term.kind == NEGATED_HALF ? -from_half(bits) : from_half(bits);
    if (term.per_group == ODD) return value * (1.f / term.number) * unbiased(2 * read_field(block, term.odd, group) + 1, 0, 0);
    return term.per_group == ONE ? value : value * read_integer(block, term.integers, term.number + group);
}

constexpr bool HAS_OFFSET = (BlockType BLOCK_TYPE).offset.kind != ABSENT;

// `first` is a multiple of 16.
DEVICE Unit read_unit(const u8* blocks, u32 first) {
    constexpr BlockType type = BLOCK_TYPE;
    const u8* block = blocks + first / type.elements * type.bytes;
    const u32 index = first % type.elements;
    u32 fields[4], high[4];
    if (type.codebook.size == 0) read_fields(fields, block, type.bytes, type.codes.low, index);
    else UNROLL for (int i = 0; i < 2; i++) read_points(fields + 2 * i, block, type.codebook, index + 8 * i);
    if (type.codes.high.bits > 0) read_fields(high, block, type.bytes, type.codes.high, index);

    Unit unit;
    UNROLL for (int i = 0; i < 4; i++) {
        if (type.codes.high.bits > 0) fields[i] |= high[i] << type.codes.low.bits;
        if (type.codes.meaning == SIGNED) fields[i] ^= 128 * ONE_IN_EACH_BYTE;
        if (type.codes.meaning == TABLE) fields[i] = look_up(fields[i], type.codes.table);
        const u32 bias = type.codes.meaning == BIASED ? type.codes.bias : 128;
        UNROLL for (int j = 0; j < 4; j++) unit.codes[4 * i + j] = unbiased(fields[i], j, bias);
    }
    unit.scale = read_term(block, type.scale, index / type.group);
    if (HAS_OFFSET) unit.offset = read_term(block, type.offset, index / type.group);
    return unit;
}

struct Weights {
    const u8* stored;
    Matrix matrix;

    // Blocks are never ragged, so `count` is at least a unit.
    DEVICE Unit read(int row, int column, int count) const {
        return read_unit(stored, (u32)matrix.first + (u32)row * (u32)matrix.pitch + column);
    }
};
