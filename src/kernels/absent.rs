//! Without the `cuda` feature, no op has a kernel of ours.

use std::collections::BTreeMap;

use burn_backend::ops::{AttentionModuleOptions, ConvOptions};
use burn_backend::tensor::{BoolTensor, FloatTensor};
use burn_backend::{Backend, TensorMetadata};

use super::Kernels;

pub(crate) fn choose<B: Backend>(_: &B::Device, _: Kernels) {}

pub(crate) fn launches<B: Backend>(_: &B::Device) -> BTreeMap<String, u64> {
    BTreeMap::new()
}

pub(crate) fn are_burns_products_faster_unfused<B: Backend>(_: &B::Device) -> bool {
    false
}

pub(crate) enum Call {}

impl Call {
    pub fn linear<B: Backend, T: TensorMetadata>(
        _: &B::Device,
        _: [&T; 2],
        _: Option<&T>,
    ) -> Option<Self> {
        None
    }

    pub fn adapted_linear<B: Backend, T: TensorMetadata>(
        _: &B::Device,
        _: [&T; 4],
        _: Option<&T>,
        _: f64,
    ) -> Option<Self> {
        None
    }

    pub fn attention<B: Backend, T: TensorMetadata>(
        _: &B::Device,
        _: [&T; 3],
        _: Option<&BoolTensor<B>>,
        _: Option<&T>,
        _: &AttentionModuleOptions,
    ) -> Option<Self> {
        None
    }

    pub fn layer_norm<B: Backend, T: TensorMetadata>(
        _: &B::Device,
        _: [&T; 2],
        _: Option<&T>,
        _: f64,
    ) -> Option<Self> {
        None
    }

    pub fn conv2d<B: Backend, T: TensorMetadata>(
        _: &B::Device,
        _: [&T; 2],
        _: Option<&T>,
        _: &ConvOptions<2>,
    ) -> Option<Self> {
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
