//! Chooses, runs and counts this project's kernels.

#[cfg(feature = "cuda")]
mod card;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::collections::BTreeMap;

use burn::backend::DispatchTensor;
use burn::tensor::Device;
use burn_offload_core::device::Stored;
#[cfg(feature = "wgpu")]
use burn_offload_expansion::v11::explicit;
use burn_offload_kernels::{Devices, Kernels, Op, Setting, WeightLayout};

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

/// A device's kernel for an op. A build for the CPU has none.
pub(crate) enum Chosen {
    #[cfg(feature = "cuda")]
    Cuda(burn_offload_kernels::Kernel),
    /// wgpu has one kernel for each op that it covers.
    #[cfg(feature = "wgpu")]
    Wgpu(Op),
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
impl Chosen {
    /// Returns `None` if the portable form must run.
    pub fn of(device: &Device, op: impl FnOnce() -> Option<Op>) -> Option<Self> {
        #[cfg(feature = "wgpu")]
        if wgpu::is_served(device) {
            return op().filter(explicit::covers).map(Self::Wgpu);
        }
        #[cfg(feature = "cuda")]
        return card::choose(device, op).map(Self::Cuda);
        #[cfg(not(feature = "cuda"))]
        None
    }

    pub fn name(&self) -> &'static str {
        match *self {
            #[cfg(feature = "cuda")]
            Self::Cuda(ref kernel) => kernel.name(),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(ref op) => explicit::describe(op).0,
        }
    }

    pub fn reads_packed(&self) -> bool {
        match *self {
            #[cfg(feature = "cuda")]
            Self::Cuda(ref kernel) => kernel.reads_packed(),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(_) => false,
        }
    }

    /// `stored` is the second operand, which `operands` then lacks.
    pub fn run(
        self,
        operands: Vec<DispatchTensor>,
        stored: Option<StoredOperand>,
    ) -> Vec<DispatchTensor> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(kernel) => cuda::run(kernel, operands, stored),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(op) => wgpu::run(op, operands),
        }
    }
}
