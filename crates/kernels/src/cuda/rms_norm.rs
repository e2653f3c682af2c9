//! Launches `rms_norm.cu`.

use burn_offload_core::tensor::DType;
use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{COMMON, ELEMENT, Launch, Program, any_element_type};
use super::{Buffer, Described, Output, Tensor};
use crate::RmsNormOp;
use crate::op::{are_floats, has_padded_rows};

pub(super) static PROGRAM: Program =
    Program::new("rms_norm", &[COMMON, ELEMENT, include_str!("rms_norm.cu")]);

const THREAD_VALUES: usize = 4;
const MAX_THREADS: usize = 1024;
const WARP: usize = 32;
/// Rows that need only a warp share a block, as blocks of one warp would leave the card half empty.
const NARROW_ROWS: usize = 8;

pub(super) fn threads_for_a_row(width: usize) -> usize {
    width.div_ceil(THREAD_VALUES).next_multiple_of(WARP).min(MAX_THREADS)
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    width: i64,
    rows: i64,
    input_stride: i64,
    addend_stride: i64,
    output_stride: i64,
    epsilon: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct RmsNorm(RmsNormOp);

impl RmsNorm {
    pub fn new(op: &RmsNormOp) -> Option<Self> {
        let is_covered = are_floats([&op.input, &op.gain].into_iter().chain(&op.addend))
            && has_padded_rows(&op.input.shape)
            && op.input.shape.ends_with(&op.gain.shape)
            && op.addend.iter().all(|it| it.shape == op.input.shape);
        is_covered.then(|| Self(op.clone()))
    }

    pub fn launch<B: Buffer>(
        &self,
        inputs: impl Iterator<Item = Tensor<B>>,
        outputs: &[Tensor<B>],
    ) {
        let inputs = Vec::from_iter(inputs.map(|it| it.as_matrix(self.name())));
        let (input, gain, addend) = (&inputs[0], &inputs[1], inputs.get(2).unwrap_or(&inputs[0]));
        let (output, width) = (outputs[0].as_matrix(self.name()), input.shape[1]);
        let has_addend = ("HAS_ADDEND", self.0.addend.is_some().into());
        let adds_one = ("ADDS_ONE", self.0.norm.adds_one.into());
        let (rows, row_threads) = (input.shape[0], threads_for_a_row(width));
        let block_rows = if row_threads == WARP { NARROW_ROWS } else { 1 };
        let is_narrow = ("IS_NARROW", (block_rows > 1).into());
        B::launch(Launch {
            program: &PROGRAM,
            defines: [&any_element_type(input.dtype)[..], &[has_addend, adds_one, is_narrow]]
                .concat(),
            blocks: rows.div_ceil(block_rows),
            threads: block_rows * row_threads,
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &[input, gain, addend, &output, outputs.get(1).unwrap_or(&output)]
                .map(|it| &it.buffer),
            problem: cast_slice(&[Problem {
                width: width as i64,
                rows: rows as i64,
                input_stride: input.strides[0] as i64,
                addend_stride: addend.strides[0] as i64,
                output_stride: output.strides[0] as i64,
                epsilon: self.0.norm.epsilon,
            }]),
        });
    }
}

impl Described for RmsNorm {
    fn name(&self) -> &'static str {
        PROGRAM.entry_point
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        let count = 1 + usize::from(self.0.addend.is_some());
        vec![Output::padded(self.0.input.shape.clone(), dtype); count]
    }
}
