//! Launches `swiglu.cu`.

use burn_offload_core::tensor::{DType, Shape};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{COMMON, ELEMENT, Launch, Program, any_element_type};
use super::{Buffer, Described, Output, Tensor};
use crate::Spec;
use crate::op::{are_floats, fits_an_int, has_padded_rows};

pub(super) static PROGRAM: Program =
    Program::new("swiglu", &[COMMON, ELEMENT, include_str!("swiglu.cu")]);

const THREADS: usize = 256;
const BLOCK_WIDTH: usize = 4 * THREADS;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    width: i64,
    block_width: i64,
    gate_stride: i64,
    up_stride: i64,
    output_stride: i64,
}

#[derive(Clone, Debug)]
pub(crate) struct SwiGlu {
    shape: Shape,
    blocks: usize,
}

impl SwiGlu {
    pub fn new(input: &Spec) -> Option<Self> {
        (are_floats([input]) && has_padded_rows(&input.shape)).then_some(())?;
        let width = *input.shape.last()?;
        let blocks = input.shape.num_elements() / width * width.div_ceil(BLOCK_WIDTH);
        fits_an_int(blocks).then(|| Self { shape: input.shape.clone(), blocks })
    }

    pub fn launch<B: Buffer>(
        &self,
        mut inputs: impl Iterator<Item = Tensor<B>>,
        output: &Tensor<B>,
    ) {
        let [gate, up] = [(); 2].map(|()| inputs.next().expect("there are two"));
        let [gate, up, output] = [&gate, &up, output].map(|it| it.as_matrix(self.name()));
        B::launch(Launch {
            program: &PROGRAM,
            defines: any_element_type(gate.dtype).into(),
            blocks: self.blocks,
            threads: THREADS,
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &[&gate.buffer, &up.buffer, &output.buffer],
            problem: cast_slice(&[Problem {
                width: gate.shape[1] as i64,
                block_width: BLOCK_WIDTH as i64,
                gate_stride: gate.strides[0] as i64,
                up_stride: up.strides[0] as i64,
                output_stride: output.strides[0] as i64,
            }]),
        });
    }
}

impl Described for SwiGlu {
    fn name(&self) -> &'static str {
        PROGRAM.entry_point
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        vec![Output::padded(self.shape.clone(), dtype)]
    }
}
