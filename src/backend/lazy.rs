//! A handle to an offloaded weight, with the views that have been taken of it.

use std::sync::Arc;

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, DType, ExecutionError, Shape, TensorData};

use super::Origin;
use crate::runtime::{Axes, View, Weight};

#[derive(Clone)]
pub(crate) struct Lazy<B: Backend> {
    pub weight: Arc<Weight<B>>,
    /// The permutations that came before any other view. They go into the weight's strides.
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

    pub fn dtype(&self) -> DType {
        self.weight.host().layout().dtype
    }

    pub fn path(&self) -> &str {
        self.weight.path()
    }

    pub fn origin(&self) -> Origin {
        let permutes = |view: &View| matches!(view, View::SwapDims(..) | View::Permute(_));
        match self.axes.order().is_some() || self.views.iter().any(permutes) {
            true => Origin::PermutedWeight,
            false => Origin::Weight,
        }
    }

    pub fn has_moved(&self) -> bool {
        self.device != *self.weight.device()
    }

    pub(super) fn with_view(&self, view: View) -> Self {
        let mut viewed = Self { shape: view.shape_after(&self.shape), ..self.clone() };
        match view.permutation(self.shape.num_dims()).filter(|_| self.views.is_empty()) {
            Some(order) => viewed.axes = self.axes.then(&order),
            None => viewed.views.push(view),
        }
        viewed
    }

    /// The values, without touching the device.
    pub fn to_data(&self) -> Result<TensorData, ExecutionError> {
        let read = self.weight.host().read(&self.axes, &self.views, self.shape.clone());
        read.map_err(|error| ExecutionError::WithContext { reason: error.to_string() })
    }

    /// Takes the views of `whole`, which is the weight with its axes in order.
    pub fn replay(&self, whole: FloatTensor<B>) -> FloatTensor<B> {
        self.views.iter().cloned().fold(whole, apply::<B>)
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
