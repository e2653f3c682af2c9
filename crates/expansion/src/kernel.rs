//! Expands packed weights on the device, to the same bits as `storage::codec` does on the host.
//!
//! It uses only `u32` and `f32`, so it needs no hardware for fp8 or for half precision. Each unit
//! writes one vector of the output, or two for GGUF's blocks.

use burn_offload_core::storage::codec::minifloat::{F32_INFINITY, F32_NAN};
use burn_offload_core::storage::codec::{Code, Minifloat, lossless};
use cubecl::prelude::*;

use super::blocks::read_blocks;
use super::rotated::read_rotated;
use super::{Buffer, cubecl, lane_of, set_lane};
use crate::recipe::{Cut, Input, Lie, Recipe, Scales};

const ESCAPE: u32 = lossless::ESCAPE as u32;
const SPAN: u32 = lossless::SPAN as u32;

#[derive(CubeLaunch, CubeType)]
pub(super) struct Geometry {
    vectors: u32,
    elements: u32,
    width: u32,
    vectors_in_a_row: u32,
    grid_width: u32,
    block_height: u32,
    block_width: u32,
    grid_columns: u32,
}

/// Where the sections after the first begin, in words.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Sections {
    scales: u32,
    codes: u32,
    index: u32,
    escapes: u32,
    min_exponent: u32,
}

/// `stored_vectors` is the same memory as `stored`. `points` are those of its codebook, if it has one.
#[cube(launch, launch_unchecked)]
pub(super) fn expand<N: Size>(
    stored: &Buffer<u32>,
    stored_vectors: &Buffer<Vector<u32, N>>,
    points: &Buffer<u32>,
    output: &mut Buffer<Vector<u32, N>>,
    geometry: &Geometry,
    sections: &Sections,
    #[comptime] recipe: Recipe,
) {
    let lanes = comptime!(recipe.lanes());
    let vectors = comptime!(recipe.vectors_of_a_unit());
    let mut position = ABSOLUTE_POS as u32;
    if comptime!(vectors == 2) {
        // Two units take turns in a run of four vectors, so each store fills sectors of 32 bytes.
        position = position / 2 * 4 + position % 2;
    }
    if position >= geometry.vectors {
        terminate!();
    }
    let mut first = position * lanes;
    if comptime!(recipe.is_padded) {
        let row = position / geometry.vectors_in_a_row;
        let column = (position - row * geometry.vectors_in_a_row) * lanes;
        if column >= geometry.width {
            terminate!();
        }
        first = row * geometry.width + column;
    }

    let mut values = Array::<u32>::new(comptime!((vectors * lanes) as usize));
    read_values(stored, stored_vectors, points, first, geometry, sections, &mut values, recipe);
    #[unroll]
    for turn in 0..vectors {
        let mut vector = Vector::<u32, N>::empty();
        let start = (turn * lanes) as usize;
        #[unroll]
        for word in 0..4usize {
            if comptime!(recipe.output.is_some()) {
                let (low, high) = (values[start + 2 * word], values[start + 2 * word + 1]);
                set_lane(&mut vector, word, narrow(low, recipe) | (narrow(high, recipe) << 16));
            } else {
                set_lane(&mut vector, word, values[start + word]);
            }
        }
        output[(position + 2 * turn) as usize] = vector;
    }
}

/// Fills `values` with the bits of the floats that one unit takes, from the element `first` on.
#[cube]
#[allow(clippy::too_many_arguments)]
pub(super) fn read_values<N: Size>(
    stored: &Buffer<u32>,
    stored_vectors: &Buffer<Vector<u32, N>>,
    points: &Buffer<u32>,
    first: u32,
    geometry: &Geometry,
    sections: &Sections,
    values: &mut Array<u32>,
    #[comptime] recipe: Recipe,
) {
    let lanes = comptime!(recipe.lanes());
    match comptime!(recipe.input) {
        Input::Cast(code) => read_cast(stored, first, values, code, recipe),
        Input::Rotated(group) => read_rotated(stored_vectors, first, values, group, lanes),
        Input::Lossless => read_lossless(stored, first, sections, values, recipe),
        Input::Blocks(kind) => read_blocks(stored, points, first, values, kind, lanes),
    }
    if comptime!(recipe.scales.is_some()) {
        scale(stored, stored_vectors, first, geometry, sections, values, recipe);
    }
}

