//! GGUF's block formats, as tables that the host and the expansion kernel both read.
//!
//! A value is `scale × code`, plus an offset in some types. A scale or an offset is a float of the
//! block, times a small integer of the group if the block has several groups. Wherever there is an
//! offset the product is exact in `f32`, so a fused multiply-add gives the same bits.

use std::hint::black_box;
use std::ops::Range;
use std::{fmt, io};

use half::f16;
use multiversion::multiversion;

use super::Source;
use super::codebooks::{Codebook, Fields, Points, Signs};
use crate::storage::convert::narrow;
use crate::tensor::DType;

const MAX_BLOCK: usize = 256;
const MAX_GROUPS: usize = 16;
/// The values that are decoded at once. No group is smaller.
const LANES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlockType {
    pub name: &'static str,
    pub elements: u32,
    pub bytes: u32,
    /// This many elements share a scale.
    pub group: u32,
    pub codes: Codes,
    pub scale: Term,
    pub offset: Option<Term>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codes {
    Integers(Integers),
    Codebook(Codebook),
}

/// Bit fields of `bits` bits, from the byte `at` on. Within each run of `span` bytes, the fields
/// are the lowest bits of each byte in turn, then the next bits of each, and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plane {
    pub at: u32,
    pub bits: u32,
    pub span: u32,
}

