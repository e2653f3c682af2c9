//! Launches `shared_expert.cu`.

use burn_offload_core::tensor::{DType, Shape};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{COMMON, ELEMENT, Launch, Program, any_element_type};
use super::rms_norm::threads_for_a_row;
use super::{Buffer, Described, Output, Tensor};
use crate::Spec;
use crate::op::{are_floats, has_padded_rows};

pub(super) static PROGRAM: Program =
    Program::new("add_shared_expert", &[COMMON, ELEMENT, include_str!("shared_expert.cu")]);

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    width: i64,
    routed_stride: i64,
    shared_stride: i64,
    input_stride: i64,
    gate_stride: i64,
    output_stride: i64,
}

#[derive(Clone, Debug)]
pub(crate) struct SharedExpert(Shape);

impl SharedExpert {
    pub fn new(input: &Spec) -> Option<Self> {
        (are_floats([input]) && has_padded_rows(&input.shape)).then(|| Self(input.shape.clone()))
    }

    pub fn launch<B: Buffer>(
        &self,
        mut inputs: impl Iterator<Item = Tensor<B>>,
        output: &Tensor<B>,
    ) {
        let mut next = || inputs.next().expect("there are four");
        let ([routed, shared, input], gate) =
            ([(); 3].map(|()| next().as_matrix(self.name())), next());
        B::launch(Launch {
            program: &PROGRAM,
            defines: any_element_type(input.dtype).into(),
            blocks: input.shape[0],
            threads: threads_for_a_row(input.shape[1]),
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &[&routed, &shared, &input, &gate, output].map(|it| &it.buffer),
            problem: cast_slice(&[Problem {
                width: input.shape[1] as i64,
                routed_stride: routed.strides[0] as i64,
                shared_stride: shared.strides[0] as i64,
                input_stride: input.strides[0] as i64,
                gate_stride: gate.strides[0] as i64,
                output_stride: output.strides[0] as i64,
            }]),
        });
    }
}

impl Described for SharedExpert {
    fn name(&self) -> &'static str {
        PROGRAM.entry_point
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        vec![Output::padded(self.0.clone(), dtype)]
    }
}
