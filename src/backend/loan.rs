//! Turns an op's operands into tensors of the inner backend, leasing all its weights at once.

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, Slice, TensorMetadata};

use super::{Lazy, OffloadTensor, Repr};
use crate::runtime::{Axes, Lease, Request, arrange};

/// Whether anything that outlives an op can share memory with its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Aliasing {
    /// The op only reads its operands, and its results are new memory. It is handed the weights
    /// where they lie. A result that does alias one would change when that memory is reused.
    Never,
    /// The op may return or keep an operand, or a view of one. It is handed copies of the
    /// weights, which is always right and costs a copy on the device.
    Possible,
}

/// Must outlive the call to the inner op.
pub(super) struct Loan<B: Backend> {
    /// One for each handle among the operands, last first.
    tensors: Vec<FloatTensor<B>>,
    leases: Vec<Lease<B>>,
}

impl<B: Backend> Loan<B> {
    #[inline]
    pub fn of<'a>(
        operands: impl Iterator<Item = &'a OffloadTensor<B>> + Clone,
        aliasing: Aliasing,
    ) -> Self {
        if operands.clone().any(|operand| operand.as_lazy().is_some()) {
            return Self::of_weights(&operands.collect::<Vec<_>>(), aliasing);
        }
        Self { tensors: Vec::new(), leases: Vec::new() }
    }

    /// Operands must be taken in the order in which they were listed.
    #[inline]
    pub fn take(&mut self, operand: OffloadTensor<B>) -> FloatTensor<B> {
        match operand.0 {
            Repr::Resident(resident) => resident.inner,
            Repr::Lazy(_) => self.tensors.pop().expect("every handle was listed"),
        }
    }

    #[inline]
    pub fn has_leases(&self) -> bool {
        !self.leases.is_empty()
    }

    pub fn note_large_product(&mut self) {
        self.leases.iter_mut().for_each(|lease| lease.is_for_large_product = true);
    }

    fn of_weights(operands: &[&OffloadTensor<B>], aliasing: Aliasing) -> Self {
        let handles: Vec<_> = operands.iter().filter_map(|operand| operand.as_lazy()).collect();
        let inputs = operands.iter().filter(|operand| operand.as_lazy().is_none());
        let input_bytes =
            inputs.map(|it| it.shape().num_elements() * it.dtype().size()).sum::<usize>();

        let stored_order = Axes::default();
        let mut wholes = vec![None; handles.len()];
        let mut leases = Vec::new();
        for first in 0..handles.len() {
            if wholes[first].is_some() {
                continue;
            }
            let Lazy { weight, device, axes, .. } = handles[first];
            let Some(first_home) = weight.home().filter(|_| !handles[first].has_moved()) else {
                wholes[first] = Some(weight.upload_for_op(device, axes));
                continue;
            };
            // One lease serves every operand from the same `Offload`.
            let copies_out = aliasing == Aliasing::Possible && first_home.is_overwritten_in_place();
            let (indices, requests): (Vec<_>, Vec<_>) = (first..handles.len())
                .filter_map(|index| {
                    let handle = handles[index];
                    let home = handle.weight.home().filter(|_| !handle.has_moved())?;
                    let axes = if copies_out { &stored_order } else { &handle.axes };
                    home.shares_runtime_with(first_home).then_some((index, Request { home, axes }))
                })
                .unzip();
            let (lease, tensors) = Lease::take(&requests, input_bytes as u64);
            leases.push(lease);
            for (index, mut tensor) in indices.into_iter().zip(tensors) {
                if copies_out {
                    first_home.count_temporary_copy();
                    tensor = arrange::<B>(copy::<B>(tensor), &handles[index].axes);
                }
                wholes[index] = Some(tensor);
            }
        }

        let viewed = std::iter::zip(handles, wholes)
            .map(|(handle, whole)| handle.replay(whole.expect("every handle was served")));
        let mut tensors: Vec<_> = viewed.collect();
        tensors.reverse();
        Self { tensors, leases }
    }
}

/// A copy with the same strides, bit for bit.
fn copy<B: Backend>(tensor: FloatTensor<B>) -> FloatTensor<B> {
    let shape = tensor.shape();
    let everything: Vec<_> = shape.iter().map(|&len| Slice::from(0..len)).collect();
    let empty = B::float_empty(shape, &B::float_device(&tensor), tensor.dtype().into());
    B::float_slice_assign(empty, &everything, tensor)
}
