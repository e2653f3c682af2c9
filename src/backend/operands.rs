//! Turns an op's operands into tensors of the inner backend, leasing all its weights at once.

use burn_backend::tensor::{FloatTensor, QuantizedTensor};
use burn_backend::{Backend, Slice, TensorMetadata, TensorPrimitive};
use burn_offload_core::runtime::{OpKind, Request};
use burn_offload_core::tensor::Axes;

use super::lease::{self, isolate};
use super::slices::{self, Narrowed};
use super::{
    Adapted, Lazy, OffloadBackend, OffloadQuantizedTensor, OffloadTensor, QuantizedRepr, Repr,
};
use crate::device::arrange;
use crate::kernels::Value;
use crate::runtime::{Lease, Registration};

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

pub(super) enum Operand<'a, B: Backend> {
    Float(&'a OffloadTensor<B>),
    Quantized(&'a OffloadQuantizedTensor<B>),
}

impl<'a, B: Backend> Operand<'a, B> {
    pub fn of(tensor: &'a TensorPrimitive<OffloadBackend<B>>) -> Self {
        match tensor {
            TensorPrimitive::Float(float) => Self::Float(float),
            TensorPrimitive::QFloat(quantized) => Self::Quantized(quantized),
        }
    }

    #[inline]
    fn as_lazy(&self) -> Option<&'a Lazy<B>> {
        match self {
            Self::Float(float) => float.as_lazy(),
            Self::Quantized(quantized) => quantized.as_lazy(),
        }
    }

    #[inline]
    fn as_adapted(&self) -> Option<&'a Adapted<B>> {
        match self {
            Self::Float(float) => float.as_adapted(),
            Self::Quantized(_) => None,
        }
    }

    fn bytes(&self) -> u64 {
        match self {
            Self::Float(float) => float.bytes(),
            Self::Quantized(quantized) => quantized.shape().num_elements() as u64,
        }
    }
}

// Deriving these would ask the same of `B`.
impl<B: Backend> Copy for Operand<'_, B> {}

impl<B: Backend> Clone for Operand<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

/// An op's leased weights. It must outlive the call to the inner op.
pub(super) struct LeasedOperands<B: Backend> {
    /// One for each handle among the operands, last first.
    tensors: Vec<TensorPrimitive<B>>,
    /// What stands in for each operand that has an adapter, last first.
    shifted: Vec<OffloadTensor<B>>,
    leases: Vec<Lease<B>>,
}

