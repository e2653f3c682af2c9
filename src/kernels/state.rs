//! Whose kernels each device is set to, and which have run on it.

use std::any::TypeId;
use std::collections::BTreeMap;

use burn_backend::{Backend, Device, DeviceId};
use burn_offload_kernels::{Devices, Kernels, Setting};

static DEVICES: Devices<(TypeId, DeviceId)> = Devices::empty();

/// Ids alone do not tell the CPU from the first GPU.
fn key<B: Backend>(device: &B::Device) -> (TypeId, DeviceId) {
    (TypeId::of::<B::Device>(), device.to_id())
}

pub(crate) fn set_choice<B: Backend>(device: &B::Device, choice: Kernels) {
    DEVICES.set(key::<B>(device), choice);
}

pub(super) fn setting<B: Backend>(device: &B::Device) -> Setting {
    DEVICES.setting(key::<B>(device))
}

pub(crate) fn count<B: Backend>(device: &B::Device, kernel: &'static str) {
    DEVICES.count(key::<B>(device), kernel);
}

pub(crate) fn launches<B: Backend>(device: &B::Device) -> BTreeMap<String, u64> {
    DEVICES.launches(key::<B>(device))
}
