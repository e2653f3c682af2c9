//! Without the `cuda` feature, no op has a kernel of ours.

use std::collections::BTreeMap;

use burn_backend::Backend;
use burn_backend::tensor::{BoolTensor, FloatTensor};
use burn_offload_kernels::Op;

use super::Kernels;

pub(crate) fn set_choice<B: Backend>(_: &B::Device, _: Kernels) {}

pub(crate) fn launches<B: Backend>(_: &B::Device) -> BTreeMap<String, u64> {
    BTreeMap::new()
}

pub(crate) fn are_burns_matmuls_faster_unfused<B: Backend>(_: &B::Device) -> bool {
    false
}

pub(crate) enum Call {}

impl Call {
    pub fn of<B: Backend>(_: &B::Device, _: impl FnOnce() -> Op) -> Option<Self> {
        None
    }

    pub fn run<B: Backend>(
        self,
        _: Vec<FloatTensor<B>>,
        _: Option<BoolTensor<B>>,
    ) -> FloatTensor<B> {
        match self {}
    }
}
