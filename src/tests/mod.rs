//! Whole models on every transport, among them those that the public API cannot choose: the
//! simulated device, and a GPU without its fence.

mod abuse;
mod adapters;
mod aliases;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod any_gpu;
mod budgets;
mod delta;
pub(crate) mod explicit;
mod failures;
mod foreign;
#[cfg(feature = "cuda")]
mod gpu;
mod ops;
mod races;
mod rig;
mod simulated;
mod soak;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod spy;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod stand_in;
pub(crate) mod stored;
mod subjects;
mod tiers;
mod training;
mod views;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

use std::sync::Arc;

use burn::prelude::*;
use burn_flex::Flex;
use burn_offload_support::testing::alone::alone;

use crate::runtime::Runtime;
use crate::{Kernels, MemorySize, Offload, OffloadBackend, OffloadConfig};
use simulated::{Behaviour, Simulated};

type Offloaded = OffloadBackend<Flex>;

fn simulated(config: &OffloadConfig, behaviour: Behaviour) -> (Offload<Flex>, Simulated) {
    let device = Simulated::new(behaviour);
    let runtime = Runtime::over(Arc::new(device.clone()), &Default::default(), config).unwrap();
    (Offload { runtime }, device)
}

/// Runs `test` in a process of its own, where a format that rounds gives the bits of a dense model.
fn with_burns_kernels<B: Backend>(test: impl FnOnce()) {
    alone(|| {
        OffloadBackend::<B>::set_kernels(&Default::default(), Kernels::Burn);
        test();
    });
}

fn budget(bytes: u64) -> OffloadConfig {
    OffloadConfig::new().with_weight_budget(MemorySize::bytes(bytes))
}

/// An input that is the same on every backend, and another on each `step`.
fn wave<B: Backend, const D: usize>(shape: [usize; D], step: usize) -> Tensor<B, D> {
    let values = (0..shape.iter().product()).map(|it: usize| (0.7 * (it + 5 * step) as f32).sin());
    Tensor::from_data(TensorData::new(values.collect(), shape), &Default::default())
}
