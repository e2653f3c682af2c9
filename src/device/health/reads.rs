//! Reads and syncs that fail if the device has, and the recovery after that.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::thread;

use burn_backend::{Backend, ExecutionError};
use burn_offload_core::device::Fault;

use super::{Batch, Health};

type Read<T> = Result<T, ExecutionError>;

/// Awaits a read of tensors on `devices`. An error of CubeCL's fails every later read too, as
/// CubeCL reports each only once.
pub(crate) async fn checked<B: Backend, T>(
    devices: Vec<B::Device>,
    read: impl Future<Output = Read<T>>,
) -> Read<T> {
    let mut read = pin!(read);
    let outcome = poll_fn(|context| {
        let polled = catch_unwind(AssertUnwindSafe(|| read.as_mut().poll(context)));
        polled.map_or_else(|panic| Poll::Ready(Err(panic)), |it| it.map(Ok))
    });
    let batches = Vec::from_iter(devices.iter().map(Batch::current::<B>));
    let outcome = outcome.await;
    judge::<B, T>(devices.iter().zip(batches), outcome)
}

/// Waits for this thread's ops, and fails if the device has.
pub(crate) fn sync<B: Backend>(device: &B::Device) -> Read<()> {
    let batch = Batch::current::<B>(device);
    judge::<B, ()>([(device, batch)], catch_unwind(AssertUnwindSafe(|| B::sync(device))))
}

/// Waits for this stream's ops. A failure of CubeCL's is left for the next read to report.
pub(crate) fn sync_quietly<B: Backend>(device: &B::Device) -> Result<(), Fault> {
    let health = Health::of::<B>(device);
    let synced = Fault::catch(|| B::sync(device).map_err(|error| Fault(error.to_string())));
    if !health.is_cubecl {
        return synced;
    }
    collect_errors::<B>(device, health);
    synced.unwrap_or_else(|Fault(error)| health.record(&error));
    Ok(())
}

/// Lets a device be read again, if its failure has been reported to the program.
pub(crate) fn recover<B: Backend>(device: &B::Device) {
    let health = Health::of::<B>(device);
    if !health.state.lock().is_reported {
        return;
    }
    // Ops that are still queued fail too, and must not count as a new failure.
    drop(sync_quietly::<B>(device));
    let mut state = health.state.lock();
    health.recoveries.fetch_add(1, SeqCst);
    *state = Default::default();
    health.has_failed.store(false, SeqCst);
}

fn judge<'a, B: Backend, T>(
    devices: impl IntoIterator<Item = (&'a B::Device, Batch)>,
    outcome: thread::Result<Read<T>>,
) -> Read<T> {
    for (device, batch) in devices {
        let health = batch.health();
        collect_errors::<B>(device, health);
        if let (Ok(Err(error)), true) = (&outcome, health.is_cubecl) {
            health.record(&error.to_string());
        }
        // Another thread may have made the device recover while this read was under way.
        health.check().and_then(|()| batch.check()).map_err(as_read_error)?;
        batch.mark_verified();
    }
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

pub(crate) fn as_read_error(Fault(reason): Fault) -> ExecutionError {
    ExecutionError::WithContext { reason }
}

#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(unused_variables))]
fn collect_errors<B: Backend>(device: &B::Device, health: &Health) {
    #[cfg(feature = "cuda")]
    for error in crate::device::cuda::launch_errors::collect::<B>(device) {
        health.record(&error);
    }
    #[cfg(feature = "wgpu")]
    for error in crate::device::wgpu::launch_errors::collect::<B>(device) {
        health.record(&error);
    }
    let pending = health.state.lock().pending_panic.take();
    pending.inspect(|message| health.record(message));
}
