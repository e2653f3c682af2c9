//! A weight's bytes on the device, for an op that is queued within its lease.

use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_offload_core::device::Stored;
use burn_offload_core::storage::{Form, HostWeight};
use burn_offload_core::tensor::{self as core, Axes};
use burn_offload_expansion::v11;
use burn_offload_kernels::WeightLayout;
use burn_std::Metadata;
use cubecl::server::Handle;

use super::{Reader, custom_op, wrap};

pub(crate) struct StoredWeight {
    pub reader: Reader,
    pub handle: Handle,
}

impl StoredWeight {
    pub fn of(stored: Stored) -> Self {
        let Stored::Device(weight) = stored else { unreachable!("the device is CubeCL's") };
        *weight.downcast().expect("its blocks give this type")
    }

    pub fn into_stored(self) -> Stored {
        Stored::Device(Box::new(self))
    }

    /// Of a plain weight. Neither it nor a view of it may outlive the lease.
    pub fn tensor<const D: usize>(self, form: &Form, axes: &Axes) -> Tensor<D> {
        Tensor::from_dispatch(wrap(self.reader.tensor_over(self.handle, form, axes)))
    }
}

/// `x × weight` in f32, for a few rows and a packed weight.
pub(crate) fn matvec<const D: usize>(
    x: Tensor<D>,
    weight: Arc<HostWeight>,
    stored: StoredWeight,
    layout: WeightLayout,
) -> Tensor<D> {
    let (rows, mut shape) = (x.shape().num_elements() / layout.shape[0], x.dims());
    shape[D - 1] = layout.shape[1];
    let launch = move |mut inputs: Vec<CubeTensor>| {
        let CubeTensor { client, handle, device, .. } = into_contiguous(inputs.remove(0));
        let output = client.empty(4 * rows * layout.shape[1]);
        let weight = (weight.form(), &layout, stored.handle.clone());
        v11::matvec(&client, weight, rows, handle, output.clone());
        let strides =
            core::Layout::new(shape.into(), core::DType::F32, core::Padding::None).strides();
        vec![CubeTensor::new(client, output, Metadata::new(shape, strides), device, DType::F32)]
    };
    let outputs = vec![(shape.into(), DType::F32)];
    Tensor::from_dispatch(custom_op(vec![x.into_dispatch()], outputs, launch).remove(0))
}
