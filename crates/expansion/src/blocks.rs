//! Expands GGUF's blocks on the device, from the tables that `storage::codec::blocks` has.
//!
//! A vector's values lie in one group, and their fields in consecutive bytes, which are handled
//! four at a time.

use burn_offload_core::storage::codec::Minifloat;
use burn_offload_core::storage::codec::blocks::{
    BlockType, Codes, Float, Integers, Meaning, PerGroup, Plane, Term,
};
use burn_offload_core::storage::codec::codebooks::{Codebook, Fields, Signs};
use cubecl::prelude::*;

use super::kernel::widen;
use super::{Buffer, cubecl};

/// A 1 in each byte.
const ONES: u32 = 0x0101_0101;

/// Fills `values` with the bits of two runs of `lanes` floats. One starts at the element `first`,
/// and the other `2 * lanes` later.
#[cube]
pub(super) fn read_blocks(
    stored: &Buffer<u32>,
    points: &Buffer<u32>,
    first: u32,
    values: &mut Array<u32>,
    #[comptime] kind: BlockType,
    #[comptime] lanes: u32,
) {
    let block = first / comptime!(kind.elements) * comptime!(kind.bytes);
    let mut scale = 0f32;
    let mut offset = 0f32;
    #[unroll]
    for run in 0..2u32 {
        let index = first % comptime!(kind.elements) + comptime!(2 * lanes * run);
        if comptime!((2 * lanes * run).is_multiple_of(kind.group)) {
            let group = index / comptime!(kind.group);
            scale = read_term(stored, block, group, comptime!(kind.scale));
            if comptime!(kind.offset.is_some()) {
                let term = comptime!(kind.offset.expect("it is present"));
                offset = read_term(stored, block, group, term);
            }
        }
        #[unroll]
        for quad in 0..comptime!(lanes / 4) {
            let at = index + 4 * quad;
            let codes = match comptime!(kind.codes) {
                Codes::Integers(integers) => four_integers(stored, block, at, integers, kind),
                Codes::Codebook(codebook) => four_of_a_point(stored, points, block, at, codebook),
            };
            #[unroll]
            for lane in 0..4u32 {
                let code = (codes >> (8 * lane)) & 0xff;
                let mut value = scale * number(code, comptime!(meaning_of(kind.codes)));
                if comptime!(kind.offset.is_some()) {
                    value += offset;
                }
                values[(lanes * run + 4 * quad + lane) as usize] = u32::reinterpret(value);
            }
        }
    }
}

fn meaning_of(codes: Codes) -> Meaning {
    match codes {
        Codes::Integers(integers) => integers.meaning,
        Codes::Codebook(_) => Meaning::Biased(128),
    }
}

/// The codes of the four values from `index` on, each in a byte.
#[cube]
fn four_integers(
    stored: &Buffer<u32>,
    block: u32,
    index: u32,
    #[comptime] integers: Integers,
    #[comptime] kind: BlockType,
) -> u32 {
    let mut codes = four_fields(stored, block, index, comptime!(integers.low), kind);
    if comptime!(integers.high.is_some()) {
        let high = comptime!(integers.high.expect("it is present"));
        codes |= four_fields(stored, block, index, high, kind) << comptime!(integers.low.bits);
    }
    codes
}

/// The same from a codebook, with a bias of 128.
#[cube]
fn four_of_a_point(
    stored: &Buffer<u32>,
    points: &Buffer<u32>,
    block: u32,
    first: u32,
    #[comptime] codebook: Codebook,
) -> u32 {
    let size = comptime!(codebook.points.size());
    let mut index = loose_field(stored, block, first / size, comptime!(codebook.low));
    if comptime!(codebook.high.is_some()) {
        let high = comptime!(codebook.high.expect("it is present"));
        index |= loose_field(stored, block, first / size, high) << comptime!(codebook.low.bits);
    }
    let word = points[((index * size + first % size) / 4) as usize];
    let mut flags = loose_field(stored, block, first / 8, comptime!(codebook.flags));
    if comptime!(codebook.signs == Signs::Even) {
        // The constant has the parity of each nibble.
        flags |= ((0x6996u32 >> ((flags ^ (flags >> 4)) & 15)) & 1) << 7;
    }
    if comptime!(codebook.signs == Signs::Shift) {
        (word ^ 0x8080_8080u32) + ONES - flags * 0x0202_0202u32
    } else {
        let negated = (((flags >> (first % 8)) & 15) * 0x0020_4081) & ONES;
        ((word ^ (negated * 0xff)) + negated) ^ 0x8080_8080u32
    }
}

#[cube]
fn loose_field(stored: &Buffer<u32>, block: u32, index: u32, #[comptime] fields: Fields) -> u32 {
    let at = comptime!(fields.at)
        + index / comptime!(fields.run) * comptime!(fields.run_step)
        + index % comptime!(fields.run) * comptime!(fields.step);
    let last = byte(stored, block + (at + comptime!(fields.bits - 1)) / 8);
    ((byte(stored, block + at / 8) | (last << 8)) >> (at % 8))
        & comptime!((1u32 << fields.bits) - 1)
}

#[cube]
fn byte(stored: &Buffer<u32>, at: u32) -> u32 {
    (stored[(at / 4) as usize] >> (at % 4 * 8)) & 0xff
}

