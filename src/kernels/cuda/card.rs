//! What each CUDA device can run.

use std::collections::BTreeMap;

use burn_backend::Backend;
use burn_offload_kernels::Card;
use cubecl::cuda::{CudaDevice, CudaRuntime};
use cudarc::driver::sys::CUdevice_attribute;
use cudarc::driver::{CudaContext, DriverError};
use parking_lot::Mutex;

use crate::device::cube::BackendKind;
use crate::kernels::state;

/// Major numbers of compute capabilities.
const AMPERE: i32 = 8;
const HOPPER: i32 = 9;

type Kind = BackendKind<CudaRuntime>;

/// By the device's index. A card that is too old for these kernels has `None`.
static CARDS: Mutex<BTreeMap<usize, Option<Card>>> = Mutex::new(BTreeMap::new());

pub(in crate::kernels) fn is_cuda<B: Backend>(device: &B::Device) -> bool {
    Kind::device_of::<B>(device).is_some()
}

/// The card as the device is set to use it. Returns `None` if ops are to be left to Burn.
pub(in crate::kernels) fn card<B: Backend>(of_backend: &B::Device) -> Option<Card> {
    let device = Kind::device_of::<B>(of_backend)?;
    let setting = state::setting::<B>(of_backend);
    let card = setting.takes_own(Kind::is_fused::<B>()).then(|| identify(device))??;
    Some(setting.limit(card))
}

/// Whether it is a CUDA device that need not give the plain backend's bits.
pub(crate) fn may_differ_from_burn<B: Backend>(device: &B::Device) -> bool {
    is_cuda::<B>(device) && state::setting::<B>(device).takes_own(Kind::is_fused::<B>())
}

/// On Hopper, Burn's fastest matmuls load through the tensor memory accelerator, and those cannot
/// be fused. Other cards have not been measured, and are left to Burn.
pub(crate) fn are_burns_matmuls_faster_unfused<B: Backend>(device: &B::Device) -> bool {
    let device = Kind::device_of::<B>(device).filter(|_| Kind::is_fused::<B>());
    device.and_then(identify).is_some_and(|card| card.has_wgmma)
}

fn identify(device: &CudaDevice) -> Option<Card> {
    let warn = |error: &_| tracing::warn!(%error, "could not identify the card, so it runs Burn's kernels");
    let query = || query(device).inspect_err(warn).ok().flatten();
    *CARDS.lock().entry(device.index).or_insert_with(query)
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
