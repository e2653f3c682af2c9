//! Chooses, runs and counts this project's kernels.

#[cfg(feature = "cuda")]
mod card;
#[cfg(feature = "cuda")]
mod cuda;

use std::collections::BTreeMap;

use burn::tensor::Device;
use burn_offload_kernels::Kernels;
use parking_lot::Mutex;

#[cfg(not(feature = "cuda"))]
pub(crate) use absent::{choose, run};
#[cfg(feature = "cuda")]
pub(crate) use {card::choose, cuda::run};

static DEVICES: Mutex<Vec<(Device, State)>> = Mutex::new(Vec::new());

#[derive(Default)]
struct State {
    choice: Kernels,
    launches: BTreeMap<&'static str, u64>,
}

fn with_state<T>(device: &Device, work: impl FnOnce(&mut State) -> T) -> T {
    let (device, mut devices) = (device.clone().without_autodiff(), DEVICES.lock());
    let index = devices.iter().position(|it| it.0 == device).unwrap_or_else(|| {
        devices.push((device, State::default()));
        devices.len() - 1
    });
    work(&mut devices[index].1)
}

/// Chooses whose kernels the [`ops`](crate::ops) run on `device` from now on, for every thread, model
/// and `Offload`.
pub fn set_kernels(device: &Device, kernels: Kernels) {
    with_state(device, |state| state.choice = kernels);
}

pub(crate) fn choice(device: &Device) -> Kernels {
    with_state(device, |state| state.choice)
}

pub(crate) fn count(device: &Device, kernel: &'static str) {
    with_state(device, |state| *state.launches.entry(kernel).or_default() += 1);
}

pub(crate) fn launches(device: &Device) -> BTreeMap<String, u64> {
    let launches = with_state(device, |state| state.launches.clone());
    launches.into_iter().map(|(name, count)| (name.to_owned(), count)).collect()
}

#[cfg(not(feature = "cuda"))]
mod absent {
    use burn::backend::DispatchTensor;
    use burn::tensor::Device;
    use burn_offload_core::device::Stored;
    use burn_offload_kernels::{Kernel, Op, WeightLayout};

    pub fn choose(_: &Device, _: impl FnOnce() -> Option<Op>) -> Option<Kernel> {
        None
    }

    pub fn run(
        _: Kernel,
        _: Vec<DispatchTensor>,
        _: Option<(Stored, WeightLayout)>,
    ) -> Vec<DispatchTensor> {
        unreachable!("no kernel is chosen without CUDA")
    }
}
