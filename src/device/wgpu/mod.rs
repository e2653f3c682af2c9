//! The wgpu transport. Copies and kernels share wgpu's one queue, which runs them in order. So both
//! fences pass once the work before them has been submitted, and the host runs ahead of the GPU.

mod block;
pub(super) mod launch_errors;
mod start;

use std::sync::{Arc, mpsc};
use std::time::Instant;

use burn_backend::{Backend, StreamId, TensorPrimitive};
use burn_offload_core::device::{Block, Capabilities, Device, DeviceMemory, Fault, Signal, Stream};
use burn_offload_core::storage::{HostAccess, Pages};
use burn_offload_wgpu::v29::Transport;
use cubecl::server::ComputeServer;
use cubecl::wgpu::WgpuRuntime;

use super::cube::{BackendKind, CubeServer, FusionThread, lost_fence};
use super::stream_id;
use block::WgpuBlock;
use start::transport_of;

type Kind = BackendKind<WgpuRuntime>;

/// Call it before anything else uses the device. A failure is left for Burn to report.
pub(super) fn start<B: Backend>(device: &B::Device) {
    drop(Kind::device_of::<B>(device).map(transport_of));
}

/// Call it before the first op on `stream`.
pub(super) fn prepare<B: Backend>(device: &B::Device, stream: StreamId) {
    FusionThread::<WgpuRuntime>::of::<B>(device);
    launch_errors::watch::<B>(device, stream);
}

pub(super) struct Wgpu {
    server: Arc<CubeServer<WgpuRuntime>>,
    transport: Transport,
}

impl Wgpu {
    /// Returns `None` if `B` is not one of Burn's wgpu backends.
    pub fn open<B: Backend>(of_backend: &B::Device) -> Result<Option<Self>, Fault> {
        let Some(device) = Kind::device_of::<B>(of_backend) else { return Ok(None) };
        let transport = transport_of(device)?;
        let server = CubeServer::<WgpuRuntime>::new::<B>(of_backend, |view, block| {
            view.buffer == block.buffer
        });
        Ok(Some(Self { server, transport }))
    }
}

impl<B: Backend> Device<TensorPrimitive<B>> for Wgpu {
    fn capabilities(&self) -> Capabilities {
        self.transport.capabilities()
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

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<TensorPrimitive<B>>>, Fault> {
        Ok(Arc::new(WgpuBlock::allocate(self, bytes)?))
    }

    fn reclaim(&self) {
        self.server.reclaim();
    }

    fn note_panic(&self) {
        self.server.note_panic();
    }

    fn free_pool(&self, stream: Option<Stream>) -> Result<(), Fault> {
        self.server.free_pool::<B>(stream)
    }

    fn flush(&self) {
        self.server.flush();
    }

    fn fence(&self, stream: Stream) -> Result<Signal<Instant>, Fault> {
        let (stream, (sender, receiver)) = (stream_id(stream), mpsc::channel());
        self.server.after_ops(stream, move |server| {
            submit(server, stream);
            let _ = sender.send(Instant::now());
        });
        Ok(Box::new(move || receiver.recv().map_err(lost_fence)))
    }
}

/// Hands the stream's tasks to wgpu's queue. `flush` would also take a failed op's error, which is
/// for its own reader to get.
fn submit(server: &mut impl ComputeServer, stream: StreamId) {
    drop(server.memory_usage(stream));
}
