//! A few rows times a weight as it is stored, on every core of the CPU.
//!
//! Each value is decoded into the L1 cache and used there, so nothing is expanded in memory. Sums
//! run in a fixed order and use no fused multiply-add, so every processor gives the same bits.

use std::hint::black_box;

use burn_offload_core::storage::codec::{Cast, Code, Codec};
use burn_offload_core::tensor::DType;
use multiversion::multiversion;
use rayon::prelude::*;

use crate::{LinearOp, WeightLayout};

/// The kernel's name in reports.
pub const MATVEC: &str = "matvec";
/// With more rows, it is faster to expand the weight and run a matmul.
pub const MAX_ROWS: usize = 32;
/// A task takes about this many weights, where each stored row belongs to one output.
const TASK_WEIGHTS: usize = 1 << 17;
/// Otherwise it takes this many outputs, which are whole blocks of any type.
const TASK_COLUMNS: usize = 256;
/// The sums that a dot product keeps apart, which are enough to fill the widest vector units.
const LANES: usize = 64;
/// The floats in a cache line.
const LINE: usize = 16;

/// Whether [`matvec`] should run this op.
pub fn covers(op: &LinearOp) -> bool {
    op.few_rows(MAX_ROWS).is_some()
}

/// `input × weight`, with both the input and the result in rows. The layout must be readable.
pub fn matvec(input: &[f32], stored: &[u8], layout: &WeightLayout) -> Vec<f32> {
    let [inputs, outputs] = layout.shape;
    let (rows, mut room) = (input.len() / inputs, Vec::new());
    let copy = aligned(&mut room, input.len());
    copy.copy_from_slice(input);
    let input = &*copy;
    let task_outputs =
        if layout.runs_along_inputs() { TASK_WEIGHTS.div_ceil(inputs) } else { TASK_COLUMNS };
    let task = |first: usize| {
        let own = layout.narrowed(first..outputs.min(first + task_outputs));
        let mut sums = vec![0.0; rows * own.shape[1]];
        multiply(input, stored, &own, &mut sums);
        sums
    };
    let parts: Vec<_> = (0..outputs).into_par_iter().step_by(task_outputs).map(task).collect();
    let mut output = Vec::with_capacity(rows * outputs);
    for row in 0..rows {
        for part in &parts {
            output.extend(&part[row * part.len() / rows..][..part.len() / rows]);
        }
    }
    output
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2"))]
fn multiply(input: &[f32], stored: &[u8], layout: &WeightLayout, sums: &mut [f32]) {
    let ([inputs, outputs], mut room) = (layout.shape, Vec::new());
    let values = aligned(&mut room, layout.width());
    for stored_row in 0..inputs * outputs / values.len() {
        decode(stored, layout, layout.first + stored_row * layout.pitch(), values);
        for (input, sums) in input.chunks_exact(inputs).zip(sums.chunks_exact_mut(outputs)) {
            if layout.runs_along_inputs() {
                sums[stored_row] = dot(input, values);
                continue;
            }
            let factor = input[stored_row];
            for (sum, value) in sums.iter_mut().zip(&*values) {
                *sum += factor * value;
            }
        }
    }
}

/// Zeros that start a cache line, as a vector that straddles two takes twice as long to move.
fn aligned(room: &mut Vec<f32>, len: usize) -> &mut [f32] {
    room.resize(len + LINE, 0.0);
    let skipped = room.as_ptr().align_offset(4 * LINE).min(LINE);
    &mut room[skipped..][..len]
}

fn decode(stored: &[u8], layout: &WeightLayout, first: usize, values: &mut [f32]) {
    let cast =
        |code| Codec::Cast(Cast { code, grid: None, elements: stored.len() / 2, rotation: None });
    match (layout.codec, layout.dtype) {
        (Some(codec), _) => codec.decode(stored, first, values),
        (None, DType::BF16) => cast(Code::BF16).decode(stored, first, values),
        (None, DType::F16) => cast(Code::F16).decode(stored, first, values),
        (None, _) => {
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
            bytes.copy_from_slice(&stored[4 * first..][..bytes.len()]);
        }
    }
}

#[inline(always)]
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_rest), (right, right_rest)) =
        (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            sums[lane] += left[lane] * right[lane];
        }
    }
    // Hidden from the compiler, the rest cannot push the sums above out of their registers.
    let mut sums = black_box(sums);
    for (lane, (left, right)) in left_rest.iter().zip(right_rest).enumerate() {
        sums[lane] += left * right;
    }
    let quarter = halve::<16>(&halve::<32>(&sums));
    halve::<1>(&halve::<2>(&halve::<4>(&halve::<8>(&quarter))))[0]
}

/// Adds the second `N` values to the first.
#[inline(always)]
fn halve<const N: usize>(sums: &[f32]) -> [f32; N] {
    let mut half = [0.0; N];
    for lane in 0..N {
        half[lane] = sums[lane] + sums[lane + N];
    }
    half
}