/// Small integers, whose upper bits may lie in a plane of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Integers {
    pub low: Plane,
    pub high: Option<Plane>,
    pub meaning: Meaning,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Meaning {
    /// The value is the field minus this bias.
    Biased(u8),
    /// A byte in two's complement.
    Signed,
    Table([i8; 16]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    pub float: Float,
    pub per_group: PerGroup,
}

/// A block's own scale or offset. Each variant holds the index of its first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    Half(u32),
    NegatedHalf(u32),
    /// A byte `e` that stands for `2^(e - 128)`.
    Exponent(u32),
    /// A half whose nibbles, lowest first, are the top ones of four 16-bit words.
    Scattered(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PerGroup {
    One,
    /// One integer for each group, starting at this index among the fields.
    Integers(Integers, u32),
    /// The first or second set of eight 6-bit numbers in the bytes 4 to 15. A set has four bytes,
    /// whose low bits are its first four numbers. Their top bits, and a half of each of the last
    /// four bytes, make up the others.
    SixBit(u32),
    /// A field `n` for each group, which stands for `2 n + 1` divided by this power of two.
    Odd(Fields, u32),
}

const fn plane(at: u32, bits: u32, span: u32) -> Plane {
    Plane { at, bits, span }
}

const fn biased(low: Plane, high: Option<Plane>, bias: u8) -> Integers {
    Integers { low, high, meaning: Meaning::Biased(bias) }
}

const fn bytes(at: u32) -> Integers {
    Integers { low: plane(at, 8, 16), high: None, meaning: Meaning::Signed }
}

const fn indices(at: u32, table: [i8; 16]) -> Integers {
    Integers { low: plane(at, 4, 16), high: None, meaning: Meaning::Table(table) }
}

/// A block of one group, whose scale is its first two bytes.
const fn simple(name: &'static str, bytes: u32, codes: Integers, has_offset: bool) -> BlockType {
    const fn half(at: u32) -> Term {
        Term { float: Float::Half(at), per_group: PerGroup::One }
    }
    let offset = if has_offset { Some(half(2)) } else { None };
    let codes = Codes::Integers(codes);
    BlockType { name, elements: 32, bytes, group: 32, codes, scale: half(0), offset }
}

/// A block of 256 values from a codebook, whose scale is its first two bytes.
const fn looked_up(
    (name, bytes): (&'static str, u32),
    (points, low, high): (Points, Fields, Option<Fields>),
    (signs, flags): (Signs, Fields),
    (group, scales, divisor): (u32, Fields, u32),
) -> BlockType {
    let codes = Codes::Codebook(Codebook { points, low, high, flags, signs });
    let scale = Term { float: Float::Half(0), per_group: PerGroup::Odd(scales, divisor) };
    BlockType { name, elements: 256, bytes, group, codes, scale, offset: None }
}

const fn scales(at: u32, integers: Integers) -> Term {
    Term { float: Float::Half(at), per_group: PerGroup::Integers(integers, 0) }
}

const NON_LINEAR: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of e2m1.
const FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
const Q2_K_GROUPS: Integers = biased(plane(0, 4, 16), None, 0);

impl BlockType {
    pub const Q4_0: Self = simple("Q4_0", 18, biased(plane(2, 4, 16), None, 8), false);
    pub const Q4_1: Self = simple("Q4_1", 20, biased(plane(4, 4, 16), None, 0), true);
    pub const Q5_0: Self =
        simple("Q5_0", 22, biased(plane(6, 4, 16), Some(plane(2, 1, 1)), 16), false);
    pub const Q5_1: Self =
        simple("Q5_1", 24, biased(plane(8, 4, 16), Some(plane(4, 1, 1)), 0), true);
    pub const Q8_0: Self = simple("Q8_0", 34, bytes(2), false);
    pub const IQ4_NL: Self = simple("IQ4_NL", 18, indices(2, NON_LINEAR), false);
    pub const MXFP4: Self = Self {
        scale: Term { float: Float::Exponent(0), per_group: PerGroup::One },
        ..simple("MXFP4", 17, indices(1, FP4), false)
    };
    pub const Q2_K: Self = Self {
        name: "Q2_K",
        elements: 256,
        bytes: 84,
        group: 16,
        codes: Codes::Integers(biased(plane(16, 2, 32), None, 0)),
        scale: scales(80, Q2_K_GROUPS),
        offset: Some(Term {
            float: Float::NegatedHalf(82),
            per_group: PerGroup::Integers(Q2_K_GROUPS, 16),
        }),
    };
    pub const Q3_K: Self = Self {
        name: "Q3_K",
        bytes: 110,
        codes: Codes::Integers(biased(plane(32, 2, 32), Some(plane(0, 1, 32)), 4)),
        scale: scales(108, biased(plane(96, 4, 8), Some(plane(104, 2, 4)), 32)),
        offset: None,
        ..Self::Q2_K
    };
    pub const Q4_K: Self = Self {
        name: "Q4_K",
        elements: 256,
        bytes: 144,
        group: 32,
        codes: Codes::Integers(biased(plane(16, 4, 32), None, 0)),
        scale: Term { float: Float::Half(0), per_group: PerGroup::SixBit(0) },
        offset: Some(Term { float: Float::NegatedHalf(2), per_group: PerGroup::SixBit(1) }),
    };
    pub const Q5_K: Self = Self {
        name: "Q5_K",
        bytes: 176,
        codes: Codes::Integers(biased(plane(48, 4, 32), Some(plane(16, 1, 32)), 0)),
        ..Self::Q4_K
    };
    pub const Q6_K: Self = Self {
        name: "Q6_K",
        bytes: 210,
        codes: Codes::Integers(biased(plane(0, 4, 64), Some(plane(128, 2, 32)), 32)),
        scale: scales(208, bytes(192)),
        ..Self::Q3_K
    };
    pub const IQ4_XS: Self = Self {
        name: "IQ4_XS",
        bytes: 136,
        codes: Codes::Integers(indices(8, NON_LINEAR)),
        scale: scales(0, biased(plane(4, 4, 1), Some(plane(2, 2, 1)), 32)),
        offset: None,
        ..Self::Q4_K
    };
    pub const IQ1_S: Self = looked_up(
        ("IQ1_S", 50),
        (Points::Iq1, Fields::packed(2, 8), Some(Fields::fours(8 * 34, 3, 16))),
        (Signs::Shift, Fields { step: 0, ..Fields::fours(8 * 34 + 15, 1, 16) }),
        (32, Fields::spaced(8 * 34 + 12, 3, 16), 8),
    );
    pub const IQ1_M: Self = {
        let mut kind = looked_up(
            ("IQ1_M", 56),
            (Points::Iq1, Fields::packed(0, 8), Some(Fields::spaced(8 * 32, 3, 4))),
            (Signs::Shift, Fields::spaced(8 * 32 + 3, 1, 4)),
            (16, Fields::fours(8 * 48, 3, 16), 8),
        );
        kind.scale.float = Float::Scattered(48);
        kind
    };
    pub const IQ2_XXS: Self = looked_up(
        ("IQ2_XXS", 66),
        (Points::Iq2Xxs, Fields::fours(8 * 2, 8, 64), None),
        (Signs::Even, Fields::fours(8 * 6, 7, 64)),
        (32, Fields::spaced(8 * 6 + 28, 4, 64), 8),
    );
    pub const IQ2_XS: Self = looked_up(
        ("IQ2_XS", 74),
        (Points::Iq2Xs, Fields::spaced(8 * 2, 9, 16), None),
        (Signs::Even, Fields::spaced(8 * 2 + 9, 7, 16)),
        (16, Fields::packed(66, 4), 8),
    );
    pub const IQ2_S: Self = looked_up(
        ("IQ2_S", 82),
        (Points::Iq2S, Fields::packed(2, 8), Some(Fields::packed(66, 2))),
        (Signs::Each, Fields::packed(34, 8)),
        (16, Fields::packed(74, 4), 8),
    );
    pub const IQ3_XXS: Self = looked_up(
        ("IQ3_XXS", 98),
        (Points::Iq3Xxs, Fields::packed(2, 8), None),
        (Signs::Even, Fields::fours(8 * 66, 7, 32)),
        (32, Fields::spaced(8 * 66 + 28, 4, 32), 4),
    );
    pub const IQ3_S: Self = looked_up(
        ("IQ3_S", 110),
        (Points::Iq3S, Fields::packed(2, 8), Some(Fields::packed(66, 1))),
        (Signs::Each, Fields::packed(74, 8)),
        (32, Fields::packed(106, 4), 1),
    );

    /// For whole blocks.
    pub fn bytes_of(&self, elements: usize) -> usize {
        elements / self.elements as usize * self.bytes as usize
    }

    pub(super) fn unpack(
        &self,
        stored: &(impl Source + ?Sized),
        elements: Range<usize>,
        dtype: DType,
        into: &mut [u8],
    ) -> io::Result<()> {
        let len = self.elements as usize;
        assert!(elements.start.is_multiple_of(len) && elements.end.is_multiple_of(len));
        let blocks = stored.fetch(self.bytes_of(elements.start)..self.bytes_of(elements.end))?;
        let mut batch = [0.0; MAX_BLOCK];
        let batches = blocks.chunks(self.bytes_of(MAX_BLOCK));
        for (blocks, into) in batches.zip(into.chunks_mut(MAX_BLOCK * dtype.size())) {
            let batch = &mut batch[..into.len() / dtype.size()];
            self.decode(blocks, batch);
            narrow(batch, into, dtype);
        }
        Ok(())
    }

    /// Fills `values`, which are whole blocks.
    pub(super) fn decode(&self, blocks: &[u8], values: &mut [f32]) {
        // With its table as a constant, each type's loops become a few vector instructions.
        macro_rules! for_each_type {
            ($($name:ident)*) => {
                match self.name {
                    $(stringify!($name) => {
                        #[multiversion(targets(
                            "x86_64+avx512f+avx512bw+avx512vl+avx512dq",
                            "x86_64+avx2"
                        ))]
                        fn decode(blocks: &[u8], values: &mut [f32]) {
                            BlockType::$name.decode_each(blocks, values);
                        }
                        decode(blocks, values)
                    })*
                    _ => self.decode_each(blocks, values),
                }
            };
        }
        for_each_type!(
            Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS
            IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S
        );
    }

    #[inline(always)]
    fn decode_each(&self, blocks: &[u8], values: &mut [f32]) {
        let (bytes, len) = (self.bytes as usize, self.elements as usize);
        for index in 0..values.len() / len {
            self.decode_one(&blocks[index * bytes..][..bytes], &mut values[index * len..][..len]);
        }
    }

    #[inline(always)]
    fn decode_one(&self, block: &[u8], values: &mut [f32]) {
        let groups = (self.elements / self.group) as usize;
        let scales = self.scale.read(block, groups);
        let offsets = match self.offset {
            Some(offset) => offset.read(block, groups),
            // Adding this changes nothing, not even the sign of a zero.
            None => [-0.0; MAX_GROUPS],
        };
        // Written out, each piece has constant offsets and shifts.
        macro_rules! for_each_piece {
            ($($index:literal)*) => {$(
                if let Some(values) = values.as_chunks_mut::<LANES>().0.get_mut($index) {
                    let codes = self.codes.read(block, $index * LANES);
                    let group = $index * LANES / self.group as usize;
                    for lane in 0..LANES {
                        values[lane] = scales[group] * codes[lane] as f32 + offsets[group];
                    }
                    // Without this, the compiler spreads lanes over pieces, and gathers their bytes.
                    black_box(());
                }
            )*};
        }
        for_each_piece!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    }
}

