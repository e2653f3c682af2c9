//! Launches `layer_norm.cu`.

use burn_offload_core::tensor::{DType, Shape};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{COMMON, Launch, Program, element_type};
use super::tensor::CHUNK;
use super::{Buffer, Described, Output, Tensor};
use crate::LayerNormOp;
use crate::op::{are_half_precision, fits_an_int};

pub(super) static PROGRAM: Program =
    Program::new(LayerNorm::NAME, &[COMMON, include_str!("layer_norm.cu")]);

/// A thread holds at most this many values of its row.
const THREAD_VALUES: usize = 4 * CHUNK;
const MAX_THREADS: usize = 1024;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    input_stride: i64,
    output_stride: i64,
    epsilon: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct LayerNorm {
    shape: Shape,
    epsilon: f64,
}

impl LayerNorm {
    const NAME: &str = "layer_norm";

    pub fn new(LayerNormOp { input, gain, bias, epsilon }: &LayerNormOp) -> Option<Self> {
        let width = *input.shape.last()?;
        let is_covered = are_half_precision([input, gain].into_iter().chain(bias))
            && [gain].into_iter().chain(bias).all(|it| *it.shape == [width])
            && width.is_multiple_of(CHUNK)
            && width <= THREAD_VALUES * MAX_THREADS
            && fits_an_int(input.shape.num_elements() / width);
        is_covered.then(|| Self { shape: input.shape.clone(), epsilon: *epsilon })
    }

    pub fn launch<B: Buffer>(&self, inputs: impl Iterator<Item = Tensor<B>>, output: &Tensor<B>) {
        let inputs = Vec::from_iter(inputs.map(|it| it.as_matrix(Self::NAME)));
        let (input, gain, bias) = (&inputs[0], &inputs[1], inputs.get(2));
        let (output, width) = (output.as_matrix(Self::NAME), input.shape[1]);
        let threads = width.div_ceil(THREAD_VALUES).next_multiple_of(32);
        B::launch(Launch {
            program: &PROGRAM,
            defines: vec![
                ("WIDTH", width),
                ("THREADS", threads),
                ("HAS_BIAS", bias.is_some().into()),
                element_type(input.dtype),
            ],
            blocks: input.shape[0],
            threads,
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &[input, gain, bias.unwrap_or(gain), &output].map(|it| &it.buffer),
            problem: cast_slice(&[Problem {
                input_stride: input.strides[0] as i64,
                output_stride: output.strides[0] as i64,
                epsilon: self.epsilon,
            }]),
        });
    }
}

impl Described for LayerNorm {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        vec![Output::padded(self.shape.clone(), dtype)]
    }
}
