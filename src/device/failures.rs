//! Failures on a backend's own thread, after which a device's results cannot be trusted.
//!
//! Nothing says which tensors such a failure has reached, so every read of that device fails until
//! the user starts afresh.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use burn_backend::{Device, DeviceId, ExecutionError};
use burn_offload_core::device::Fault;
use parking_lot::Mutex;

static FAILURES: Mutex<Vec<(DeviceId, String)>> = Mutex::new(Vec::new());
/// Spares every read and lease the lock.
static HAS_ANY: AtomicBool = AtomicBool::new(false);

#[cfg_attr(not(any(test, feature = "cuda", feature = "wgpu")), expect(dead_code))]
pub(crate) fn record(device: DeviceId, cause: String) {
    let mut failures = FAILURES.lock();
    if failures.iter().all(|(other, _)| *other != device) {
        failures.push((device, cause));
    }
    HAS_ANY.store(true, SeqCst);
}

pub(crate) fn clear(device: &impl Device) {
    FAILURES.lock().retain(|(other, _)| *other != device.to_id());
}

pub(crate) fn check(device: &impl Device) -> Result<(), Fault> {
    if !HAS_ANY.load(SeqCst) {
        return Ok(());
    }
    let failures = FAILURES.lock();
    let Some((_, cause)) = failures.iter().find(|it| it.0 == device.to_id()) else { return Ok(()) };
    Err(Fault(format!("{cause}. Then call `Offload::release`, and compute from the start")))
}

/// Fails a read or a sync that has ended, if the device had failed by then.
pub(crate) fn check_after<T>(
    device: &impl Device,
    outcome: Result<T, ExecutionError>,
) -> Result<T, ExecutionError> {
    check(device).map_err(|Fault(reason)| ExecutionError::WithContext { reason }).and(outcome)
}
