//! Launches `rotate_pairs.cu`.

use burn_offload_core::tensor::DType;
use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{COMMON, ELEMENT, Launch, Program, any_element_type};
use super::{Buffer, Described, Output, Tensor};
use crate::RotatePairsOp;
use crate::op::{are_floats, fits_an_int};

pub(super) static PROGRAM: Program =
    Program::new("rotate_pairs", &[COMMON, ELEMENT, include_str!("rotate_pairs.cu")]);

const WARPS: usize = 8;
/// A head lies in its warp's registers.
const MAX_HEAD_SIZE: usize = 1024;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    tokens: i64,
    heads: i64,
    input_stride: i64,
    table_stride: i64,
    output_stride: i64,
    epsilon: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct RotatePairs(RotatePairsOp);

impl RotatePairs {
    pub fn new(op: &RotatePairsOp) -> Option<Self> {
        let is_covered = are_floats([&op.input])
            && op.head_size <= MAX_HEAD_SIZE
            && fits_an_int(op.input.shape.num_elements() / op.head_size);
        is_covered.then(|| Self(op.clone()))
    }

    pub fn launch<B: Buffer>(&self, inputs: impl Iterator<Item = Tensor<B>>, output: &Tensor<B>) {
        let inputs = Vec::from_iter(inputs.map(|it| it.as_matrix(self.name())));
        let (input, table, gain) = (&inputs[0], &inputs[1], inputs.get(2).unwrap_or(&inputs[0]));
        let (output, RotatePairsOp { head_size, norm_epsilon, .. }) =
            (&output.as_matrix(self.name()), &self.0);
        let (tokens, heads) = (input.shape[0], input.shape[1] / head_size);
        let own_defines = [("HEAD_SIZE", *head_size), ("HAS_NORM", norm_epsilon.is_some().into())];
        let [input_stride, table_stride, output_stride] =
            [input, table, output].map(|it| it.strides[0] as i64 / 2);
        B::launch(Launch {
            program: &PROGRAM,
            defines: [any_element_type(input.dtype), own_defines].concat(),
            blocks: (tokens * heads).div_ceil(WARPS),
            threads: 32 * WARPS,
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &[input, table, gain, output].map(|it| &it.buffer),
            problem: cast_slice(&[Problem {
                tokens: tokens as i64,
                heads: heads as i64,
                input_stride,
                table_stride,
                output_stride,
                epsilon: norm_epsilon.unwrap_or(0.0),
            }]),
        });
    }
}

impl Described for RotatePairs {
    fn name(&self) -> &'static str {
        PROGRAM.entry_point
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        vec![Output::padded(self.0.input.shape.clone(), dtype)]
    }
}
