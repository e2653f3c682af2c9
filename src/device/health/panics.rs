//! Learns of panics on CubeCL's and Fusion's threads, which catch them and only write a log line.
//!
//! A failed allocation is such a panic. A panic hook is the only code of ours that runs then.

use std::cell::Cell;
use std::panic::{self, PanicHookInfo};
use std::sync::Once;
use std::thread;

use burn_backend::DeviceId;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
use burn_offload_core::device::Fault;

use super::{DEVICES, is_out_of_memory};

thread_local! {
    static IS_EXPECTED: Cell<bool> = const { Cell::new(false) };
    /// Whether this thread's last panic is the one that its device has pending.
    static WAS_LAST_PENDING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn watch() {
    static INSTALLED: Once = Once::new();
    // Setting a hook is itself a panic on a thread that is panicking.
    if !thread::panicking() {
        INSTALLED.call_once(install);
    }
}

/// Runs `work` for a caller that deals with a panic in it, which is neither printed nor recorded.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) fn expecting<T>(work: impl FnOnce() -> T) -> Result<T, Fault> {
    IS_EXPECTED.set(true);
    let outcome = Fault::catch(|| Ok(work()));
    IS_EXPECTED.set(false);
    outcome
}

/// Puts the hook back, in front of the new one, when a program's `set_hook` drops it.
struct Reinstall;

impl Drop for Reinstall {
    fn drop(&mut self) {
        if !thread::panicking() {
            install();
        }
    }
}

fn install() {
    let (earlier, reinstall) = (panic::take_hook(), Reinstall);
    panic::set_hook(Box::new(move |panic| {
        let _owned = &reinstall;
        if note(panic) {
            earlier(panic);
        }
    }));
}

/// Records a panic, and returns whether to print it. After one failure every op panics, and for a
/// full device the next read's error says all that is useful.
fn note(panic: &PanicHookInfo) -> bool {
    if IS_EXPECTED.get() {
        return false;
    }
    let thread = thread::current();
    let Some((is_cubecls, id)) = thread.name().and_then(device_of) else { return true };
    let message = panic.payload_as_str().unwrap_or("a panic without a message");
    // CubeCL panics like this when a call that it waited for has panicked. On its own thread the
    // caller is autotune, which goes on to the next kernel.
    let was_caught = is_cubecls && message.ends_with("CallError");
    let (was_last_pending, mut is_first) = (WAS_LAST_PENDING.replace(false), true);
    for health in DEVICES.lock().iter().filter(|it| it.is_cubecl && it.key.1 == id) {
        let mut state = health.state.lock();
        if was_caught {
            state.pending_panic.take_if(|_| was_last_pending);
        }
        is_first &= state.failure.is_none() && state.pending_panic.is_none();
        if is_out_of_memory(message) {
            drop(state);
            health.record(message);
            is_first = false;
        } else if !was_caught && state.pending_panic.is_none() {
            state.pending_panic = Some(message.to_owned());
            WAS_LAST_PENDING.set(true);
        }
    }
    is_first
}

/// CubeCL names its thread `DSD-<type>-<index>`, and Fusion's `DSU-<type>-<index>`.
fn device_of(thread_name: &str) -> Option<(bool, DeviceId)> {
    let (stage, id) = thread_name.split_once('-').filter(|it| matches!(it.0, "DSD" | "DSU"))?;
    let (type_id, index) = id.split_once('-')?;
    Some((stage == "DSD", DeviceId::new(type_id.parse().ok()?, index.parse().ok()?)))
}
