//! Gives a kernel a weight's bytes as they are stored, so that nothing is expanded.

use burn_backend::Backend;
use burn_offload_core::device::Stored;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::{Layout, Padding, Strided};
use burn_offload_kernels::WeightLayout;

use super::slices::{self, Narrowed};
use super::{Lazy, OffloadTensor, lease};
use crate::runtime::Lease;

pub(super) struct StoredWeight<B: Backend> {
    pub bytes: Stored,
    pub layout: WeightLayout,
    /// It must outlive the call that queues the kernel.
    pub lease: Lease<B>,
}

/// Leases a matrix for a product with `input`. If no kernel can read it where it lies, this gives
/// the operand to use in its place.
pub(super) fn lease<B: Backend>(
    weight: OffloadTensor<B>,
    input: &OffloadTensor<B>,
) -> Result<StoredWeight<B>, OffloadTensor<B>> {
    // An op takes all its weights in one lease, which another weight as the input would prevent.
    let Some(handle) = offloaded(&weight).filter(|_| input.as_lazy().is_none()) else {
        return Err(weight);
    };
    let narrowed = match slices::narrow(handle) {
        Some(Narrowed { handle, tensor: Some(tensor) }) => {
            return Err(OffloadTensor::from_inner(handle.replay(tensor).tensor()));
        }
        narrowed => narrowed.map(|it| it.handle),
    };
    let handle = narrowed.as_ref().unwrap_or(handle);
    let Some(layout) = strided(handle).and_then(|it| matrix(handle.weight.host().form(), &it))
    else {
        return Err(weight);
    };
    let registration = handle.weight.registration().expect("it is offloaded");
    let lease = lease::take_stored::<B>(&handle.device, registration, input.bytes());
    Ok(StoredWeight { bytes: lease.stored(registration), layout, lease })
}

/// The handle, if the tensor is a weight that its runtime serves.
pub(super) fn offloaded<B: Backend>(tensor: &OffloadTensor<B>) -> Option<&Lazy<B>> {
    tensor.as_lazy().filter(|it| it.weight.registration().is_some() && !it.has_moved())
}

/// Where the handle's elements lie among the stored ones. Returns `None` if a view would copy them.
pub(super) fn strided<B: Backend>(handle: &Lazy<B>) -> Option<Strided> {
    let form = handle.weight.host().form();
    let stored = match form.codec() {
        // Packed rows have no padding.
        Some(_) => {
            let Layout { shape, dtype, .. } = &form.layout;
            Strided::new(&Layout::new(shape.clone(), *dtype, Padding::None), &handle.axes)
        }
        None => Strided::new(&form.layout, &handle.axes),
    };
    handle.views.iter().try_fold(stored, |strided, view| view.without_copying(strided))
}

/// The layout of a view that is one matrix of `form`, if kernels can read it.
pub(super) fn matrix(form: &Form, view: &Strided) -> Option<WeightLayout> {
    let shape = *view.shape().last_chunk()?;
    let (first, strides) = view.reshaped(&shape)?.forwards()?;
    let (dtype, codec) = (form.layout.dtype, form.codec());
    let layout = WeightLayout { dtype, codec, shape, first, strides: strides.try_into().ok()? };
    (view.shape().num_elements() == shape[0] * shape[1] && layout.is_readable()).then_some(layout)
}