impl fmt::Debug for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl Codes {
    #[inline(always)]
    fn read(self, block: &[u8], first: usize) -> [i32; LANES] {
        let codebook = match self {
            Self::Integers(integers) => return integers.read(block, first, LANES),
            Self::Codebook(codebook) => codebook,
        };
        let (mut words, mut codes) = ([0; LANES / 4], [0; LANES]);
        for (quad, word) in words.iter_mut().enumerate() {
            *word = codebook.read_four(block, (first + 4 * quad) as u32).to_le();
        }
        // Hidden from the compiler, the bytes are widened as one vector.
        let bytes: [u8; LANES] = black_box(bytemuck::cast(words));
        for lane in 0..LANES {
            codes[lane] = i32::from(bytes[lane]) - 128;
        }
        codes
    }
}

impl Plane {
    /// `count` fields, from a multiple of that on.
    #[inline(always)]
    fn read(self, block: &[u8], first: usize, count: usize) -> [i32; LANES] {
        let [at, bits, span] = [self.at as usize, self.bits as usize, self.span as usize];
        let place = |field: usize| {
            let run = field / span;
            (run / (8 / bits) * span + field % span, run % (8 / bits) * bits)
        };
        let (start, shift) = place(first);
        let (bytes, mut fields) = (&block[at + start..][..=place(count - 1).0], [0; LANES]);
        for (lane, field) in fields[..count].iter_mut().enumerate() {
            *field = i32::from(bytes[place(lane).0]) >> (shift + place(lane).1) & ((1 << bits) - 1);
        }
        fields
    }
}

