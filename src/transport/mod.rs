//! Moves bytes to a device and makes fences.

#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) mod cube;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod failures;
mod portable;
mod sharing;
#[cfg(test)]
pub(crate) mod simulated;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::sync::Arc;
use std::time::Instant;

use burn_backend::{Backend, DType, StreamId, TensorData, TensorPrimitive};
use serde::{Deserialize, Serialize};

use crate::storage::{Axes, Form, Padding, Pages};

/// The way in which weights reach the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TransportKind {
    /// Pinned host memory and a copy stream, which overlaps copies with compute.
    Cuda,
    /// The backend's own `from_data`, called when an op needs the weight.
    Portable,
}

/// Why the device, its driver or a worker failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Fault(pub String);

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

/// Blocks until something on the device has finished.
pub(crate) type Signal<T = ()> = Box<dyn FnOnce() -> Result<T, Fault> + Send>;

pub(crate) fn signalled<T: Send + 'static>(value: T) -> Signal<T> {
    Box::new(|| Ok(value))
}

/// The driver's figures for the whole device, over all processes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceMemory {
    pub free: u64,
    pub total: u64,
}

/// A weight or a piece of one, and where in a block it goes.
pub(crate) struct Parcel {
    pub offset: u64,
    pub bytes: bytes::Bytes,
}

pub(crate) trait Transport<B: Backend>: Send + Sync {
    fn kind(&self) -> TransportKind;

    fn padding(&self) -> Padding;

    /// Whether blocks are real memory that copies overwrite. If so, a result that aliases a
    /// weight is in danger, and the time that a copy takes tells the link's speed.
    fn copies_in_place(&self) -> bool;

    /// Whether the backend's ops, or the expansion of packed weights, may run on the CPU.
    fn may_compute_on_host(&self) -> bool {
        true
    }

    /// How many bytes could stream in the time it takes to look `bytes` up on the host instead.
    fn lookup_cost(&self, bytes: u64) -> u64;

    /// Whether a large matrix product is faster alone than fused with what follows it.
    fn has_faster_unfused_products(&self) -> bool {
        false
    }

    fn memory(&self) -> Option<DeviceMemory>;

    /// Tries once. The pages remember how it went.
    fn pin(&self, pages: &Pages);

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<B>>, Fault>;

    /// Hands the memory of dropped blocks back to the driver.
    fn reclaim(&self);

    /// An op has panicked, so the backend may never drop the weights that it was given.
    fn note_panic(&self) {}

    /// Sends off the stream's queued ops, and signals when they have run. The signal gives the
    /// moment at which the last of them was handed to the device.
    fn fence(&self, stream: StreamId) -> Result<Signal<Instant>, Fault>;
}

/// One device allocation.
pub(crate) trait Block<B: Backend>: Send + Sync {
    /// Starts copying, after all earlier copies. The signal keeps both ends alive until then.
    /// Only a transport that copies in place is given pieces.
    fn write(self: Arc<Self>, parcel: Parcel) -> Result<Signal, Fault>;

    /// A tensor over a weight whose copy has finished. No op will write to it in place.
    ///
    /// A packed weight is expanded into new memory instead, by an op on the caller's stream.
    /// `path` names the weight if that fails later.
    fn tensor(&self, offset: u64, form: &Form, axes: &Axes, path: &Arc<str>) -> TensorPrimitive<B>;
}

/// The fastest transport that `B` can use.
pub(crate) fn open<B: Backend>(device: &B::Device) -> Result<Arc<dyn Transport<B>>, Fault> {
    #[cfg(feature = "cuda")]
    if let Some(cuda) = cuda::Cuda::open::<B>(device)? {
        return Ok(Arc::new(cuda));
    }
    #[cfg(feature = "wgpu")]
    let upload_packed = wgpu::uploader::<B>(device);
    #[cfg(not(feature = "wgpu"))]
    let upload_packed = None;
    Ok(Arc::new(portable::Portable::<B>::new(device.clone(), upload_packed)))
}

/// An ordinary tensor, float or quantized.
pub(crate) fn upload<B: Backend>(data: TensorData, device: &B::Device) -> TensorPrimitive<B> {
    match data.dtype {
        DType::QFloat(_) => TensorPrimitive::QFloat(B::q_from_data(data, device)),
        _ => TensorPrimitive::Float(B::float_from_data(data, device)),
    }
}

/// Shows a tensor's stored axes in the order `axes`.
pub(crate) fn arrange<B: Backend>(stored: TensorPrimitive<B>, axes: &Axes) -> TensorPrimitive<B> {
    match (stored, axes.order()) {
        (stored, None) => stored,
        (TensorPrimitive::Float(it), Some(order)) => {
            TensorPrimitive::Float(B::float_permute(it, order))
        }
        (TensorPrimitive::QFloat(it), Some(order)) => {
            TensorPrimitive::QFloat(B::q_permute(it, order))
        }
    }
}
