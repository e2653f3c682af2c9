//! Without the `cuda` feature, no op has a CUDA kernel.

use burn_backend::Backend;
use burn_backend::tensor::{BoolTensor, FloatTensor};
use burn_offload_kernels::{Card, Kernel};

use super::StoredOperand;

pub(super) fn is_cuda<B: Backend>(_: &B::Device) -> bool {
    false
}

pub(super) fn card<B: Backend>(_: &B::Device) -> Option<Card> {
    None
}

pub(crate) fn are_burns_matmuls_faster_unfused<B: Backend>(_: &B::Device) -> bool {
    false
}

pub(crate) fn run<B: Backend>(
    _: Kernel,
    _: Vec<FloatTensor<B>>,
    _: Option<BoolTensor<B>>,
    _: Option<StoredOperand>,
) -> Vec<FloatTensor<B>> {
    unreachable!("no kernel is chosen without a card")
}
