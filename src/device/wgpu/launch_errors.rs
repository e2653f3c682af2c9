//! Collects the errors of kernels that CubeCL could not compile or launch. It keeps each with its
//! stream, and on wgpu a read does not report them.

use std::collections::{BTreeMap, BTreeSet};

use burn_backend::{Backend, Device as _, DeviceHandle, DeviceId, StreamId};
use burn_offload_core::device::Fault;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::server::ComputeServer;
use cubecl::wgpu::WgpuServer;
use parking_lot::Mutex;

use super::Kind;

/// One id for each of a device's streams that has had an op.
static STREAMS: Mutex<BTreeMap<DeviceId, BTreeSet<StreamId>>> = Mutex::new(BTreeMap::new());

pub(super) fn watch<B: Backend>(device: &B::Device, stream: StreamId) {
    let Some(device) = Kind::device_of::<B>(device) else { return };
    let value = stream.value % u64::from(CubeClRuntimeConfig::get().streaming.max_streams);
    STREAMS.lock().entry(device.to_id()).or_default().insert(StreamId { value });
}

/// Launches this thread's queued ops, and returns the errors since the last call.
pub(crate) fn collect<B: Backend>(device: &B::Device) -> Vec<String> {
    let Some(device) = Kind::device_of::<B>(device) else { return Vec::new() };
    let server = DeviceHandle::<WgpuServer>::new(device.to_id());
    let streams = STREAMS.lock().entry(device.to_id()).or_default().clone();
    let take_errors = move |server: &mut WgpuServer| {
        let errors = streams.into_iter().filter_map(|stream| server.flush(stream).err());
        Vec::from_iter(errors.map(|error| error.to_string()))
    };
    let ask = move || server.submit_blocking(take_errors);
    // If either thread panics meanwhile, the panic hook has the cause.
    let errors = Fault::catch(|| Ok(Kind::of::<B>(device).drained(StreamId::current(), ask)));
    errors.ok().and_then(Result::ok).unwrap_or_default()
}
