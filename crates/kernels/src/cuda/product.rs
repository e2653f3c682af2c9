//! Launches `matvec.cu` or `experts_mma.cu`, which both read a weight as it is stored.

use bytemuck::{Pod, Zeroable, cast_slice};

use super::experts::Plan;
use super::gate::ACTIVATION;
use super::launch::{Launch, PLAN, any_element_type};
use super::weights::{Matrix, Product, UNIT, describe};
use super::{Buffer, Tensor};
use crate::{Activation, WeightLayout};

const SHARED: &str = include_str!("product.cuh");
pub(super) const MATVEC: Product = Product {
    entry_point: "matvec",
    files: &[PLAN, ACTIVATION, SHARED, include_str!("matvec.cu")],
};
pub(super) const EXPERTS_MMA: Product = Product {
    entry_point: "experts_mma",
    files: &[PLAN, ACTIVATION, SHARED, include_str!("experts_mma.cu")],
};

/// The rows and the outputs of a block of `experts_mma`.
pub(super) const MMA_TILE: usize = 128;
const MMA_THREADS: usize = 256;
/// Two stages of two tiles, and room to align them.
const MMA_SHARED_BYTES: usize = 4 * 2 * MMA_TILE * 64 + 1024;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    rows: i64,
    inputs: i64,
    outputs: i64,
    input_stride: i64,
    output_stride: i64,
    bias_stride: i64,
    matrix: Matrix,
    offset_in_slot: i64,
    round: i64,
    first_tile: i64,
    pairs_per_input: i64,
    plan: Plan,
}

/// Which rows a launch multiplies.
pub(super) enum Rows<'a, B> {
    All { bias: Option<&'a Tensor<B>> },
    Routed(Routed<'a, B>),
}

/// Some tiles of a plan, of which only those of `round` run.
pub(super) struct Routed<'a, B> {
    pub plan: (&'a B, Plan),
    pub tiles: std::ops::Range<usize>,
    pub tile_pairs: usize,
    pub round: usize,
    /// Where the matrix lies in each tile's slot. Without it, the weight is the one that is passed.
    pub offset_in_slot: Option<usize>,
    pub pairs_per_input: usize,
    /// Present if the output holds the gates of these values.
    pub activation: Option<Activation>,
    /// A row for each expert.
    pub biases: Option<&'a Tensor<B>>,
}

/// The input and the output must be matrices with aligned rows.
pub(super) fn launch<B: Buffer>(
    input: &Tensor<B>,
    (stored, layout): (&B, &WeightLayout),
    rows: Rows<B>,
    output: &Tensor<B>,
) {
    let ([inputs, outputs], (matrix, mut defines)) =
        (layout.shape, describe(layout, stored.offset()));
    let mut problem = Problem {
        rows: input.shape[0] as i64,
        inputs: inputs as i64,
        outputs: outputs as i64,
        input_stride: input.strides[0] as i64,
        output_stride: output.strides[0] as i64,
        matrix,
        ..Problem::zeroed()
    };
    let (mut activation, mut biases) = (None, None);
    let (extra, tiles, tile_rows, flags) = match &rows {
        Rows::All { bias } => {
            problem.bias_stride = bias.map_or(0, |it| it.strides[0] as i64);
            let rows = input.shape[0].next_power_of_two();
            (&bias.unwrap_or(input).buffer, 1, rows, [false, bias.is_some(), false])
        }
        Rows::Routed(it) => {
            problem.offset_in_slot = it.offset_in_slot.map_or(-1, |it| it as i64);
            [problem.round, problem.first_tile, problem.pairs_per_input] =
                [it.round, it.tiles.start, it.pairs_per_input].map(|it| it as i64);
            problem.plan = it.plan.1;
            (activation, biases) = (it.activation, it.biases);
            problem.bias_stride = biases.map_or(0, |it| it.strides[0] as i64);
            (
                it.plan.0,
                it.tiles.len(),
                it.tile_pairs,
                [true, biases.is_some(), activation.is_some()],
            )
        }
    };
    defines.extend(["IS_ROUTED", "HAS_BIAS", "IS_GATED"].into_iter().zip(flags.map(usize::from)));
    defines.extend(activation.unwrap_or_default().defines());
    defines.extend(any_element_type(input.dtype).into_iter().chain([("MAX_ROWS", tile_rows)]));

    let (product, block_outputs, threads, shared_bytes) = match layout.runs_along_inputs() {
        _ if tile_rows == MMA_TILE => (EXPERTS_MMA, MMA_TILE, MMA_THREADS, MMA_SHARED_BYTES),
        true => (MATVEC, 4, inputs.div_ceil(UNIT).next_multiple_of(32).min(128), 0),
        false => (MATVEC, 2 * UNIT, 256, 0),
    };
    let buffers = [&input.buffer, stored, extra, &output.buffer, &biases.unwrap_or(input).buffer];
    B::launch(Launch {
        program: product.program(layout.codec),
        defines,
        blocks: tiles * outputs.div_ceil(block_outputs),
        threads,
        shared_bytes,
        maps: Vec::new(),
        buffers: &buffers[..4 + usize::from(biases.is_some())],
        problem: cast_slice(&[problem]),
    });
}