impl<B: Backend> LeasedOperands<B> {
    #[inline]
    pub fn of<'a>(
        operands: impl Iterator<Item = Operand<'a, B>> + Clone,
        aliasing: Aliasing,
    ) -> Self {
        Self::for_op(operands, aliasing, OpKind::Builtin)
    }

    #[inline]
    pub fn for_op<'a>(
        operands: impl Iterator<Item = Operand<'a, B>> + Clone,
        aliasing: Aliasing,
        kind: OpKind,
    ) -> Self {
        if operands
            .clone()
            .any(|operand| operand.as_lazy().is_some() || operand.as_adapted().is_some())
        {
            return Self::of_weights(&operands.collect::<Vec<_>>(), aliasing, kind);
        }
        Self { tensors: Vec::new(), shifted: Vec::new(), leases: Vec::new() }
    }

    /// Runs one of the inner backend's ops, on whichever thread its leases ask for.
    #[inline]
    pub fn run<T: Send>(mut self, op: impl FnOnce(&mut Self) -> T + Send) -> T {
        match self.leases.iter().any(Lease::<B>::is_isolated) {
            true => isolate(|| op(&mut self)),
            false => op(&mut self),
        }
    }

    /// Operands must be taken in the order in which they were listed.
    #[inline]
    pub fn take(&mut self, operand: OffloadTensor<B>) -> FloatTensor<B> {
        match operand.0 {
            Repr::Resident(resident) => resident.into_inner(),
            Repr::Lazy(_) => self.tensors.pop().expect("every handle was listed").tensor(),
            Repr::Adapted(_) => {
                let shifted = self.shifted.pop().expect("every operand was listed");
                self.take(shifted)
            }
        }
    }

    /// The same for this crate's kernels.
    pub fn take_value(&mut self, operand: OffloadTensor<B>) -> Value<B> {
        match operand.0 {
            Repr::Resident(resident) => resident.into_value(),
            _ => Value::Inner(self.take(operand)),
        }
    }

    pub fn take_quantized(&mut self, operand: OffloadQuantizedTensor<B>) -> QuantizedTensor<B> {
        if let QuantizedRepr::Resident(resident) = operand.0 {
            return resident.into_inner();
        }
        match self.tensors.pop() {
            Some(TensorPrimitive::QFloat(quantized)) => quantized,
            _ => unreachable!("every handle was listed"),
        }
    }

    pub fn take_either(
        &mut self,
        operand: TensorPrimitive<OffloadBackend<B>>,
    ) -> TensorPrimitive<B> {
        match operand {
            TensorPrimitive::Float(float) => TensorPrimitive::Float(self.take(float)),
            TensorPrimitive::QFloat(it) => TensorPrimitive::QFloat(self.take_quantized(it)),
        }
    }

    fn of_weights<'a>(operands: &[Operand<'a, B>], aliasing: Aliasing, kind: OpKind) -> Self {
        let adapted = operands.iter().filter_map(Operand::as_adapted);
        let shifted = Vec::from_iter(adapted.map(Adapted::as_operand).rev());
        let mut stand_ins = shifted.iter().rev();
        let handle_of = |operand: &Operand<'a, B>| match operand.as_adapted() {
            Some(_) => stand_ins.next()?.as_lazy(),
            None => operand.as_lazy(),
        };
        let mut handles: Vec<_> = operands.iter().filter_map(handle_of).collect();
        let mut narrowed: Vec<_> = handles.iter().map(|handle| slices::narrow(handle)).collect();
        let mut wholes = vec![None; handles.len()];
        for (index, narrowed) in narrowed.iter_mut().enumerate() {
            if let Some(Narrowed { handle, tensor }) = narrowed {
                (handles[index], wholes[index]) = (handle, tensor.take());
            }
        }
        let inputs = operands.iter().filter(|operand| operand.as_lazy().is_none());
        let input_bytes = inputs.map(Operand::bytes).sum();

        // An expansion is new memory already.
        let needs_copy = |handle: &Lazy<B>| {
            aliasing == Aliasing::Possible
                && handle.weight.host().form().codec().is_none()
                && handle
                    .weight
                    .registration()
                    .is_some_and(Registration::<B>::is_overwritten_in_place)
        };
        // Burn has no op that copies a quantized tensor, so that copy comes from the host.
        let is_leased = |handle: &Lazy<B>| {
            !(handle.has_moved() || (handle.is_quantized() && needs_copy(handle)))
        };

        let stored_order = Axes::default();
        let (mut is_copied, mut leases) = (vec![false; handles.len()], Vec::new());
        for first in 0..handles.len() {
            if wholes[first].is_some() {
                continue;
            }
            let Lazy { weight, device, axes, .. } = handles[first];
            let Some(registered) = weight.registration().filter(|_| is_leased(handles[first]))
            else {
                wholes[first] = Some(weight.upload_for_op(device, axes));
                continue;
            };
            // One lease serves every operand from the same `Offload`.
            let (indices, requests): (Vec<_>, Vec<_>) = (first..handles.len())
                .filter(|&index| wholes[index].is_none())
                .filter_map(|index| {
                    let handle = handles[index];
                    let other = handle.weight.registration().filter(|_| is_leased(handle))?;
                    let axes = if needs_copy(handle) { &stored_order } else { &handle.axes };
                    other
                        .shares_runtime_with(registered)
                        .then_some((index, Request { weight: other, axes: Some(axes) }))
                })
                .unzip();
            let (lease, tensors) = lease::take::<B>(device, &requests, input_bytes, kind);
            leases.push(lease);
            for (index, tensor) in indices.into_iter().zip(tensors) {
                if needs_copy(handles[index]) {
                    registered.count_temporary_copy();
                    is_copied[index] = true;
                }
                wholes[index] = Some(tensor);
            }
        }

        let view =
            |((handle, whole), is_copied): ((&Lazy<B>, Option<TensorPrimitive<B>>), bool)| {
                let whole = whole.expect("every handle was served");
                handle.replay(match is_copied {
                    true => arrange::<B>(
                        TensorPrimitive::Float(copy::<B>(whole.tensor())),
                        &handle.axes,
                    ),
                    false => whole,
                })
            };
        let has_work = is_copied.contains(&true) || handles.iter().any(|it| !it.views.is_empty());
        let views = || handles.into_iter().zip(wholes).zip(is_copied).map(view).rev().collect();
        let is_isolated = has_work && leases.iter().any(Lease::<B>::is_isolated);
        let tensors = if is_isolated { isolate(views) } else { views() };
        Self { tensors, shifted, leases }
    }
}

/// Runs one of the inner backend's ops on floats.
pub(super) fn with_floats<B: Backend, const N: usize, T: Send>(
    tensors: [OffloadTensor<B>; N],
    aliasing: Aliasing,
    op: impl FnOnce([FloatTensor<B>; N]) -> T + Send,
) -> T {
    let operands = LeasedOperands::of(tensors.iter().map(Operand::Float), aliasing);
    operands.run(|operands| op(tensors.map(|tensor| operands.take(tensor))))
}

/// A copy in rows, bit for bit.
pub(super) fn copy<B: Backend>(tensor: FloatTensor<B>) -> FloatTensor<B> {
    let shape = tensor.shape();
    let everything: Vec<_> = shape.iter().map(|&len| Slice::from(0..len)).collect();
    let empty = B::float_empty(shape, &B::float_device(&tensor), tensor.dtype().into());
    B::float_slice_assign(empty, &everything, tensor)
}
