//! An RMS norm of rows in f32, with an optional addend. A cube takes one row.

use burn_offload_kernels::RmsNormOp;
use cubecl::prelude::*;

use super::{Buffer, Tensor, cubecl, shared_floats};

const UNITS: u32 = 256;
/// The units' sums are added in two stages of this many.
const GROUP: u32 = UNITS.isqrt();

/// Gives the norm, and then the sum if there is an addend.
pub(super) fn launch(op: &RmsNormOp, inputs: &[Tensor]) -> Vec<Tensor> {
    let (input, gain, addend) = (&inputs[0], &inputs[1], inputs.get(2));
    let (width, client) = (gain.len(), &input.client);
    let (rows, cube) = (input.len() / width, CubeDim::new_1d(UNITS));
    // No buffer may be bound twice for writing, so an unused sum needs one of its own.
    let [output, sum] = [input, addend.unwrap_or(gain)].map(Tensor::empty_like);
    rms_norm::launch(
        client,
        cubecl::calculate_cube_count_elemwise(client, rows * UNITS as usize, cube),
        cube,
        input.argument(),
        gain.argument(),
        addend.unwrap_or(input).argument(),
        output.argument(),
        sum.argument(),
        op.norm.epsilon as f32,
        f32::from(op.norm.adds_one),
        addend.is_some(),
    );
    [output].into_iter().chain(addend.map(|_| sum)).collect()
}

#[cube(launch)]
#[allow(clippy::too_many_arguments)]
fn rms_norm(
    input: &Buffer<f32>,
    gain: &Buffer<f32>,
    addend: &Buffer<f32>,
    output: &mut Buffer<f32>,
    sum: &mut Buffer<f32>,
    epsilon: f32,
    gain_offset: f32,
    #[comptime] has_addend: bool,
) {
    let (width, unit) = (gain.len(), UNIT_POS as usize);
    let first = CUBE_POS * width;
    let end = select(CUBE_POS < input.len() / width, width, 0usize);
    let mut squares = 0f32;
    for column in range_stepped(unit, end, UNITS as usize) {
        let x = value(input, addend, first + column, has_addend);
        squares += x * x;
    }
    let mut of_units = shared_floats(UNITS as usize);
    let mut of_groups = shared_floats(GROUP as usize);
    of_units[unit] = squares;
    sync_cube();
    if UNIT_POS < GROUP {
        let mut total = 0f32;
        for other in 0..GROUP {
            total += of_units[(other * GROUP) as usize + unit];
        }
        of_groups[unit] = total;
    }
    sync_cube();
    let mut total = 0f32;
    for group in 0..GROUP {
        total += of_groups[group as usize];
    }

    let rms = f32::sqrt(total / width as f32 + epsilon);
    for column in range_stepped(unit, end, UNITS as usize) {
        let x = value(input, addend, first + column, has_addend);
        output[first + column] = x / rms * (gain[column] + gain_offset);
        if has_addend {
            sum[first + column] = x;
        }
    }
}

#[cube]
fn value(
    input: &Buffer<f32>,
    addend: &Buffer<f32>,
    at: usize,
    #[comptime] has_addend: bool,
) -> f32 {
    if has_addend { input[at] + addend[at] } else { input[at] }
}
