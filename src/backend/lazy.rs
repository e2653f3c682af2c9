//! A handle to an offloaded weight, with the views that have been taken of it.

use std::fmt;
use std::sync::Arc;

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, DType, ExecutionError, Shape, TensorData, TensorPrimitive};
use burn_offload_core::tensor::Axes;

use super::view::ViewKinds;
use super::{OffloadBackend, OffloadQuantizedTensor, OffloadTensor, Origin, quantized, view};
use crate::backend::{View, Weight};
use crate::convert::into_data;

#[derive(Clone)]
pub(crate) struct Lazy<B: Backend> {
    pub weight: Arc<Weight<B>>,
    /// The permutations that came before any other view. They go into the weight's strides. A
    /// quantized weight has none, as permuting it also changes its scheme.
    pub axes: Axes,
    /// The rest, which are replayed for each op.
    pub views: Vec<View>,
    pub shape: Shape,
    /// Differs from the weight's own after `to_device`.
    pub device: B::Device,
}

impl<B: Backend> Lazy<B> {
    pub fn new(weight: Arc<Weight<B>>, axes: Axes) -> Self {
        let shape = axes.arrange(&weight.host().layout().shape).into();
        Self { device: weight.device().clone(), weight, axes, views: Vec::new(), shape }
    }

    /// The lazy handle in `tensor`, if it is one.
    pub fn within(tensor: &TensorPrimitive<OffloadBackend<B>>) -> Option<&Self> {
        match tensor {
            TensorPrimitive::Float(float) => float.as_lazy(),
            TensorPrimitive::QFloat(quantized) => quantized.as_lazy(),
        }
    }

    pub fn into_primitive(self) -> TensorPrimitive<OffloadBackend<B>> {
        match self.is_quantized() {
            true => TensorPrimitive::QFloat(OffloadQuantizedTensor::lazy(self)),
            false => TensorPrimitive::Float(OffloadTensor::lazy(self)),
        }
    }

    pub fn is_quantized(&self) -> bool {
        self.weight.host().form().is_quantized()
    }

    pub fn dtype(&self) -> DType {
        *self.weight.dtype()
    }

    pub fn path(&self) -> &str {
        self.weight.path()
    }

    pub fn origin(&self) -> Origin {
        if self.view_kinds().is_permuted { Origin::PermutedWeight } else { Origin::Weight }
    }

    pub fn view_kinds(&self) -> ViewKinds {
        let stored = ViewKinds { is_permuted: self.axes.order().is_some(), is_strided: false };
        self.views.iter().fold(stored, ViewKinds::and)
    }

    pub fn has_moved(&self) -> bool {
        self.device != *self.weight.device()
    }

    pub(super) fn with_view(&self, view: View) -> Self {
        let mut viewed = Self { shape: view.shape_after(&self.shape), ..self.clone() };
        let rank = self.shape.num_dims();
        let last = self.views.last().and_then(|view| view.permutation(rank));
        match (view.permutation(rank), last) {
            (Some(order), _) if self.views.is_empty() && !self.is_quantized() => {
                viewed.axes = self.axes.then(&order);
            }
            // Saving a `Linear` undoes the transposition that loading it made.
            (Some(order), Some(last))
                if Axes::default().then(&last).then(&order).order().is_none() =>
            {
                viewed.views.pop();
            }
            _ => viewed.views.push(view),
        }
        viewed
    }

    /// The values, without touching the device. A quantized weight must have no views.
    pub fn to_data(&self) -> Result<TensorData, ExecutionError> {
        let (host, Self { axes, views, shape, .. }) = (self.weight.host(), self);
        let read = match self.is_quantized() {
            true => host.to_data().map(into_data),
            false => host.elements().map(|(bytes, layout)| {
                TensorData::from_bytes_vec(
                    view::evaluate(&bytes, &layout, axes, views),
                    shape.clone(),
                    self.dtype(),
                )
            }),
        };
        read.map_err(|error| ExecutionError::WithContext { reason: error.to_string() })
    }

    /// Applies this handle's views to `whole`, which is the weight with its axes permuted already.
    pub fn replay(&self, whole: TensorPrimitive<B>) -> TensorPrimitive<B> {
        let views = self.views.iter().cloned();
        match whole {
            TensorPrimitive::Float(it) => TensorPrimitive::Float(views.fold(it, apply::<B>)),
            TensorPrimitive::QFloat(it) => {
                TensorPrimitive::QFloat(views.fold(it, quantized::apply::<B>))
            }
        }
    }
}

impl<B: Backend> fmt::Debug for Lazy<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Offloaded({}, {:?}, {:?})", self.path(), self.shape, self.dtype())
    }
}

pub(super) fn apply<B: Backend>(tensor: FloatTensor<B>, view: View) -> FloatTensor<B> {
    match view {
        View::SwapDims(first, second) => B::float_swap_dims(tensor, first, second),
        View::Permute(axes) => B::float_permute(tensor, &axes),
        View::Reshape(shape) => B::float_reshape(tensor, shape),
        View::Expand(shape) => B::float_expand(tensor, shape),
        View::Slice(slices) => B::float_slice(tensor, &slices),
        View::Flip(axes) => B::float_flip(tensor, &axes),
        View::Unfold { dim, size, step } => B::float_unfold(tensor, dim, size, step),
    }
}
