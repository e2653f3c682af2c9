//! The CUDA transport. CubeCL allocates the blocks, so that its kernels can read them, and a
//! stream of our own fills them. Both fences are waited for on the host.

mod driver;
mod front;

use std::any::Any;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, Device, DeviceHandle, StreamId};
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use cubecl::Runtime;
use cubecl::client::ComputeClient;
use cubecl::cuda::{CudaDevice, CudaRuntime};
use cubecl::future::block_on;
use cubecl::server::{ComputeServer, Handle, ServerError};

use super::{Block, DeviceMemory, Fault, Parcel, Signal, Transport, TransportKind};
use crate::storage::{Axes, Layout, Padding, Pages};
use driver::{DeviceSpan, Link};
use front::Front;

/// CubeCL has a pool for each stream. Blocks get one that no thread is likely to share, so that
/// activations never land in it and cleaning it leaves theirs alone.
const ALLOCATING_STREAM: StreamId = StreamId { value: u64::MAX };
const HOPPER: i32 = 9;
/// CubeCL's alignment on CUDA.
const ALIGNMENT: usize = 512;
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
    front: Front,
    link: Arc<Link>,
}

impl Cuda {
    /// Returns nothing if `B` is not one of Burn's CUDA backends.
    pub fn open<B: Backend>(device: &B::Device) -> Result<Option<Self>, Fault> {
        let device = (device as &dyn Any).downcast_ref::<CudaDevice>();
        let Some(device) = device.filter(|_| Front::serves::<B>()) else { return Ok(None) };
        // Opened first, as it reports a missing driver or card where CubeCL would panic.
        let link = Arc::new(Link::open(device.index)?);
        let client = CudaRuntime::client(device);
        let (server, front) = (DeviceHandle::new(device.to_id()), Front::of::<B>(device));
        Ok(Some(Self { device: device.clone(), client, server, front, link }))
    }

    fn allocate_block(&self, bytes: u64) -> Result<CudaBlock, Fault> {
        // CubeCL would only log a failure, on another thread.
        let free = self.link.memory()?.free;
        if bytes > free {
            return Err(Fault(format!("{bytes} bytes are needed and the card has {free} free")));
        }
        let client = &self.client;
        let handle = client.memory_persistent_allocation((), |()| client.empty(bytes as usize))?;
        let resource = Fault::catch(|| Ok(client.get_resource(handle.clone())?))?;
        let (address, length) = (resource.resource().ptr, resource.resource().size);
        // The allocation is ordered on CubeCL's stream, which ours knows nothing of.
        block_on(client.sync())?;
        if length < bytes {
            return Err(Fault(format!("CubeCL gave {length} bytes where {bytes} were asked for")));
        }
        Ok(CudaBlock { cuda: self.clone(), handle, address, bytes })
    }
}

impl<B: Backend> Transport<B> for Cuda {
    fn kind(&self) -> TransportKind {
        TransportKind::Cuda
    }

    fn padding(&self) -> Padding {
        Padding::Pitched(ALIGNMENT)
    }

    fn copies_in_place(&self) -> bool {
        true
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

struct CudaBlock {
    cuda: Cuda,
    handle: Handle,
    address: u64,
    bytes: u64,
}

// SAFETY: CubeCL gave this address for `handle` and its length was checked. The pool neither
// moves nor reuses memory while a handle to it lives.
unsafe impl DeviceSpan for CudaBlock {
    fn span(&self) -> (u64, u64) {
        (self.address, self.bytes)
    }
}

impl<B: Backend> Block<B> for CudaBlock {
    fn write(self: Arc<Self>, parcel: Parcel) -> Result<Signal, Fault> {
        self.cuda.link.copy(self.clone(), parcel)
    }

    fn tensor(&self, offset: u64, layout: &Layout, axes: &Axes) -> FloatTensor<B> {
        let Cuda { client, device, front, .. } = &self.cuda;
        // Kernels work in place only through a sole handle, and the block keeps another.
        let handle = self.handle.clone().offset_start(offset);
        let handle = handle.offset_end(self.bytes - offset - layout.padded_bytes() as u64);
        // With the permutation in the strides, Fusion sees the same ops as for a resident weight.
        let metadata = Metadata::new(axes.arrange(&layout.shape), axes.arrange(&layout.strides()));
        front.adopt::<B>(CubeTensor::new(
            client.clone(),
            handle,
            metadata,
            device.clone(),
            layout.dtype,
        ))
    }
}
