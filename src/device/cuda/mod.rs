//! The CUDA transport. CubeCL allocates the blocks, so that its kernels can read them, and a
//! stream of our own fills them. Both fences are waited for on the host.

mod block;
pub(super) mod launch_errors;

use std::sync::{Arc, mpsc};
use std::time::Instant;

use burn_backend::{Backend, StreamId, TensorPrimitive};
use burn_offload_core::device::cuda::{CopyStream, check_compiler, kernel_cache, toolkit};
use burn_offload_core::device::{
    Block, Capabilities, Device, DeviceMemory, Fault, Signal, Stream, TransportKind,
};
use burn_offload_core::storage::Pages;
use burn_offload_core::tensor::Padding;
use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::cuda::CudaRuntime;
use cubecl::cuda::install::cuda_path;
use cubecl::future::block_on;
use cubecl::server::ComputeServer;

use super::cube::{BackendKind, CubeServer, FusionThread, lost_fence, server_fault};
use super::stream_id;
use block::CudaBlock;

/// CubeCL does so only if it is configured to. Call this before anything reads that config.
pub(super) fn keep_compiled_kernels<B: Backend>(device: &B::Device) {
    if BackendKind::<CudaRuntime>::device_of::<B>(device).is_some() {
        CubeClRuntimeConfig::storage().lock().get_or_insert_with(|| {
            let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
            let chosen = config.compilation.cache.take();
            config.compilation.cache = chosen.or_else(|| kernel_cache().map(CacheConfig::File));
            config.into()
        });
    }
}

/// Call it before the first op on `stream`.
pub(super) fn prepare<B: Backend>(device: &B::Device, stream: StreamId) {
    FusionThread::<CudaRuntime>::of::<B>(device);
    launch_errors::watch::<B>(device, stream);
}

pub(super) struct Cuda {
    server: Arc<CubeServer<CudaRuntime>>,
    copies: Arc<CopyStream>,
}

impl Cuda {
    /// Returns `None` if `B` is not one of Burn's CUDA backends.
    pub fn open<B: Backend>(of_backend: &B::Device) -> Result<Option<Self>, Fault> {
        let Some(device) = BackendKind::<CudaRuntime>::device_of::<B>(of_backend) else {
            return Ok(None);
        };
        // Opened first, as it reports a missing driver or card where CubeCL would panic.
        let copies = Arc::new(CopyStream::open(device.index)?);
        toolkit::load(cuda_path().as_deref())?;
        check_compiler(device.index)?;
        keep_compiled_kernels::<B>(of_backend);
        let server = CubeServer::<CudaRuntime>::new::<B>(of_backend, |view, block| {
            (block.ptr..block.ptr + block.size).contains(&view.ptr)
        });
        Ok(Some(Self { server, copies }))
    }
}

impl<B: Backend> Device<TensorPrimitive<B>> for Cuda {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            overlaps_copies: true,
            maps_host_memory: true,
            limits_pinning: self.copies.limits_pinning(),
            ..Capabilities::in_place(TransportKind::Cuda, Padding::CUDA)
        }
    }

    fn memory(&self) -> Option<DeviceMemory> {
        self.copies.memory().ok()
    }

    fn pin(&self, pages: &Pages) {
        self.copies.pin(pages);
    }

    fn map(&self, pages: &Pages) -> Option<u64> {
        self.copies.map(pages)
    }

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<TensorPrimitive<B>>>, Fault> {
        Ok(Arc::new(CudaBlock::allocate(self, bytes)?))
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
        let stream = stream_id(stream);
        let (sender, receiver) = mpsc::channel();
        // Queued behind the stream's launches. `client.sync` would wait for them to be made.
        self.server.after_ops(stream, move |server| {
            // `sync` would take a failed op's error, which is for its own reader to get.
            let is_healthy = server.memory_usage(stream).is_ok();
            let _ = sender.send((is_healthy.then(|| server.sync(stream)), Instant::now()));
        });
        let copies = self.copies.clone();
        Ok(Box::new(move || {
            copies.make_current()?;
            let (recorded, launched) = receiver.recv().map_err(lost_fence)?;
            match recorded {
                Some(recorded) => block_on(recorded).map_err(server_fault)?,
                None => copies.wait_for_every_stream()?,
            }
            Ok(launched)
        }))
    }
}
