//! Launches `gate.cu`.

use burn_offload_core::tensor::{DType, Shape};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{COMMON, ELEMENT, Launch, Program, any_element_type};
use super::{Buffer, Described, Output, Tensor};
use crate::op::{are_floats, fits_an_int, has_padded_rows};
use crate::{Activation, Spec};

pub(super) static PROGRAM: Program =
    Program::new("apply_gate", &[COMMON, ELEMENT, ACTIVATION, include_str!("gate.cu")]);
pub(super) const ACTIVATION: &str = include_str!("activation.cuh");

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
pub(crate) struct Gate {
    shape: Shape,
    blocks: usize,
    activation: Activation,
}

impl Activation {
    /// The parameters of `activation.cuh`.
    pub(super) fn defines(self) -> [(&'static str, usize); 3] {
        let (number, [slope, limit]) = match self {
            Self::Silu => (0, [0; 2]),
            Self::Gelu => (1, [0; 2]),
            Self::Sigmoid => (2, [0; 2]),
            Self::ClampedSilu { slope, limit } => {
                (3, [slope, limit].map(|it| it.to_bits() as usize))
            }
        };
        [("ACTIVATION", number), ("GATE_SLOPE", slope), ("GATE_LIMIT", limit)]
    }
}

impl Gate {
    pub fn new(input: &Spec, activation: Activation) -> Option<Self> {
        (are_floats([input]) && has_padded_rows(&input.shape)).then_some(())?;
        let width = *input.shape.last()?;
        let blocks = input.shape.num_elements() / width * width.div_ceil(BLOCK_WIDTH);
        fits_an_int(blocks).then(|| Self { shape: input.shape.clone(), blocks, activation })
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
            defines: [&any_element_type(gate.dtype)[..], &self.activation.defines()].concat(),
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

impl Described for Gate {
    fn name(&self) -> &'static str {
        PROGRAM.entry_point
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        vec![Output::padded(self.shape.clone(), dtype)]
    }
}
