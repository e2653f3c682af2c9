//! Without the `cuda` feature, no op has a CUDA kernel.

use burn_backend::tensor::{BoolTensor, FloatTensor};
use burn_backend::{Backend, DType, Shape, TensorMetadata};
use burn_offload_kernels::{Card, Kernel};

use super::{StoredOperand, Value};

#[derive(Clone, Debug)]
pub(crate) enum Direct {}

impl Direct {
    pub fn of<B: Backend>(inner: FloatTensor<B>) -> Result<Self, FloatTensor<B>> {
        Err(inner)
    }

    pub fn into_inner<B: Backend>(self) -> FloatTensor<B> {
        match self {}
    }

    pub fn device<B: Backend>(&self) -> B::Device {
        match *self {}
    }
}

impl TensorMetadata for Direct {
    fn dtype(&self) -> DType {
        match *self {}
    }

    fn shape(&self) -> Shape {
        match *self {}
    }
}

pub(super) fn is_cuda<B: Backend>(_: &B::Device) -> bool {
    false
}

pub(super) fn card<B: Backend>(_: &B::Device) -> Option<Card> {
    None
}

pub(crate) fn are_burns_matmuls_faster_unfused<B: Backend>(_: &B::Device) -> bool {
    false
}

pub(crate) fn may_differ_from_burn<B: Backend>(_: &B::Device) -> bool {
    false
}

pub(crate) fn run<B: Backend>(
    _: Kernel,
    _: Vec<Value<B>>,
    _: Option<BoolTensor<B>>,
    _: Option<StoredOperand>,
) -> Vec<Value<B>> {
    unreachable!("no kernel is chosen without a card")
}
