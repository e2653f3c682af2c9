//! What each CUDA device can run, which kernels it is set to, and which have run on it.

use std::collections::BTreeMap;

use burn_backend::Backend;
use burn_offload_kernels::Card;
use cubecl::cuda::{CudaDevice, CudaRuntime};
use cudarc::driver::sys::CUdevice_attribute;
use cudarc::driver::{CudaContext, DriverError};
use parking_lot::Mutex;

use crate::Kernels;
use crate::device::cube::BackendKind;

/// Major numbers of compute capabilities.
const AMPERE: i32 = 8;
const HOPPER: i32 = 9;

static DEVICES: Mutex<BTreeMap<usize, DeviceState>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct DeviceState {
    choice: Kernels,
    /// Filled at the first op. The inner value is absent if the card is too old for these kernels.
    card: Option<Option<Card>>,
    launches: BTreeMap<&'static str, u64>,
}

impl DeviceState {
    fn card(&mut self, device: &CudaDevice) -> Option<Card> {
        let warn = |error: &_| tracing::warn!(%error, "could not identify the card, so it runs Burn's kernels");
        *self.card.get_or_insert_with(|| query(device).inspect_err(warn).ok().flatten())
    }
}

/// Returns `None` for a card that is older than Ampere.
pub(super) fn query(device: &CudaDevice) -> Result<Option<Card>, DriverError> {
    use CUdevice_attribute::*;
    let context = CudaContext::new(device.index)?;
    let number = |attribute| context.attribute(attribute).map(|it| it as usize);
    let (generation, _) = context.compute_capability()?;
    let card = Card {
        has_wgmma: generation == HOPPER,
        multiprocessors: number(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: number(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
    };
    Ok((generation >= AMPERE).then_some(card))
}

pub(crate) fn set_choice<B: Backend>(device: &B::Device, choice: Kernels) {
    if let Some(device) = BackendKind::<CudaRuntime>::device_of::<B>(device) {
        DEVICES.lock().entry(device.index).or_default().choice = choice;
    }
}

pub(crate) fn launches<B: Backend>(device: &B::Device) -> BTreeMap<String, u64> {
    let (devices, device) = (DEVICES.lock(), BackendKind::<CudaRuntime>::device_of::<B>(device));
    let launches =
        device.and_then(|it| devices.get(&it.index)).into_iter().flat_map(|it| &it.launches);
    launches.map(|(name, &count)| ((*name).to_owned(), count)).collect()
}

/// On Hopper, Burn's fastest matmuls load through the tensor memory accelerator, and those cannot
/// be fused. Other cards have not been measured, and are left to Burn.
pub(crate) fn are_burns_matmuls_faster_unfused<B: Backend>(device: &B::Device) -> bool {
    let device = BackendKind::<CudaRuntime>::device_of::<B>(device)
        .filter(|_| BackendKind::<CudaRuntime>::is_fused::<B>());
    let card = device.and_then(|it| DEVICES.lock().entry(it.index).or_default().card(it));
    card.is_some_and(|card| card.has_wgmma)
}

/// Returns `None` if ops are to be left to Burn.
pub(super) fn for_op(device: &CudaDevice, is_fused: bool) -> Option<Card> {
    let mut devices = DEVICES.lock();
    let state = devices.entry(device.index).or_default();
    match state.choice {
        Kernels::Auto if is_fused => state.card(device),
        Kernels::Own => state.card(device),
        Kernels::Ampere => state.card(device).map(Card::as_rtx),
        Kernels::Auto | Kernels::Burn => None,
    }
}

pub(super) fn count(device: &CudaDevice, kernel: &'static str) {
    *DEVICES.lock().entry(device.index).or_default().launches.entry(kernel).or_default() += 1;
}
