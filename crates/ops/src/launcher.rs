//! How an op that is generic over its backend reaches the kernels of `OffloadBackend`.
//!
//! Rust cannot ask whether a `B` is some `OffloadBackend<_>`. So that backend registers a launcher
//! under its own type whenever it is asked for its name, and an op asks an unknown backend just that.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;

use burn::prelude::*;
pub(crate) use burn::tensor::ops::FloatTensor;
use burn::tensor::{DType, TensorPrimitive};
use burn_offload_core::tensor as core;
use burn_offload_kernels::{ExpertsOp, Kernel, Op, Spec};
use parking_lot::RwLock;

/// Each value is a `Box<dyn Launcher<B>>`, or `None` for a backend that has registered none.
type Launchers = BTreeMap<TypeId, Option<&'static (dyn Any + Send + Sync)>>;

static LAUNCHERS: RwLock<Launchers> = RwLock::new(BTreeMap::new());

/// A backend's kernel for an op.
pub enum Chosen {
    Cuda(Kernel),
    /// wgpu has one kernel for each op that it covers.
    Wgpu(Op),
}

/// Runs kernels on the tensors of `B`.
pub trait Launcher<B: Backend>: Send + Sync {
    fn choose(&self, device: &B::Device, op: &Op) -> Option<Chosen>;

    fn run(&self, kernel: Chosen, operands: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>>;

    fn has_adapter(&self, weight: &FloatTensor<B>) -> bool;

    /// Runs the whole op over a bank, or hands the input, the scores and the extras back. Each of
    /// `parts` is one matrix of every expert: a stack of `[experts, out, in]`, or an `[in, out]` for
    /// each. If there are only two, the first has the gate's outputs and those of `up`.
    fn run_banked(
        &self,
        op: &ExpertsOp,
        operands: Vec<FloatTensor<B>>,
        parts: &[Vec<FloatTensor<B>>],
    ) -> Result<FloatTensor<B>, Vec<FloatTensor<B>>>;
}

pub fn register<B: Backend>(launcher: impl Launcher<B> + 'static) {
    let id = TypeId::of::<B>();
    if !LAUNCHERS.read().contains_key(&id) {
        let launcher: Box<dyn Launcher<B>> = Box::new(launcher);
        LAUNCHERS.write().insert(id, Some(Box::leak(Box::new(launcher))));
    }
}

pub(crate) fn of<B: Backend>(device: &B::Device) -> Option<&'static dyn Launcher<B>> {
    let known = LAUNCHERS.read().get(&TypeId::of::<B>()).copied();
    let launcher = known.unwrap_or_else(|| {
        B::name(device);
        *LAUNCHERS.write().entry(TypeId::of::<B>()).or_default()
    });
    launcher?.downcast_ref::<Box<dyn Launcher<B>>>().map(|it| &**it)
}

/// A kernel that has been chosen for an op.
pub(crate) struct Call<B: Backend>(&'static dyn Launcher<B>, Chosen);

impl<B: Backend> Call<B> {
    /// Returns `None` if the portable form must run.
    pub fn of(device: &B::Device, op: impl FnOnce() -> Option<Op>) -> Option<Self> {
        let launcher = of::<B>(device)?;
        Some(Self(launcher, launcher.choose(device, &op()?)?))
    }

    pub fn run<const N: usize>(self, operands: Vec<FloatTensor<B>>) -> [FloatTensor<B>; N] {
        self.run_for_all(operands).try_into().expect("the kernel has these outputs")
    }

    pub fn run_for_all(self, operands: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        self.0.run(self.1, operands)
    }
}

/// Whether Flex does the work, directly or behind decorators.
pub(crate) fn is_flex<B: Backend>(device: &B::Device) -> bool {
    B::name(device).contains("flex")
}

pub(crate) fn has_adapter<B: Backend>(weight: &Tensor<B, 2>) -> bool {
    of::<B>(&weight.device()).is_some_and(|it| it.has_adapter(&unwrap(weight.clone())))
}

/// `x × weight`, with the weight's adapter if it has one.
pub(crate) fn product<B: Backend>(x: Tensor<B, 2>, weight: Tensor<B, 2>) -> Tensor<B, 2> {
    crate::linear(x, weight, None)
}

/// Returns `None` for a type that no kernel takes.
pub(crate) fn float_type(dtype: DType) -> Option<core::DType> {
    match dtype {
        DType::F32 => Some(core::DType::F32),
        DType::BF16 => Some(core::DType::BF16),
        DType::F16 => Some(core::DType::F16),
        _ => None,
    }
}

pub(crate) fn spec<B: Backend, const D: usize>(tensor: &Tensor<B, D>) -> Option<Spec> {
    Some(Spec { shape: tensor.dims().into(), dtype: float_type(tensor.dtype())? })
}

pub(crate) fn unwrap<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> FloatTensor<B> {
    tensor.into_primitive().tensor()
}

pub(crate) fn wrap<B: Backend, const D: usize>(tensor: FloatTensor<B>) -> Tensor<B, D> {
    Tensor::from_primitive(TensorPrimitive::Float(tensor))
}
