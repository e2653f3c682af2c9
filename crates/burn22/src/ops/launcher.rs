//! How an op reaches its kernel. The ops that are shared with Burn 0.21 rely on these names.

use burn::backend::DispatchDevice;
pub(super) use burn::backend::DispatchTensor as FloatTensor;
use burn::tensor::{DType, Device, Tensor};
use burn_offload_core::tensor as core;
use burn_offload_kernels::{Op, Spec};

use crate::convert::to_core;
use crate::kernels::{self, Chosen, StoredOperand};

/// A kernel that has been chosen for an op.
pub(super) struct Call(Chosen, Device);

impl Call {
    /// Returns `None` if the portable form must run.
    pub fn of(device: &Device, op: impl FnOnce() -> Option<Op>) -> Option<Self> {
        Some(Self(Chosen::of(device, op)?, device.clone()))
    }

    pub fn reads_packed(&self) -> bool {
        self.0.reads_packed()
    }

    pub fn run<const N: usize>(self, operands: Vec<FloatTensor>) -> [FloatTensor; N] {
        self.run_over(operands, None).try_into().expect("the kernel has these outputs")
    }

    /// `stored` is the second operand, which `operands` then lacks.
    pub fn run_over(
        self,
        operands: Vec<FloatTensor>,
        stored: Option<StoredOperand>,
    ) -> Vec<FloatTensor> {
        let Self(kernel, device) = self;
        assert!(
            operands.iter().all(|it| it.autodiff == Default::default()),
            "`{}` would drop a gradient: its first operand must be on the autodiff device too",
            kernel.name()
        );
        kernels::count(&device, kernel.name());
        kernel.run(operands, stored)
    }
}

pub(super) fn is_flex(device: &Device) -> bool {
    matches!(device.clone().without_autodiff().as_dispatch(), DispatchDevice::Flex(_))
}

/// `val()` merges a weight's adapter into the tensor that it gives.
pub(super) fn has_adapter(_: &Tensor<2>) -> bool {
    false
}

pub(super) fn product(x: Tensor<2>, weight: Tensor<2>) -> Tensor<2> {
    x.matmul(weight)
}

/// Returns `None` for a type that no kernel takes.
pub(super) fn float_type(dtype: DType) -> Option<core::DType> {
    to_core(dtype).filter(|_| matches!(dtype, DType::F32 | DType::BF16 | DType::F16))
}

/// Returns `None` also for a tensor that may need a gradient.
pub(super) fn spec<const D: usize>(tensor: &Tensor<D>) -> Option<Spec> {
    let dtype = float_type(tensor.dtype()).filter(|_| !tensor.device().is_autodiff())?;
    Some(Spec { shape: tensor.dims().into(), dtype })
}

/// The same for an operand that may be absent.
pub(super) fn optional_spec<const D: usize>(tensor: &Option<Tensor<D>>) -> Option<Option<Spec>> {
    tensor.as_ref().map_or(Some(None), |it| spec(it).map(Some))
}

pub(super) fn unwrap<const D: usize>(tensor: Tensor<D>) -> FloatTensor {
    tensor.into_dispatch()
}

pub(super) fn wrap<const D: usize>(tensor: FloatTensor) -> Tensor<D> {
    Tensor::from_dispatch(tensor)
}
