//! The CUDA transport. CubeCL allocates the blocks, so that its kernels can read them, and a
//! stream of our own fills them. Both fences are waited for on the host.

mod block;
mod driver;
mod stranded;

use std::sync::{Arc, mpsc};
use std::time::Instant;

use burn_backend::{Backend, Device, DeviceHandle, StreamId};
use cubecl::Runtime;
use cubecl::client::ComputeClient;
use cubecl::cuda::{CudaDevice, CudaRuntime};
use cubecl::future::block_on;
use cubecl::server::{ComputeServer, ServerError};

use super::cube::Front;
use super::{Block, DeviceMemory, Fault, Signal, Transport, TransportKind};
use crate::storage::{Padding, Pages};
use driver::Link;
use stranded::Stranded;

/// CubeCL has a pool for each stream. Blocks get one that no thread is likely to share, so that
/// activations never land in it and cleaning it leaves theirs alone.
const ALLOCATING_STREAM: StreamId = StreamId { value: u64::MAX };
const HOPPER: i32 = 9;
/// A lookup on the host waits for the indices, in which time about this many bytes could stream,
/// and then uploads through `from_data`, which is about this many times slower than the link.
const LOOKUP_WAIT_BYTES: u64 = 4 << 20;
const LOOKUP_SLOWDOWN: u64 = 64;

impl From<ServerError> for Fault {
    fn from(error: ServerError) -> Self {
        Self(format!("CubeCL reports: {error}"))
    }
}

#[derive(Clone)]
pub(super) struct Cuda {
    device: CudaDevice,
    client: ComputeClient<CudaRuntime>,
    server: DeviceHandle<<CudaRuntime as Runtime>::Server>,
    front: Front<CudaRuntime>,
    link: Arc<Link>,
    stranded: Arc<Stranded>,
}

impl Cuda {
    /// Returns nothing if `B` is not one of Burn's CUDA backends.
    pub fn open<B: Backend>(device: &B::Device) -> Result<Option<Self>, Fault> {
        let Some(device) = Front::<CudaRuntime>::device_of::<B>(device) else { return Ok(None) };
        // Opened first, as it reports a missing driver or card where CubeCL would panic.
        let link = Arc::new(Link::open(device.index)?);
        let client = CudaRuntime::client(device);
        let (server, front) = (DeviceHandle::new(device.to_id()), Front::of::<B>(device));
        let (device, stranded) = (device.clone(), Arc::default());
        Ok(Some(Self { device, client, server, front, link, stranded }))
    }
}

impl<B: Backend> Transport<B> for Cuda {
    fn kind(&self) -> TransportKind {
        TransportKind::Cuda
    }

    fn padding(&self) -> Padding {
        Padding::CUDA
    }

    fn copies_in_place(&self) -> bool {
        true
    }

    fn may_compute_on_host(&self) -> bool {
        false
    }

    fn lookup_cost(&self, bytes: u64) -> u64 {
        LOOKUP_WAIT_BYTES + LOOKUP_SLOWDOWN * bytes
    }

    /// On Hopper, Burn's fastest kernels load through the tensor memory accelerator, and those
    /// cannot be fused. Other cards have not been measured, and are left to Burn.
    fn has_faster_unfused_products(&self) -> bool {
        self.link.generation == HOPPER && matches!(self.front, Front::Fused(_))
    }

    fn memory(&self) -> Option<DeviceMemory> {
        self.link.memory().ok()
    }

    fn pin(&self, pages: &Pages) {
        self.link.pin(pages);
    }

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<B>>, Fault> {
        Ok(Arc::new(ALLOCATING_STREAM.executes(|| self.allocate_block(bytes))?))
    }

    fn reclaim(&self) {
        self.forget_stranded_tensors();
        // Fusion holds on to a dropped tensor until its queue is drained.
        self.front.drained(StreamId::current(), || ());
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
        self.stranded.note_panic();
    }

    fn fence(&self, stream: StreamId) -> Result<Signal<Instant>, Fault> {
        let (sender, receiver) = mpsc::channel();
        let server = self.server.clone();
        // Queued behind the stream's launches. `client.sync` would wait for them to be made.
        self.front.drained(stream, move || {
            server.submit(move |server| {
                // `sync` would take a failed op's error, which is for its own reader to get.
                let is_healthy = server.memory_usage(stream).is_ok();
                let _ = sender.send((is_healthy.then(|| server.sync(stream)), Instant::now()));
            });
            server.flush_queue();
        });
        let link = self.link.clone();
        Ok(Box::new(move || {
            link.make_current()?;
            let lost = |_| Fault("CubeCL's thread failed while making a fence".to_owned());
            let (recorded, launched) = receiver.recv().map_err(lost)?;
            match recorded {
                Some(recorded) => block_on(recorded)?,
                None => link.wait_for_every_stream()?,
            }
            Ok(launched)
        }))
    }
}
