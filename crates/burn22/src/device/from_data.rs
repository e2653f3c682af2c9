//! Weights on Flex, or on any backend that is not CubeCL's. Packed ones are expanded on the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use burn::backend::ops::{FloatTensorOps, QTensorOps};
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::tensor::Device;
use burn_offload_core::device::Stored;
use burn_offload_core::device::table::Slot;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::{Axes, Padding};

use super::Onloaded;
use super::portable::Uploader;
use crate::convert::into_data;

#[derive(Clone)]
pub(super) struct FromData {
    pub device: Device,
    /// Counts the weights that are still held when they are evicted.
    pub outlived: Arc<AtomicU64>,
}

/// Holding a reference also keeps ops from working in place.
pub(super) struct Uploaded {
    tensor: DispatchTensor,
    /// `None` if the backend borrows the bytes as NdArray does, and so never calls the tensor
    /// unique.
    outlived: Option<Arc<AtomicU64>>,
}

impl Drop for Uploaded {
    fn drop(&mut self) {
        if let Some(outlived) = &self.outlived {
            outlived.fetch_add(u64::from(!self.tensor.can_mut()), Relaxed);
        }
    }
}

impl Uploader for FromData {
    type Uploaded = Uploaded;
    const PADDING: Padding = Padding::None;

    fn stored(&self, slot: &Slot<Uploaded>) -> Stored {
        Stored::Host(slot.bytes())
    }

    fn tensor(&self, slot: &Slot<Uploaded>, form: &Form, axes: &Axes) -> Onloaded {
        let Self { device, outlived } = self;
        let from_data = match form.is_quantized() {
            true => Dispatch::q_from_data,
            false => Dispatch::float_from_data,
        };
        let upload = |bytes| from_data(into_data(form.to_data(bytes)), device.as_dispatch());
        let keep = |bytes| {
            let tensor = upload(bytes);
            Uploaded { outlived: tensor.can_mut().then(|| outlived.clone()), tensor }
        };
        let stored = match form.codec() {
            Some(_) => upload(slot.bytes()),
            None => slot.uploaded(keep).tensor.clone(),
        };
        Onloaded::Tensor(Box::new(axes.order().into_iter().fold(stored, Dispatch::float_permute)))
    }
}
