//! The decorator: a backend that forwards every op, bringing offloaded operands in first.

mod adapted;
mod attention;
mod banks;
mod capture;
#[macro_use]
mod conv;
mod explicit;
mod few_rows;
mod lazy;
mod lease;
mod lookup;
mod matmul;
mod norm;
mod operands;
#[deny(clippy::missing_trait_methods)]
mod ops;
mod own_kernels;
mod quantized;
mod slices;
mod stored;
mod tensor;
mod tiles;
mod view;
mod weight;
mod workarounds;

use std::marker::PhantomData;

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, BackendTypes, DType, DTypeUsageSet, ExecutionError, TensorData};
use burn_offload_core::runtime::OpKind;

pub(crate) use adapted::{Adapted, Change, Term};
pub(crate) use capture::{Capture, OnProgress, is_storable_quantization};
pub(crate) use lazy::Lazy;
pub use operands::Aliasing;
pub use quantized::OffloadQuantizedTensor;
pub(crate) use quantized::{QuantizedRepr, QuantizedResident};
pub use tensor::OffloadTensor;
pub(crate) use tensor::{Repr, Resident};
pub(crate) use view::View;
pub(crate) use weight::Weight;

use crate::device::health;
use crate::{Kernels, kernels};
use operands::{LeasedOperands, Operand, with_floats};
use own_kernels::with_kernel;
use tensor::Origin;

/// Decorates the backend `B` so that its models can be offloaded.
///
/// On its own it behaves as `B` does, but for [some kernels](Kernels). An
/// [`Offload`](crate::Offload) turns a model's weights into handles, and an op on a handle then
/// brings that weight onto the device.
#[derive(Clone, Copy, Debug, Default)]
pub struct OffloadBackend<B> {
    inner: PhantomData<B>,
}

impl<B: Backend> OffloadBackend<B> {
    /// Chooses whose kernels run on `device` from now on, for every thread, model and `Offload`.
    /// It changes nothing on a backend other than CUDA, wgpu or Flex.
    pub fn set_kernels(device: &B::Device, kernels: Kernels) {
        kernels::set_choice::<B>(device, kernels);
    }

    /// Runs `op` on the inner backend's primitives. This is how a backend extension, such as a
    /// custom kernel, reaches weights that may be offloaded.
    ///
    /// The weights stay in place until all that `op` queues on this thread's stream has run.
    /// `op` must not write to them, and must not wait for another thread that uses the same
    /// `Offload`. Wrap its results with [`OffloadTensor::from_inner`].
    ///
    /// ```
    /// use burn::tensor::backend::Backend;
    /// use burn::tensor::ops::FloatTensor;
    /// use burn_offload::{Aliasing, OffloadBackend, OffloadTensor};
    ///
    /// trait Project: Backend {
    ///     fn project(x: FloatTensor<Self>, weight: FloatTensor<Self>) -> FloatTensor<Self>;
    /// }
    ///
    /// impl<B: Project> Project for OffloadBackend<B> {
    ///     fn project(x: FloatTensor<Self>, weight: FloatTensor<Self>) -> FloatTensor<Self> {
    ///         let op = |[x, weight]: [_; 2]| B::project(x, weight);
    ///         OffloadTensor::from_inner(Self::with_inner([x, weight], Aliasing::Never, op))
    ///     }
    /// }
    /// ```
    ///
    /// # Panics
    ///
    /// If a weight cannot be brought onto the device.
    pub fn with_inner<const N: usize, T>(
        tensors: [OffloadTensor<B>; N],
        aliasing: Aliasing,
        op: impl FnOnce([FloatTensor<B>; N]) -> T,
    ) -> T {
        let mut operands =
            LeasedOperands::for_op(tensors.iter().map(Operand::Float), aliasing, OpKind::Custom);
        op(tensors.map(|tensor| operands.take(tensor)))
    }
}

impl<B: Backend> BackendTypes for OffloadBackend<B> {
    type Device = B::Device;
    type FloatTensorPrimitive = OffloadTensor<B>;
    type FloatElem = B::FloatElem;
    type IntTensorPrimitive = B::IntTensorPrimitive;
    type IntElem = B::IntElem;
    type BoolTensorPrimitive = B::BoolTensorPrimitive;
    type BoolElem = B::BoolElem;
    type QuantizedTensorPrimitive = OffloadQuantizedTensor<B>;
}

#[deny(clippy::missing_trait_methods)]
impl<B: Backend> Backend for OffloadBackend<B> {
    fn ad_enabled(device: &Self::Device) -> bool {
        B::ad_enabled(device)
    }

    fn memory_persistent_allocations<
        Output: Send,
        Input: Send,
        Func: Fn(Input) -> Output + Send,
    >(
        device: &Self::Device,
        input: Input,
        func: Func,
    ) -> Output {
        B::memory_persistent_allocations(health::watch::<B>(device), input, func)
    }

    fn memory_cleanup(device: &Self::Device) {
        B::memory_cleanup(device);
    }

    fn name(device: &Self::Device) -> String {
        // This is how the explicit ops, which are generic over their backend, find its kernels.
        burn_offload_ops::launcher::register::<Self>(explicit::OwnKernels);
        format!("offload<{}>", B::name(health::watch::<B>(device)))
    }

    fn seed(device: &Self::Device, seed: u64) {
        B::seed(device, seed);
    }

    fn sync(device: &Self::Device) -> Result<(), ExecutionError> {
        health::sync::<B>(device)
    }

    fn staging<'a, Iter>(data: Iter, device: &Self::Device)
    where
        Iter: Iterator<Item = &'a mut TensorData>,
    {
        B::staging(data, health::watch::<B>(device));
    }

    fn supports_dtype(device: &Self::Device, dtype: DType) -> bool {
        B::supports_dtype(health::watch::<B>(device), dtype)
    }

    fn dtype_usage(device: &Self::Device, dtype: DType) -> DTypeUsageSet {
        B::dtype_usage(health::watch::<B>(device), dtype)
    }

    fn device_count(type_id: u16) -> usize {
        B::device_count(type_id)
    }
}
