//! Collects the errors of kernels that CubeCL could not compile, load or launch.
//!
//! CubeCL keeps such an error with its stream until that stream is next read. A read on another
//! stream never sees it, and autotune discards it before it times a kernel. So every stream is
//! asked here, and a profile is kept open, as CubeCL marks each open profile with the errors that
//! it hands out.

use std::collections::{BTreeMap, BTreeSet};

use burn_backend::{Backend, Device as _, DeviceHandle, StreamId};
use burn_offload_core::device::Fault;
use cubecl::Runtime;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::cuda::{CudaDevice, CudaRuntime};
use cubecl::server::{ComputeServer, ProfilingToken};
use parking_lot::Mutex;

use crate::device::cube::{ALLOCATING_STREAM, BackendKind};
use crate::device::health::is_out_of_memory;

type Server = <CudaRuntime as Runtime>::Server;

/// By the device's index.
static WATCHED: Mutex<BTreeMap<usize, Watched>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Watched {
    /// One id for each of CubeCL's streams that has had an op.
    streams: BTreeSet<StreamId>,
    profile: Option<ProfilingToken>,
}

pub(super) fn watch<B: Backend>(device: &B::Device, stream: StreamId) {
    let Some(device) = BackendKind::<CudaRuntime>::device_of::<B>(device) else { return };
    let value = stream.value % u64::from(CubeClRuntimeConfig::get().streaming.max_streams);
    let is_first = {
        let mut watched = WATCHED.lock();
        let streams = &mut watched.entry(device.index).or_default().streams;
        streams.insert(StreamId { value }) && streams.len() == 1
    };
    if is_first {
        let index = device.index;
        server_of(device).submit(move |server| drop(renew_profile(server, index)));
    }
}

/// Launches this thread's queued ops, and returns the errors since the last call.
pub(crate) fn collect<B: Backend>(device: &B::Device) -> Vec<String> {
    let Some(device) = BackendKind::<CudaRuntime>::device_of::<B>(device) else {
        return Vec::new();
    };
    let (server, index) = (server_of(device), device.index);
    let ask = move || server.submit_blocking(move |server| take_errors(server, index));
    let kind = BackendKind::<CudaRuntime>::of::<B>(device);
    // If either thread panics meanwhile, the panic hook has the cause.
    let errors = Fault::catch(|| Ok(kind.drained(StreamId::current(), ask)));
    errors.ok().and_then(Result::ok).unwrap_or_default()
}

fn server_of(device: &CudaDevice) -> DeviceHandle<Server> {
    DeviceHandle::new(device.to_id())
}

fn take_errors(server: &mut Server, device: usize) -> Vec<String> {
    let streams = WATCHED.lock().entry(device).or_default().streams.clone();
    let mut errors = Vec::from_iter(renew_profile(server, device));
    for stream in streams {
        // Unlike `flush`, this does not wait for a stream that has no error.
        if server.memory_usage(stream).is_err() {
            errors.extend(server.flush(stream).err().map(|it| it.to_string()));
            renew_profile(server, device);
        }
    }
    errors
}

/// Returns the last error that the open profile has seen, unless that may be autotune's own.
fn renew_profile(server: &mut Server, device: usize) -> Option<String> {
    // Both calls wait for the stream, and this one runs no kernels.
    let old = WATCHED.lock().entry(device).or_default().profile.take();
    let error = old.and_then(|old| server.end_profile(ALLOCATING_STREAM, old).err());
    let new = server.start_profile(ALLOCATING_STREAM).ok();
    WATCHED.lock().entry(device).or_default().profile = new;
    // Autotune opens profiles too, and tries kernels that do not suit the card.
    let has_tuned = old.zip(new).is_some_and(|(old, new)| new.id > old.id + 1);
    error.map(|it| it.to_string()).filter(|error| !has_tuned || is_out_of_memory(error))
}
