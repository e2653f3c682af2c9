//! Launches `linear_narrow.cu`.

use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{AMPERE, COMMON, ELEMENT, Launch, Program, any_element_type};
use super::{Buffer, Tensor};

pub(super) static PROGRAM: Program =
    Program::new("linear_narrow", &[COMMON, AMPERE, ELEMENT, include_str!("linear_narrow.cu")]);

const TILE: usize = 32;
const WARPS: usize = 8;
const LINE_BYTES: usize = 128;
/// Each tile of columns reads the input again, so wider outputs go to the general kernels.
const MAX_COLUMNS: usize = 2 * TILE;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    rows: i64,
    columns: i64,
    k: i64,
    input_stride: i64,
    weight_stride: i64,
    output_stride: i64,
    scale: f64,
}

pub(super) fn covers<B>(weight: &Tensor<B>) -> bool {
    matches!(*weight.shape, [.., k, ..=MAX_COLUMNS]
        if (k * weight.dtype.size()).is_multiple_of(LINE_BYTES))
}

pub(super) fn launch<B: Buffer>([input, weight]: [&Tensor<B>; 2], scale: f64, output: &Tensor<B>) {
    let [input, output] = [input, output].map(|it| it.as_matrix(PROGRAM.entry_point));
    let weight = weight.as_stored_matrix(true, PROGRAM.entry_point);
    let (rows, columns) = (input.shape[0], weight.shape[0]);
    B::launch(Launch {
        program: &PROGRAM,
        defines: [any_element_type(input.dtype), [("TILE", TILE), ("WARPS", WARPS)]].concat(),
        blocks: rows.div_ceil(TILE) * columns.div_ceil(TILE),
        threads: 32 * WARPS,
        shared_bytes: 0,
        maps: Vec::new(),
        buffers: &[&input.buffer, &weight.buffer, &output.buffer],
        problem: cast_slice(&[Problem {
            rows: rows as i64,
            columns: columns as i64,
            k: input.shape[1] as i64,
            input_stride: input.strides[0] as i64,
            weight_stride: weight.strides[0] as i64,
            output_stride: output.strides[0] as i64,
            scale,
        }]),
    });
}
