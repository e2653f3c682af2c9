//! Undoes the rotation of `storage::codec::hadamard` for one vector of the output.
//!
//! Write the places of an input and an output within their group in base 4. The input counts
//! negatively once for each digit in which the two add up to 3.

use cubecl::prelude::*;

use super::{Buffer, cubecl, lane_of};

/// Gives the bits of `lanes` values in `f32`, from element `first` on.
#[cube]
pub(super) fn read_rotated<N: Size>(
    stored: &Buffer<Vector<u32, N>>,
    first: u32,
    values: &mut Array<u32>,
    #[comptime] group: u32,
    #[comptime] lanes: u32,
) {
    // The upper digits choose a run of 16 codes. The runs are added up two codes at a time, in the
    // halves of a word. To keep those positive, a code counts as 128 + code, or as 127 - code.
    let runs = comptime!(group / 16);
    let own = first / 16 % runs;
    let mut pairs = Array::<u32>::new(8usize);
    #[unroll]
    for pair in 0..8usize {
        pairs[pair] = 0u32;
    }
    let mut bias = 0u32;
    for run in 0..runs {
        let threes = (own ^ run) & ((own ^ run) >> 1);
        let is_negative = (threes ^ (threes >> 2) ^ (threes >> 4)) & 1;
        let codes = stored[(first / 16 - own + run) as usize];
        bias += 128 - is_negative;
        #[unroll]
        for word in 0..4usize {
            let biased =
                lane_of::<u32, N>(codes, word) ^ (0x8080_8080u32 - is_negative * 0x0101_0101);
            pairs[2 * word] += biased & 0x00ff_00ff;
            pairs[2 * word + 1] += (biased >> 8) & 0x00ff_00ff;
        }
    }

    #[unroll]
    for quad in 0..comptime!(lanes / 4) {
        let negative_word = 3 - (first / 4 + quad) % 4;
        let mut sums = Array::<f32>::new(4usize);
        #[unroll]
        for byte in 0..4u32 {
            let mut sum = 0.0f32;
            #[unroll]
            for word in 0..4u32 {
                let half = (pairs[(2 * word + byte % 2) as usize] >> (byte / 2 * 16)) & 0xffff;
                let value = f32::cast_from(half) - f32::cast_from(bias);
                sum += select(negative_word == word, -value, value);
            }
            sums[byte as usize] = sum;
        }
        let total = sums[0] + sums[1] + sums[2] + sums[3];
        #[unroll]
        for byte in 0..4u32 {
            let value = total - 2.0f32 * sums[(3 - byte) as usize];
            values[(4 * quad + byte) as usize] =
                u32::reinterpret(value * comptime!((group as f32).sqrt().recip()));
        }
    }
}
