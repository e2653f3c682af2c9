//! Keeps the results of a failed allocation, compilation or launch from being read.
//!
//! CubeCL runs ops on threads of its own. When one fails there, its output is left unwritten and
//! later ops compute on whatever that memory held. Nothing says which tensors this has reached, so
//! every read of the device fails from then on. After a recovery, the float tensors that no read
//! had vouched for stay unusable.

mod batch;
pub(crate) mod panics;
mod reads;

use std::any::TypeId;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use burn_backend::{Backend, Device, DeviceId};
use burn_offload_core::device::Fault;
use parking_lot::Mutex;

pub(crate) use batch::Batch;
pub(crate) use reads::{as_read_error, checked, recover, sync, sync_quietly};

/// What the driver, CubeCL and wgpu say when memory runs out, in lower case.
const OUT_OF_MEMORY: [&str; 4] =
    ["can't allocate buffer", "out_of_memory", "out of memory", "unable to reserve pinned"];
/// A compiler's log can run to many kilobytes.
const MAX_CAUSE_CHARS: usize = 600;

static DEVICES: Mutex<Vec<&'static Health>> = Mutex::new(Vec::new());

/// The state of one device, for as long as the process lives.
pub(crate) struct Health {
    /// Ids alone do not tell the CPU from the first GPU.
    key: (TypeId, DeviceId),
    is_cubecl: bool,
    is_flex: bool,
    /// Spares each lease the lock.
    has_failed: AtomicBool,
    state: Mutex<State>,
    recoveries: AtomicU64,
}

#[derive(Default)]
struct State {
    /// The cause and the remedy.
    failure: Option<String>,
    is_reported: bool,
    /// A panic that counts as a failure at the next read, unless autotune catches it before.
    pending_panic: Option<String>,
}

impl Health {
    pub fn of<B: Backend>(device: &B::Device) -> &'static Self {
        Batch::current::<B>(device).health()
    }

    fn find_or_add<B: Backend>(device: &B::Device) -> &'static Self {
        #[cfg(feature = "cuda")]
        super::cuda::keep_compiled_kernels::<B>(device);
        #[cfg(feature = "wgpu")]
        super::wgpu::start::<B>(device);
        // Asked before the lock is taken, as this may start CubeCL's thread and wait for it.
        let (key, name) = (key_of(device), B::name(device));
        let (is_cubecl, is_flex) = (name.contains("cubecl"), name == "flex");
        if is_cubecl {
            panics::watch();
        }
        let mut devices = DEVICES.lock();
        if let Some(known) = devices.iter().find(|it| it.key == key) {
            return known;
        }
        let (has_failed, state, recoveries) = Default::default();
        let health =
            Box::leak(Box::new(Self { key, is_cubecl, is_flex, has_failed, state, recoveries }));
        devices.push(health);
        health
    }

    pub fn is_cubecl(&self) -> bool {
        self.is_cubecl
    }

    pub fn is_flex(&self) -> bool {
        self.is_flex
    }

    /// Fails if the device is known to have failed.
    pub fn check(&self) -> Result<(), Fault> {
        if !self.has_failed.load(SeqCst) {
            return Ok(());
        }
        let mut state = self.state.lock();
        let Some(failure) = state.failure.clone() else { return Ok(()) };
        state.is_reported = true;
        Err(Fault(format!(
            "{failure}. To go on, call `Offload::release` and compute from the start"
        )))
    }

    /// Notes an error of the backend's. The first one stands, as the others follow from it.
    pub fn record(&self, error: &str) {
        self.state.lock().failure.get_or_insert_with(|| describe(error));
        self.has_failed.store(true, SeqCst);
    }
}

/// Call it before an op that has no operand, and so may be the first on its device or stream.
pub(crate) fn watch<B: Backend>(device: &B::Device) -> &B::Device {
    Batch::current::<B>(device);
    device
}

/// Notes a failure of `device` in words that say more than the backend's own.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) fn explain(device: &impl Device, failure: String) {
    for health in DEVICES.lock().iter().filter(|it| it.key == key_of(device)) {
        health.state.lock().failure = Some(failure.clone());
        health.has_failed.store(true, SeqCst);
    }
}

fn key_of<D: Device>(device: &D) -> (TypeId, DeviceId) {
    (TypeId::of::<D>(), device.to_id())
}

pub(crate) fn is_out_of_memory(error: &str) -> bool {
    let error = error.to_lowercase();
    OUT_OF_MEMORY.iter().any(|words| error.contains(words))
}

/// `purpose` is empty, or says what there was no room for.
pub(crate) fn out_of_memory(purpose: &str) -> String {
    format!(
        "the GPU is out of memory{purpose}. Lower the weight budget or the size of the input, or \
         close other programs that use the GPU"
    )
}

fn describe(error: &str) -> String {
    if is_out_of_memory(error) {
        return out_of_memory("");
    }
    let lines = error.lines().take_while(|line| !line.starts_with("Backtrace:"));
    let words = Vec::from_iter(lines.flat_map(str::split_whitespace)).join(" ");
    format!("an op failed on the GPU: {}", String::from_iter(words.chars().take(MAX_CAUSE_CHARS)))
}