impl Integers {
    #[inline(always)]
    fn read(self, block: &[u8], first: usize, count: usize) -> [i32; LANES] {
        let mut fields = self.low.read(block, first, count);
        let high = match self.high {
            Some(high) => high.read(block, first, count),
            None => [0; LANES],
        };
        for lane in 0..LANES {
            let field = fields[lane] | high[lane] << self.low.bits;
            fields[lane] = match self.meaning {
                Meaning::Biased(bias) => field - i32::from(bias),
                Meaning::Signed => (field as i8).into(),
                Meaning::Table(table) => table[field as usize & 15].into(),
            };
        }
        fields
    }
}

impl Term {
    /// Its value for each group.
    #[inline(always)]
    fn read(self, block: &[u8], groups: usize) -> [f32; MAX_GROUPS] {
        let byte = |at: u32| block[at as usize];
        let mut float = match self.float {
            Float::Half(at) => f16::from_le_bytes([byte(at), byte(at + 1)]).to_f32(),
            Float::NegatedHalf(at) => -f16::from_le_bytes([byte(at), byte(at + 1)]).to_f32(),
            Float::Exponent(at) => match u32::from(byte(at)) {
                subnormal @ 0..2 => f32::from_bits(1 << (21 + subnormal)),
                exponent => f32::from_bits((exponent - 1) << 23),
            },
            Float::Scattered(at) => {
                let pair = |at| byte(at + 1) >> 4 | byte(at + 3) & 0xf0;
                f16::from_le_bytes([pair(at), pair(at + 4)]).to_f32()
            }
        };
        let mut integers = [0; MAX_GROUPS];
        match self.per_group {
            PerGroup::One => return [float; MAX_GROUPS],
            PerGroup::Integers(fields, first) => {
                integers = fields.read(block, first as usize, groups)
            }
            PerGroup::Odd(fields, divisor) => {
                float /= divisor as f32;
                for (group, integer) in integers[..groups].iter_mut().enumerate() {
                    *integer = 2 * fields.read(block, group as u32) as i32 + 1;
                }
            }
            PerGroup::SixBit(set) => {
                for index in 0..4 {
                    let (own, shared) = (byte(4 + 4 * set + index), byte(12 + index));
                    integers[index as usize] = (own & 63).into();
                    integers[index as usize + 4] =
                        (shared >> (4 * set) & 15 | own >> 6 << 4).into();
                }
            }
        }
        let mut values = [0.0; MAX_GROUPS];
        for group in 0..groups {
            values[group] = float * integers[group] as f32;
        }
        values
    }
}
