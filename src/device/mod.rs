//! The core's `Device` for each of Burn's backends.

#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) mod cube;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod health;
mod portable;
mod sharing;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::sync::Arc;

use burn_backend::{Backend, DType, StreamId, TensorPrimitive};
use burn_offload_core::device::{Device, Fault, Stream};
use burn_offload_core::tensor::{Axes, HostTensor};

use crate::convert::into_data;

/// With the fastest transport that `B` can use.
pub(crate) fn open<B: Backend>(
    device: &B::Device,
) -> Result<Arc<dyn Device<TensorPrimitive<B>>>, Fault> {
    #[cfg(feature = "cuda")]
    if let Some(cuda) = cuda::Cuda::open::<B>(device)? {
        return Ok(Arc::new(cuda));
    }
    #[cfg(feature = "wgpu")]
    if let Some(wgpu) = wgpu::Wgpu::open::<B>(device)? {
        return Ok(Arc::new(wgpu));
    }
    Ok(Arc::new(portable::Portable::<B>::new(device.clone())))
}

/// An ordinary tensor, float or quantized.
pub(crate) fn upload<B: Backend>(tensor: HostTensor, device: &B::Device) -> TensorPrimitive<B> {
    let data = into_data(tensor);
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

/// [`Device::free_pool`] for any backend.
fn free_pool<B: Backend>(device: &B::Device, stream: Option<Stream>) -> Result<(), Fault> {
    // The first sync sends queued drops off, and the second waits for the memory to go.
    let free = || {
        let sent = health::sync_quietly::<B>(device);
        B::memory_cleanup(device);
        sent.and(health::sync_quietly::<B>(device))
    };
    stream.map_or_else(free, |it| stream_id(it).executes(free))
}

fn stream_id(stream: Stream) -> StreamId {
    StreamId { value: stream.0 }
}
