//! What the runtime needs from a device: memory, copies and fences.

#[cfg(feature = "cuda")]
pub mod cuda;
pub mod table;

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

pub use crate::engine::Stream;
use crate::storage::{Form, HostAccess, Pages};
use crate::tensor::{Axes, Padding};

/// The way in which weights reach the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TransportKind {
    /// Pinned host memory and a copy stream, which overlaps copies with compute.
    Cuda,
    /// The backend's own `from_data`, called when an op needs the weight.
    Portable,
    /// Copies from wgpu's buffers in host memory, on the queue that computes.
    Wgpu,
    /// wgpu's `write_buffer`, which is several times slower. It serves a device on which buffers
    /// in host memory cannot be made.
    WgpuWrites,
}

#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub transport: TransportKind,
    pub padding: Padding,
    /// Whether blocks are real memory that copies overwrite. If so, a result that aliases a
    /// weight is in danger.
    pub copies_in_place: bool,
    /// Whether copies run beside compute. Only then does a copy's time tell the link's speed.
    pub overlaps_copies: bool,
    /// Whether the program may go on using a weight's tensor after its lease has ended. If so, only
    /// a resident weight is used where it lies, and its block is never refilled. A streamed weight
    /// is copied out of its block.
    pub tensors_outlive_leases: bool,
    /// Whether kernels can read pinned host memory, as [banks](crate::runtime::Bank) need.
    pub maps_host_memory: bool,
    /// Whether only part of RAM can be pinned. The staging ring is then pinned before any weight.
    pub limits_pinning: bool,
    /// Whether the backend's ops, or the expansion of packed weights, may run on the CPU.
    pub may_compute_on_host: bool,
    /// Looking up a table's rows on the host takes as long as streaming `lookup_latency_bytes +
    /// lookup_slowdown × the rows' bytes`.
    pub lookup_latency_bytes: u64,
    pub lookup_slowdown: u64,
}

impl Capabilities {
    pub const PORTABLE: Self = Self {
        transport: TransportKind::Portable,
        padding: Padding::None,
        copies_in_place: false,
        overlaps_copies: false,
        tensors_outlive_leases: false,
        maps_host_memory: false,
        limits_pinning: false,
        may_compute_on_host: true,
        lookup_latency_bytes: 0,
        lookup_slowdown: 1,
    };

    /// For a GPU whose blocks are real memory.
    pub const fn in_place(transport: TransportKind, padding: Padding) -> Self {
        Self {
            transport,
            padding,
            copies_in_place: true,
            may_compute_on_host: false,
            // A lookup on the host waits for the indices, and then uploads through `from_data`.
            lookup_latency_bytes: 4 << 20,
            lookup_slowdown: 64,
            ..Self::PORTABLE
        }
    }
}

/// A backend's tensor, which the core only holds and hands on.
pub trait Tensor: Clone + Send + Sync + 'static {}

impl<T: Clone + Send + Sync + 'static> Tensor for T {}

/// A device whose ops take tensors of the type `T`.
pub trait Device<T>: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Returns `None` if the device does not tell, or has failed.
    fn memory(&self) -> Option<DeviceMemory>;

    fn host_access(&self) -> HostAccess {
        HostAccess::default()
    }

    /// Pins the pages, unless that has been tried before. `Pages` records whether it worked.
    fn pin(&self, pages: &Pages);

    /// Pins the pages, and returns the address at which kernels can read them.
    fn map(&self, _: &Pages) -> Option<u64> {
        None
    }

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<T>>, Fault>;

    /// Hands the memory of dropped blocks back to the driver.
    fn reclaim(&self);

    /// Hands back the memory that the backend keeps for a stream's future tensors. The stream is
    /// the calling thread's unless one is given. It fails if an earlier op of that stream has.
    fn free_pool(&self, stream: Option<Stream>) -> Result<(), Fault>;

    /// An op has panicked, so the backend may never drop the weights that it was given.
    fn note_panic(&self) {}

    /// The calling thread is about to wait. Lets the backend go on with the ops that it has queued,
    /// without waiting for that.
    fn flush(&self) {}

    /// Sends off the stream's queued ops, and signals when no later copy can overtake them. The
    /// signal gives the moment at which the last of them was handed to the device.
    fn fence(&self, stream: Stream) -> Result<Signal<Instant>, Fault>;
}

/// One device allocation.
pub trait Block<T>: Send + Sync {
    /// Starts copying, after all earlier copies, and signals when no later op can overtake the copy.
    /// Both ends are kept alive until it has finished.
    /// Only a device that copies in place is given less than a whole weight.
    fn write(self: Arc<Self>, chunk: Chunk) -> Result<Signal, Fault>;

    /// A tensor over a weight whose copy has finished. No op will write to it in place.
    ///
    /// A packed weight is expanded into new memory instead, by an op on the caller's stream.
    /// `path` names the weight if that fails later.
    fn tensor(&self, offset: u64, form: &Form, axes: &Axes, path: &Arc<str>) -> T;

    /// Like [`tensor`](Self::tensor), for a weight whose memory will be refilled. Where tensors
    /// outlive leases, the result must be a copy, made by an op on the caller's stream.
    fn streamed_tensor(&self, offset: u64, form: &Form, axes: &Axes, path: &Arc<str>) -> T {
        self.tensor(offset, form, axes, path)
    }

    /// Bytes whose copy has finished, for a kernel that reads weights as they are stored. Returns
    /// `None` on a device that has no such kernels.
    fn stored(&self, _offset: u64, _len: usize) -> Option<Stored> {
        None
    }

    /// Its first bytes as they are now, whatever kernels are running.
    fn read(&self, _len: usize) -> Option<Vec<u8>> {
        None
    }
}

/// A weight's bytes on the device. They may be read only by ops that are queued within its lease.
pub enum Stored {
    /// The device is the CPU.
    Host(bytes::Bytes),
    /// The front end's own handle to them.
    Device(Box<dyn Any + Send>),
}

/// The driver's figures for the whole device, over all processes.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    pub free: u64,
    pub total: u64,
}

/// A weight or a piece of one, and where in a block it goes.
pub struct Chunk {
    pub offset: u64,
    pub bytes: bytes::Bytes,
}

/// Blocks until something on the device has finished.
pub type Signal<T = ()> = Box<dyn FnOnce() -> Result<T, Fault> + Send>;

pub fn signalled<T: Send + 'static>(value: T) -> Signal<T> {
    Box::new(|| Ok(value))
}

/// Why the device, its driver or a worker failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Fault(pub String);

impl Fault {
    /// Runs code that reports failure by panicking.
    pub fn catch<T>(run: impl FnOnce() -> Result<T, Self>) -> Result<T, Self> {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            Err(Self(text.unwrap_or("a panic without a message").to_owned()))
        })
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self(error.to_string())
    }
}
