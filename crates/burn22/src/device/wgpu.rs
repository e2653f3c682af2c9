//! The wgpu transport. Copies and kernels share wgpu's one queue, which runs them in order. So both
//! fences pass once the work before them has been submitted.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use burn::tensor::{AllocationProperty, Bytes, StreamId};
use burn_cubecl::Cube;
use burn_offload_core::device::{
    Block, Capabilities, Chunk, Device, DeviceMemory, Fault, Signal, Stream, signalled,
};
use burn_offload_core::storage::{HostAccess, Pages};
use burn_offload_wgpu::v30::{Transport, wgpu};
use cubecl::future::block_on;
use cubecl::wgpu::{
    AutoGraphicsApi, WgpuDevice, WgpuDeviceKind, WgpuInitError, WgpuRuntime, try_init_setup,
};
use cubecl_runtime::runtime::Runtime;
use parking_lot::Mutex;

use super::Onloaded;
use super::block::{ALLOCATING_STREAM, CubeBlock, Target, no_room, server_fault};
use crate::cube::{Kind, Reader};

static TRANSPORTS: LazyLock<Mutex<HashMap<WgpuDevice, Transport>>> = LazyLock::new(Mutex::default);

pub(super) struct Wgpu {
    reader: Reader,
    transport: Transport,
}

impl Wgpu {
    /// Starts the device in CubeCL's place if it still can, as nothing else shows wgpu's own.
    pub fn open(device: &WgpuDevice, reader: impl FnOnce() -> Reader) -> Result<Self, Fault> {
        let mut transports = TRANSPORTS.lock();
        let transport = match transports.get(device) {
            Some(known) => known.clone(),
            None if matches!(device.kind, WgpuDeviceKind::Existing(_)) => Transport::default(),
            None => match try_init_setup::<AutoGraphicsApi>(device, Default::default()) {
                Ok(setup) => Transport::new(&setup.adapter, setup.device, setup.queue)?,
                Err(WgpuInitError::Registration { .. }) => Transport::default(),
                Err(cause) => return Err(Transport::refusal(cause)),
            },
        };
        transports.insert(device.clone(), transport.clone());
        Ok(Self { reader: reader(), transport })
    }

    fn submit(&self, stream: StreamId) -> Result<(), Fault> {
        let Reader { client, device, .. } = self.reader.clone();
        Cube::drained(&device, stream, move || client.flush()).map_err(server_fault)
    }
}

impl Device<Onloaded> for Wgpu {
    fn capabilities(&self) -> Capabilities {
        Capabilities { tensors_outlive_leases: true, ..self.transport.capabilities() }
    }

    fn memory(&self) -> Option<DeviceMemory> {
        self.transport.memory()
    }

    fn host_access(&self) -> HostAccess {
        self.transport.host_access()
    }

    fn pin(&self, pages: &Pages) {
        self.transport.pin(pages);
    }

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<Onloaded>>, Fault> {
        let Self { reader, transport } = self;
        transport.has_room(bytes)?.then_some(()).ok_or_else(|| no_room(bytes))?;
        Ok(CubeBlock::allocate(reader, bytes, |handle| {
            let resource = reader.client.get_resource::<<WgpuRuntime as Runtime>::Server>(handle);
            let resource = resource.map_err(server_fault)?;
            let place = (resource.resource().buffer.clone(), resource.resource().offset);
            Ok(Buffer { place, transport: transport.clone() })
        })?)
    }

    fn reclaim(&self) {
        if let Err(fault) = self.free_pool(None) {
            tracing::warn!(%fault, "could not return memory to the driver");
        }
    }

    fn free_pool(&self, stream: Option<Stream>) -> Result<(), Fault> {
        // Fusion holds on to a dropped tensor until its queue is drained.
        self.submit(stream.map_or_else(StreamId::current, |it| StreamId { value: it.0 }))?;
        self.reader.held.clear();
        self.reader.client.memory_cleanup().map_err(server_fault)?;
        block_on(self.reader.client.sync()).map_err(server_fault)
    }

    fn fence(&self, stream: Stream) -> Result<Signal<Instant>, Fault> {
        self.submit(StreamId { value: stream.0 })?;
        Ok(signalled(Instant::now()))
    }
}

struct Buffer {
    /// The buffer that the block lies in, and where it starts there.
    place: (wgpu::Buffer, u64),
    transport: Transport,
}

impl Target for Buffer {
    fn write(block: Arc<CubeBlock<Self>>, chunk: Chunk) -> Result<Signal, Fault> {
        let view = block.view(chunk.offset, chunk.bytes.len() as u64);
        if block.target.transport.copy(&chunk, &block.target.place) {
            return Ok(signalled(()));
        }
        // wgpu keeps a copy of the bytes until the queue has reached them. Waiting for earlier work
        // bounds how many such copies there are.
        let client = &block.reader.client;
        let synced = ALLOCATING_STREAM.executes(|| {
            client.write(&view, Bytes::from_shared(chunk.bytes, AllocationProperty::Other));
            client.sync_buffers([&view])
        });
        Ok(Box::new(move || block_on(synced).map_err(server_fault)))
    }
}
