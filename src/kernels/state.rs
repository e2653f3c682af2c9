//! Whose kernels each device is set to, and which have run on it.

use std::any::TypeId;
use std::collections::BTreeMap;

use burn_backend::{Backend, Device, DeviceId};
use parking_lot::Mutex;

use crate::Kernels;

/// Ids alone do not tell the CPU from the first GPU.
static DEVICES: Mutex<BTreeMap<(TypeId, DeviceId), State>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct State {
    choice: Kernels,
    launches: BTreeMap<&'static str, u64>,
}

fn with_state<B: Backend, T>(device: &B::Device, work: impl FnOnce(&mut State) -> T) -> T {
    work(DEVICES.lock().entry((TypeId::of::<B::Device>(), device.to_id())).or_default())
}

pub(crate) fn set_choice<B: Backend>(device: &B::Device, choice: Kernels) {
    with_state::<B, _>(device, |state| state.choice = choice);
}

pub(super) fn choice<B: Backend>(device: &B::Device) -> Kernels {
    with_state::<B, _>(device, |state| state.choice)
}

pub(crate) fn count<B: Backend>(device: &B::Device, kernel: &'static str) {
    with_state::<B, _>(device, |state| *state.launches.entry(kernel).or_default() += 1);
}

pub(crate) fn launches<B: Backend>(device: &B::Device) -> BTreeMap<String, u64> {
    let launches = with_state::<B, _>(device, |state| state.launches.clone());
    launches.into_iter().map(|(name, count)| (name.to_owned(), count)).collect()
}