/// Where in a block a plane has its field `index`: the byte, and the bit in it.
#[cube]
fn place(index: u32, #[comptime] plane: Plane) -> (u32, u32) {
    let span = comptime!(plane.span);
    let in_a_span = comptime!(plane.span * 8 / plane.bits);
    (
        comptime!(plane.at) + index / in_a_span * span + index % span,
        index % in_a_span / span * comptime!(plane.bits),
    )
}

#[cube]
fn field(stored: &Buffer<u32>, block: u32, index: u32, #[comptime] plane: Plane) -> u32 {
    let (at, shift) = place(index, plane);
    (byte(stored, block + at) >> shift) & comptime!((1u32 << plane.bits) - 1)
}

/// The fields from `index` on, which is a multiple of four, each in a byte.
#[cube]
fn four_fields(
    stored: &Buffer<u32>,
    block: u32,
    index: u32,
    #[comptime] plane: Plane,
    #[comptime] kind: BlockType,
) -> u32 {
    let (within, shift) = place(index, plane);
    let at = block + within;
    if comptime!(plane.span == 1) {
        // These are single bits. The multiplication puts a copy of bit `n` at `8 n`.
        (((byte(stored, at) >> shift) & 15) * 0x0020_4081) & ONES
    } else {
        let mut word = stored[(at / 4) as usize];
        if comptime!(!(kind.bytes | plane.at).is_multiple_of(4)) {
            // Two shifts, as one by all 32 bits is undefined.
            let skipped = at % 4 * 8;
            word = (word >> skipped) | ((stored[((at + 3) >> 2) as usize] << 1) << (31 - skipped));
        }
        (word >> shift) & comptime!(((1u32 << plane.bits) - 1) * ONES)
    }
}

/// What a field stands for.
#[cube]
fn number(field: u32, #[comptime] meaning: Meaning) -> f32 {
    match meaning {
        Meaning::Biased(bias) => unbiased(field, comptime!(u32::from(bias))),
        Meaning::Signed => unbiased(field ^ 0x80, 0x80u32),
        Meaning::Table(table) => {
            let is_odd = (field & 4) != 0;
            let low = select(is_odd, comptime!(word(table, 1)), comptime!(word(table, 0)));
            let high = select(is_odd, comptime!(word(table, 3)), comptime!(word(table, 2)));
            unbiased((select((field & 8) != 0, high, low) >> ((field & 3) * 8)) & 0xff, 0x80u32)
        }
    }
}

/// Four of a table's entries, each biased by 128.
fn word(table: [i8; 16], index: usize) -> u32 {
    u32::from_le_bytes(table.as_chunks().0[index].map(|entry| entry as u8 ^ 0x80))
}

/// Putting the field in the mantissa of 2²³ is faster than a conversion.
#[cube]
fn unbiased(field: u32, #[comptime] bias: u32) -> f32 {
    f32::reinterpret(field | 0x4b00_0000) - comptime!(((1u32 << 23) + bias) as f32)
}

#[cube]
fn read_term(stored: &Buffer<u32>, block: u32, group: u32, #[comptime] term: Term) -> f32 {
    let float = f32::reinterpret(match comptime!(term.float) {
        Float::Half(at) => half(stored, block + at),
        Float::NegatedHalf(at) => half(stored, block + at) ^ 0x8000_0000u32,
        Float::Exponent(at) => {
            let exponent = byte(stored, block + at);
            select(exponent < 2, 0x0020_0000u32 << (exponent & 1), (exponent - 1) << 23)
        }
        Float::Scattered(at) => {
            let mut bits = 0u32;
            #[unroll]
            for nibble in 0..4u32 {
                bits |= (byte(stored, block + at + 2 * nibble + 1) >> 4) << (4 * nibble);
            }
            widen(bits, comptime!(Minifloat::F16))
        }
    });
    match comptime!(term.per_group) {
        PerGroup::One => float,
        PerGroup::Integers(integers, from) => {
            float * integer(stored, block, group + from, integers)
        }
        PerGroup::Odd(fields, divisor) => {
            let odd = unbiased(2 * loose_field(stored, block, group, fields) + 1, 0u32);
            float * comptime!(1.0 / divisor as f32) * odd
        }
        PerGroup::SixBit(set) => {
            let own = byte(stored, block + comptime!(4 + 4 * set) + group % 4);
            let shared = byte(stored, block + 12 + group % 4) >> comptime!(4 * set);
            float * unbiased(select(group < 4, own & 63, (shared & 15) | ((own >> 6) << 4)), 0u32)
        }
    }
}

/// `at` is even.
#[cube]
fn half(stored: &Buffer<u32>, at: u32) -> u32 {
    widen((stored[(at / 4) as usize] >> (at % 4 * 8)) & 0xffff, comptime!(Minifloat::F16))
}

#[cube]
fn integer(stored: &Buffer<u32>, block: u32, index: u32, #[comptime] integers: Integers) -> f32 {
    let mut fields = field(stored, block, index, comptime!(integers.low));
    if comptime!(integers.high.is_some()) {
        let high = comptime!(integers.high.expect("it is present"));
        fields |= field(stored, block, index, high) << comptime!(integers.low.bits);
    }
    number(fields, comptime!(integers.meaning))
}
