//! The core's `Device` for each of Burn's.

#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod block;
#[cfg(feature = "cuda")]
mod cuda;
mod from_data;
mod portable;
#[cfg(all(test, any(feature = "cuda", feature = "wgpu")))]
mod tests;
#[cfg(feature = "cube")]
mod uploads;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use burn::backend::DispatchTensor;
use burn::tensor::Tensor;
use burn_offload_core::device::{Device, Fault};

#[cfg(feature = "cube")]
use crate::cube::{self, Reader};
use portable::Portable;

/// A weight on the device. The core keeps clones of the resident ones.
#[derive(Clone)]
pub(crate) enum Onloaded {
    Tensor(Box<DispatchTensor>),
    /// Fusion gets a new tensor over it for each `val()`. It can lose a tensor whose last clone one
    /// thread drops just as another queues an op on it.
    #[cfg(feature = "cube")]
    Shared(Box<burn_cubecl::tensor::CubeTensor>),
}

impl Onloaded {
    pub fn into_tensor<const D: usize>(self) -> Tensor<D> {
        Tensor::from_dispatch(match self {
            Self::Tensor(tensor) => *tensor,
            #[cfg(feature = "cube")]
            Self::Shared(tensor) => cube::wrap(*tensor),
        })
    }
}

pub(crate) type Transport = Arc<dyn Device<Onloaded>>;

/// The fastest that `device` can use. `outlived` counts weights that are held beyond the budget.
pub(crate) fn open(
    device: &burn::tensor::Device,
    outlived: &Arc<AtomicU64>,
) -> Result<Transport, Fault> {
    #[cfg(feature = "cube")]
    if let Some(cube) = cube::device_of(device) {
        let reader = || Reader::new(cube, outlived.clone());
        if let burn_cubecl::CubeDevice::Cuda(card) = cube {
            #[cfg(feature = "cuda")]
            return Ok(Arc::new(cuda::Cuda::open(card.index, reader)?));
            #[cfg(not(feature = "cuda"))]
            return Err(Fault(format!("{card:?} needs the feature `cuda` of burn-offload-22")));
        }
        #[cfg(feature = "wgpu")]
        if let burn_cubecl::CubeDevice::Wgpu(adapter) = cube {
            return Ok(Arc::new(wgpu::Wgpu::open(adapter, reader)?));
        }
        return Ok(Arc::new(Portable::new(device, uploads::Uploads::new(reader()))));
    }
    // Without the feature, this crate cannot name that variant.
    if format!("{:?}", device.as_dispatch()).starts_with("Cube") {
        return Err(Fault(format!(
            "{device:?} needs the feature `cuda`, `wgpu` or `cube` of burn-offload-22"
        )));
    }
    let uploader = from_data::FromData { device: device.clone(), outlived: outlived.clone() };
    Ok(Arc::new(Portable::new(device, uploader)))
}
