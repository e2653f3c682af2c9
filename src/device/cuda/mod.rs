//! The CUDA transport. CubeCL allocates the blocks, so that its kernels can read them, and a
//! stream of our own fills them. Both fences are waited for on the host.

mod block;
mod fusion_thread;
pub(super) mod launch_errors;
mod leaks;

use std::any::Any;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use burn_backend::{Backend, Device as _, DeviceHandle, StreamId, TensorPrimitive};
use burn_offload_core::device::cuda::{CopyStream, check_compiler, kernel_cache, toolkit};
use burn_offload_core::device::{
    Block, Capabilities, Device, DeviceMemory, Fault, Signal, Stream, TransportKind,
};
use burn_offload_core::storage::Pages;
use burn_offload_core::tensor::Padding;
use cubecl::Runtime;
use cubecl::client::ComputeClient;
use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::cuda::install::cuda_path;
use cubecl::cuda::{CudaDevice, CudaRuntime};
use cubecl::future::block_on;
use cubecl::server::{ComputeServer, ServerError};

use super::cube::BackendKind;
use super::{free_pool, stream_id};
pub(crate) use fusion_thread::FusionThread;
use leaks::Leaks;

/// CubeCL has a pool for each stream. Blocks get one that no thread is likely to share, so that
/// activations never land in it and cleaning it leaves theirs alone.
const ALLOCATING_STREAM: StreamId = StreamId { value: u64::MAX };
/// A lookup on the host waits for the indices, in which time about this many bytes could stream,
/// and then uploads through `from_data`, which is about this many times slower than the link.
const LOOKUP_WAIT_BYTES: u64 = 4 << 20;
const LOOKUP_SLOWDOWN: u64 = 64;

fn server_fault(error: ServerError) -> Fault {
    Fault(format!("CubeCL reports: {error}"))
}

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
    FusionThread::of::<B>(device);
    launch_errors::watch::<B>(device, stream);
}

#[derive(Clone)]
pub(super) struct Cuda {
    device: CudaDevice,
    client: ComputeClient<CudaRuntime>,
    server: DeviceHandle<<CudaRuntime as Runtime>::Server>,
    kind: BackendKind<CudaRuntime>,
    /// `None` on the unfused backend.
    fusion_thread: Option<FusionThread>,
    copies: Arc<CopyStream>,
    leaks: Arc<Leaks>,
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
        let client = CudaRuntime::client(device);
        let (server, kind) = (DeviceHandle::new(device.to_id()), BackendKind::of::<B>(device));
        let fusion_thread = FusionThread::of::<B>(of_backend);
        let (device, leaks) = (device.clone(), Arc::default());
        Ok(Some(Self { device, client, server, kind, fusion_thread, copies, leaks }))
    }

    /// Returns at once. `then` runs when the ops queued on the stream so far have reached CubeCL.
    fn once_drained(&self, stream: StreamId, then: impl FnOnce() + Send + 'static) {
        let Some(thread) = &self.fusion_thread else { return stream.executes(then) };
        stream.executes(|| thread.queue_drained(then));
        thread.flush();
    }
}

impl<B: Backend> Device<TensorPrimitive<B>> for Cuda {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            transport: TransportKind::Cuda,
            padding: Padding::CUDA,
            copies_in_place: true,
            tensors_outlive_leases: false,
            maps_host_memory: true,
            limits_pinning: self.copies.limits_pinning(),
            may_compute_on_host: false,
            lookup_latency_bytes: LOOKUP_WAIT_BYTES,
            lookup_slowdown: LOOKUP_SLOWDOWN,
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
        Ok(Arc::new(ALLOCATING_STREAM.executes(|| self.allocate_block(bytes))?))
    }

    fn reclaim(&self) {
        self.drop_leaked_tensors();
        // Fusion holds on to a dropped tensor until its queue is drained.
        self.kind.drained(StreamId::current(), || ());
        let reclaimed = ALLOCATING_STREAM.executes(|| {
            self.client.memory_cleanup();
            self.client.flush()?;
            block_on(self.client.sync())
        });
        if let Err(error) = reclaimed {
            tracing::warn!(%error, "could not return memory to the driver");
        }
    }

    fn note_panic(&self) {
        self.leaks.note_panic();
    }

    fn free_pool(&self, stream: Option<Stream>) -> Result<(), Fault> {
        let device = (&self.device as &dyn Any).downcast_ref();
        free_pool::<B>(device.expect("it was opened for this backend"), stream)
    }

    fn flush(&self) {
        if let BackendKind::Fused(fusion) = &self.kind {
            fusion.flush_queue();
        }
        self.server.flush_queue();
    }

    fn fence(&self, stream: Stream) -> Result<Signal<Instant>, Fault> {
        let stream = stream_id(stream);
        let (sender, receiver) = mpsc::channel();
        let server = self.server.clone();
        // Queued behind the stream's launches. `client.sync` would wait for them to be made.
        self.once_drained(stream, move || {
            server.submit(move |server| {
                // `sync` would take a failed op's error, which is for its own reader to get.
                let is_healthy = server.memory_usage(stream).is_ok();
                let _ = sender.send((is_healthy.then(|| server.sync(stream)), Instant::now()));
            });
            server.flush_queue();
        });
        let copies = self.copies.clone();
        Ok(Box::new(move || {
            copies.make_current()?;
            let lost = |_| Fault("a thread of Burn's failed while making a fence".to_owned());
            let (recorded, launched) = receiver.recv().map_err(lost)?;
            match recorded {
                Some(recorded) => block_on(recorded).map_err(server_fault)?,
                None => copies.wait_for_every_stream()?,
            }
            Ok(launched)
        }))
    }
}