/// Fills `fields` with a vector's worth of `bits`-bit numbers from the section at word `start`.
#[cube]
fn read_fields(
    stored: &Buffer<u32>,
    start: u32,
    first: u32,
    fields: &mut Array<u32>,
    #[comptime] bits: u32,
    #[comptime] recipe: Recipe,
) {
    let in_a_word = comptime!(32 / bits);
    let taken = comptime!(Ord::min(in_a_word, recipe.lanes()));
    let (at, shift) = (start + first / in_a_word, (first % in_a_word) * bits);
    #[unroll]
    for index in 0..comptime!(recipe.lanes() / taken) {
        let mut word = stored[(at + index) as usize];
        if comptime!(!recipe.is_aligned) {
            // Two shifts, as one by all 32 bits is undefined.
            word = (word >> shift) | ((stored[(at + index + 1) as usize] << 1) << (31 - shift));
        } else if comptime!(taken < in_a_word) {
            word >>= shift;
        }
        #[unroll]
        for field in 0..taken {
            fields[(index * taken + field) as usize] =
                (word >> (field * bits)) & comptime!((1u32 << bits) - 1);
        }
    }
}

#[cube]
fn read_cast(
    stored: &Buffer<u32>,
    first: u32,
    values: &mut Array<u32>,
    #[comptime] code: Code,
    #[comptime] recipe: Recipe,
) {
    read_fields(stored, 0u32, first, values, comptime!(code.bits() as u32), recipe);
    #[unroll]
    for lane in 0..comptime!(recipe.lanes() as usize) {
        values[lane] = match comptime!(code) {
            Code::Float(float) => widen(values[lane], float),
            Code::Int { bits, .. } => widen_int(values[lane], bits),
        };
    }
}

#[cube]
fn read_lossless(
    stored: &Buffer<u32>,
    first: u32,
    sections: &Sections,
    values: &mut Array<u32>,
    #[comptime] recipe: Recipe,
) {
    let mut codes = Array::<u32>::new(comptime!(recipe.lanes() as usize));
    read_fields(stored, 0u32, first, values, 8u32, recipe);
    read_fields(stored, sections.codes, first, &mut codes, 4u32, recipe);
    #[unroll]
    for lane in 0..comptime!(recipe.lanes()) {
        let (fraction, code) = (values[lane as usize], codes[lane as usize]);
        let mut exponent = code + sections.min_exponent;
        if code == ESCAPE {
            exponent = escaped_exponent(stored, first + lane, sections);
        }
        values[lane as usize] =
            ((fraction & 0x80) << 24) | (exponent << 23) | ((fraction & 0x7f) << 16);
    }
}

