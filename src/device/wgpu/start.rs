//! Starts a device in CubeCL's place, which is the only way to get wgpu's own device behind it.

use std::collections::BTreeMap;

use burn_backend::{Device as _, DeviceId};
use burn_offload_core::device::Fault;
use burn_offload_wgpu::v29::Transport;
use cubecl::wgpu::{AutoGraphicsApi, WgpuDevice, init_setup};
use parking_lot::Mutex;

use crate::device::health::panics;

/// In CubeCL's panic for a device that has been started before.
const ALREADY_STARTED: &str = "already registered server";

static TRANSPORTS: Mutex<BTreeMap<DeviceId, Transport>> = Mutex::new(BTreeMap::new());

pub(super) fn transport_of(device: &WgpuDevice) -> Result<Transport, Fault> {
    // A panic is the only way in which CubeCL says that it is too late.
    if matches!(device, WgpuDevice::Existing(_)) || cfg!(not(panic = "unwind")) {
        return Ok(Transport::default());
    }
    let mut transports = TRANSPORTS.lock();
    if let Some(known) = transports.get(&device.to_id()) {
        return Ok(known.clone());
    }
    panics::watch();
    let start = || init_setup::<AutoGraphicsApi>(device, Default::default());
    let transport = match panics::expecting(start) {
        Ok(setup) => Transport::new(&setup.adapter, setup.device, setup.queue)?,
        Err(Fault(cause)) if cause.contains(ALREADY_STARTED) => Transport::default(),
        Err(cause) => return Err(Transport::refusal(cause)),
    };
    transports.insert(device.to_id(), transport.clone());
    Ok(transport)
}
