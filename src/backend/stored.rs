//! Gives a kernel a weight's bytes as they are stored, so that nothing is expanded.

use burn_backend::Backend;
use burn_offload_core::device::Stored;
use burn_offload_core::tensor::Strided;
use burn_offload_kernels::WeightLayout;

use super::slices::{self, Narrowed};
use super::{Lazy, OffloadTensor, lease};
use crate::runtime::Lease;

pub(super) struct StoredWeight<B: Backend> {
    pub bytes: Stored,
    #[cfg(feature = "wgpu")]
    pub host: std::sync::Arc<burn_offload_core::storage::HostWeight>,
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
    let Some(layout) =
        strided(handle).and_then(|it| WeightLayout::of(handle.weight.host().form(), &it))
    else {
        return Err(weight);
    };
    let registration = handle.weight.registration().expect("it is offloaded");
    let lease = lease::take_stored::<B>(&handle.device, registration, input.bytes());
    Ok(StoredWeight {
        bytes: lease.stored(registration),
        #[cfg(feature = "wgpu")]
        host: registration.host().clone(),
        layout,
        lease,
    })
}

/// The handle, if the tensor is a weight that its runtime serves.
pub(super) fn offloaded<B: Backend>(tensor: &OffloadTensor<B>) -> Option<&Lazy<B>> {
    tensor.as_lazy().filter(|it| it.weight.registration().is_some() && !it.has_moved())
}

/// Where the handle's elements lie among the stored ones. Returns `None` if a view would copy them.
pub(super) fn strided<B: Backend>(handle: &Lazy<B>) -> Option<Strided> {
    let stored = handle.weight.host().form().strided(&handle.axes);
    handle.views.iter().try_fold(stored, |strided, view| view.without_copying(strided))
}