/// A binary search among the escapes of the element's span.
#[cube]
fn escaped_exponent(stored: &Buffer<u32>, element: u32, sections: &Sections) -> u32 {
    let entry = (sections.index + element / SPAN) as usize;
    let mut low = stored[entry];
    let mut high = stored[entry + 1];
    while low < high {
        let middle = low + (high - low) / 2;
        if stored[(sections.escapes + middle) as usize] >> 8 < element % SPAN {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    stored[(sections.escapes + low) as usize] & 0xff
}

#[cube]
fn scale<N: Size>(
    stored: &Buffer<u32>,
    stored_vectors: &Buffer<Vector<u32, N>>,
    first: u32,
    geometry: &Geometry,
    sections: &Sections,
    values: &mut Array<u32>,
    #[comptime] recipe: Recipe,
) {
    let scales = comptime!(recipe.scales.expect("the caller has checked"));
    let start = sections.scales + scale_index(first, geometry, scales);
    #[unroll]
    for quad in 0..comptime!(recipe.lanes() / 4) {
        let mut factors = Vector::<u32, N>::empty();
        match comptime!(scales.lie) {
            Lie::Shared => factors = Vector::new(stored[start as usize]),
            Lie::Consecutive => factors = stored_vectors[(start / 4 + quad) as usize],
            Lie::Scattered =>
            {
                #[unroll]
                for lane in 0..4u32 {
                    let element = u32::min(first + 4 * quad + lane, geometry.elements - 1);
                    let at = sections.scales + scale_index(element, geometry, scales);
                    set_lane(&mut factors, comptime!(lane as usize), stored[at as usize]);
                }
            }
        }
        #[unroll]
        for lane in 0..4u32 {
            let at = (4 * quad + lane) as usize;
            let product = f32::reinterpret(values[at])
                * f32::reinterpret(lane_of::<u32, N>(factors, comptime!(lane as usize)));
            values[at] = u32::reinterpret(product);
        }
    }
}

#[cube]
fn scale_index(element: u32, geometry: &Geometry, #[comptime] scales: Scales) -> u32 {
    let row = element / geometry.grid_width;
    let column = element - row * geometry.grid_width;
    block_of(row, geometry.block_height, comptime!(scales.rows)) * geometry.grid_columns
        + block_of(column, geometry.block_width, comptime!(scales.columns))
}

#[cube]
fn block_of(index: u32, block: u32, #[comptime] cut: Cut) -> u32 {
    match cut {
        Cut::Nowhere => 0u32.runtime(),
        Cut::Everywhere => index,
        Cut::InBlocks => index / block,
    }
}

/// The bits of the `f32` that a code stands for.
#[cube]
pub(super) fn widen(code: u32, #[comptime] float: Minifloat) -> u32 {
    if comptime!(float == Minifloat::BF16) {
        code << 16
    } else {
        let magnitude = code & comptime!(float.magnitude_mask());
        let normal = (magnitude << comptime!(float.dropped_bits())) + comptime!(float.rebias());
        let subnormal =
            f32::reinterpret(normal + (1u32 << 23)) - comptime!(f32::from_bits(float.min_normal()));
        let is_subnormal = magnitude < comptime!(1u32 << float.mantissa_bits);
        let mut unsigned = select(is_subnormal, u32::reinterpret(subnormal), normal);
        unsigned = select(magnitude > comptime!(float.largest), F32_NAN, unsigned);
        if comptime!(float.has_infinity) {
            unsigned = select(magnitude == comptime!(float.largest + 1), F32_INFINITY, unsigned);
        }
        unsigned | ((code >> comptime!(float.bits - 1)) << 31)
    }
}

#[cube]
fn widen_int(code: u32, #[comptime] bits: u32) -> u32 {
    let sign = comptime!(1u32 << (bits - 1));
    u32::reinterpret(f32::cast_from(code ^ sign) - comptime!(sign as f32))
}

/// Rounds the bits of an `f32` to the output's type: to nearest, ties to even.
#[cube]
fn narrow(bits: u32, #[comptime] recipe: Recipe) -> u32 {
    let float = comptime!(recipe.output.unwrap_or(Minifloat::BF16));
    if comptime!(float == Minifloat::BF16 && recipe.gives_bf16()) {
        bits >> 16
    } else if comptime!(float == Minifloat::BF16) {
        // It has the exponents of f32, so a carry out of the mantissa is right as it is.
        let rounded = bits + 0x7fff + ((bits >> 16) & 1);
        select((bits & 0x7fff_ffff) > F32_INFINITY, F32_NAN, rounded) >> 16
    } else {
        let dropped = comptime!(float.dropped_bits());
        let size = bits & 0x7fff_ffff;
        let half_or_less = comptime!((1u32 << (dropped - 1)) - 1) + ((size >> dropped) & 1);
        let normal = (size + half_or_less - comptime!(float.rebias())) >> dropped;
        let rounder = comptime!(float.subnormal_rounder());
        let sum = f32::reinterpret(size) + comptime!(f32::from_bits(rounder));
        let is_subnormal = size < comptime!(float.min_normal());
        let rounded = select(is_subnormal, u32::reinterpret(sum) - rounder, normal);
        let rounded = u32::min(rounded, comptime!(float.largest + 1));
        select(size > F32_INFINITY, comptime!(float.magnitude_mask()), rounded)
            | ((bits >> 31) << 15)
    }
}
