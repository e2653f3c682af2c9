//! Chooses, runs and counts this project's kernels.

#[cfg(feature = "cuda")]
mod card;
#[cfg(feature = "cuda")]
mod cuda;

use std::collections::BTreeMap;

use burn::tensor::Device;
use burn_offload_core::device::Stored;
use burn_offload_kernels::{Devices, Kernels, Setting, WeightLayout};

#[cfg(not(feature = "cuda"))]
pub(crate) use absent::{choose, run};
#[cfg(feature = "cuda")]
pub(crate) use {card::choose, cuda::run};

/// A weight as it is stored, or without a layout the memory of a bank.
pub(crate) type StoredOperand = (Stored, Option<WeightLayout>);

static DEVICES: Devices<Device> = Devices::empty();

fn key(device: &Device) -> Device {
    device.clone().without_autodiff()
}

/// Chooses whose kernels the [`ops`](crate::ops) run on `device` from now on, for every thread, model
/// and `Offload`.
pub fn set_kernels(device: &Device, kernels: Kernels) {
    DEVICES.set(key(device), kernels);
}

pub(crate) fn setting(device: &Device) -> Setting {
    DEVICES.setting(key(device))
}

pub(crate) fn count(device: &Device, kernel: &'static str) {
    DEVICES.count(key(device), kernel);
}

pub(crate) fn launches(device: &Device) -> BTreeMap<String, u64> {
    DEVICES.launches(key(device))
}

#[cfg(not(feature = "cuda"))]
mod absent {
    use burn::backend::DispatchTensor;
    use burn::tensor::Device;
    use burn_offload_kernels::{Kernel, Op};

    use super::StoredOperand;

    pub fn choose(_: &Device, _: impl FnOnce() -> Option<Op>) -> Option<Kernel> {
        None
    }

    pub fn run(_: Kernel, _: Vec<DispatchTensor>, _: Option<StoredOperand>) -> Vec<DispatchTensor> {
        unreachable!("no kernel is chosen without CUDA")
    }
}
