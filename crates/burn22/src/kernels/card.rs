//! Which kernels each CUDA device can run.

use std::collections::BTreeMap;

use burn::tensor::Device;
use burn_cubecl::CubeDevice;
use burn_offload_core::device::cuda::{Version, toolkit};
use burn_offload_kernels::{Card, Kernel, Op};
use cubecl::cuda::install::cuda_path;
use parking_lot::Mutex;

use crate::cube;

/// Major numbers of compute capabilities.
const AMPERE: i32 = 8;
const HOPPER: i32 = 9;
/// What the driver keeps of a multiprocessor's shared memory for each block.
const DRIVER_SHARED_BYTES: usize = 1024;
/// From it on, a kernel for Hopper or a later card can declare more than 48 KiB of shared memory.
const LARGE_TILES_CUDA: Version = Version(13, 0);

#[derive(Clone, Copy)]
struct Abilities {
    card: Card,
    /// CubeCL gives hand-written kernels no dynamic shared memory, so they must declare theirs.
    has_large_tiles: bool,
}

/// By the device's index. One that is too old has `None`.
static CARDS: Mutex<BTreeMap<usize, Option<Abilities>>> = Mutex::new(BTreeMap::new());

pub(crate) fn choose(device: &Device, op: impl FnOnce() -> Option<Op>) -> Option<Kernel> {
    let cube = cube::device_of(device).filter(|_| !device.is_autodiff())?;
    let CubeDevice::Cuda(cuda) = cube else { return None };
    let Abilities { card, has_large_tiles } =
        (*CARDS.lock().entry(cuda.index).or_insert_with(|| identify(cube, cuda.index)))?;
    let setting = super::setting(device);
    let card = setting.takes_own(true).then(|| setting.limit(card))?;
    burn_offload_kernels::choose(card, &op()?).filter(|it| has_large_tiles || !it.has_large_tiles())
}

/// A driver or a compiler that is missing is for `Offload::new` or Burn to report.
fn identify(device: &CubeDevice, index: usize) -> Option<Abilities> {
    let Version(generation, _) = *Version::of_cards().ok()?.get(index)?;
    toolkit::load(cuda_path().as_deref()).ok()?;
    let cuda = Version::of_compiler().ok()?.min(Version::of_driver().ok()?);
    let client = device.client();
    let hardware = &client.properties().hardware;
    let card = Card {
        has_wgmma: generation == HOPPER,
        multiprocessors: hardware.num_streaming_multiprocessors? as usize,
        shared_bytes: hardware.max_shared_memory_size + DRIVER_SHARED_BYTES,
    };
    let has_large_tiles = generation >= HOPPER && cuda >= LARGE_TILES_CUDA;
    (generation >= AMPERE).then_some(Abilities { card, has_large_tiles })
}
