//! The decorator's quantized primitive.

use std::fmt;
use std::sync::Arc;

use burn_backend::quantization::QuantScheme;
use burn_backend::tensor::QuantizedTensor;
use burn_backend::{Backend, DType, QTensorPrimitive, Shape, TensorMetadata, TensorPrimitive};
use burn_std::quantization::{QuantAcc, QuantPropagation};

use super::{Aliasing, Lazy, LeasedOperands, OffloadBackend, Operand};
use crate::backend::View;
use crate::device::health::Batch;
use crate::runtime::ModelHandle;

/// The quantized primitive of [`OffloadBackend`](crate::OffloadBackend): a tensor of `B`, or a
/// handle to a weight that rests on the host.
#[derive(Clone)]
pub struct OffloadQuantizedTensor<B: Backend>(pub(crate) QuantizedRepr<B>);

#[derive(Clone)]
pub(crate) enum QuantizedRepr<B: Backend> {
    Resident(QuantizedResident<B>),
    Lazy(Arc<Lazy<B>>),
}

#[derive(Clone)]
pub(crate) struct QuantizedResident<B: Backend> {
    pub inner: QuantizedTensor<B>,
    /// Whether its bytes can be kept on the host. A permuted tensor's cannot, as CubeCL reads them
    /// back in a layout that it cannot load.
    pub can_move: bool,
    /// What it was before its first permutation, with the views since.
    unpermuted: Option<Box<(QuantizedTensor<B>, Vec<View>)>>,
    /// Set on a weight that a model keeps on the device.
    pub model_handle: Option<Arc<ModelHandle<B>>>,
    batch: Batch,
}

impl<B: Backend> QuantizedResident<B> {
    pub fn new(inner: QuantizedTensor<B>) -> Self {
        let batch = Batch::current::<B>(&B::q_device(&inner));
        Self { inner, can_move: true, unpermuted: None, model_handle: None, batch }
    }

    /// For a reshape or a permutation.
    pub fn view(mut self, view: View) -> Self {
        if !matches!(view, View::Reshape(_)) {
            self.can_move = false;
            self.unpermuted.get_or_insert_with(|| Box::new((self.inner.clone(), Vec::new())));
        }
        self.unpermuted.iter_mut().for_each(|it| it.1.push(view.clone()));
        let (can_move, unpermuted) = (self.can_move, self.unpermuted.take());
        Self { can_move, unpermuted, ..Self::new(apply::<B>(self.into_inner(), view)) }
    }

    pub fn into_inner(self) -> QuantizedTensor<B> {
        self.batch.assert_usable();
        self.inner
    }

    pub fn into_primitive(self) -> TensorPrimitive<OffloadBackend<B>> {
        TensorPrimitive::QFloat(OffloadQuantizedTensor(QuantizedRepr::Resident(self)))
    }
}

impl<B: Backend> OffloadQuantizedTensor<B> {
    pub(crate) fn from_inner(inner: QuantizedTensor<B>) -> Self {
        Self(QuantizedRepr::Resident(QuantizedResident::new(inner)))
    }

    pub(crate) fn lazy(lazy: Lazy<B>) -> Self {
        Self(QuantizedRepr::Lazy(Arc::new(lazy)))
    }

    pub(crate) fn as_lazy(&self) -> Option<&Lazy<B>> {
        match &self.0 {
            QuantizedRepr::Lazy(lazy) => Some(lazy),
            QuantizedRepr::Resident(_) => None,
        }
    }

    /// A tensor that stays right for as long as it is kept.
    pub(crate) fn into_inner(self) -> QuantizedTensor<B> {
        LeasedOperands::of([Operand::Quantized(&self)].into_iter(), Aliasing::Possible)
            .take_quantized(self)
    }

    /// For a reshape or a permutation, which a handle only notes.
    pub(super) fn view(self, view: View) -> Self {
        match self.0 {
            QuantizedRepr::Lazy(lazy) => Self::lazy(lazy.with_view(view)),
            QuantizedRepr::Resident(it) => Self(QuantizedRepr::Resident(it.view(view))),
        }
    }

    /// If its axes have been permuted, the tensor as it is stored and the views that lead from
    /// there.
    pub(super) fn unpermuted(&self) -> Option<(Self, Vec<View>)> {
        match &self.0 {
            QuantizedRepr::Resident(it) => {
                it.batch.assert_usable();
                let (stored, views) = *it.unpermuted.clone()?;
                Some((Self::from_inner(B::q_to_device(stored, &B::q_device(&it.inner))), views))
            }
            QuantizedRepr::Lazy(lazy) => lazy.view_kinds().is_permuted.then(|| {
                let stored = Lazy::new(lazy.weight.clone(), lazy.axes.clone());
                (Self::lazy(Lazy { device: lazy.device.clone(), ..stored }), lazy.views.clone())
            }),
        }
    }

    /// For an op that changes neither values nor strides.
    pub(super) fn annotate(
        self,
        op: impl FnOnce(QuantizedTensor<B>) -> QuantizedTensor<B>,
    ) -> Self {
        match self.0 {
            QuantizedRepr::Resident(it) => {
                Self(QuantizedRepr::Resident(QuantizedResident { inner: op(it.inner), ..it }))
            }
            QuantizedRepr::Lazy(_) => self,
        }
    }

    fn resident(&self) -> Option<&QuantizedTensor<B>> {
        match &self.0 {
            QuantizedRepr::Resident(QuantizedResident { inner, .. }) => Some(inner),
            QuantizedRepr::Lazy(_) => None,
        }
    }
}

pub(super) fn apply<B: Backend>(tensor: QuantizedTensor<B>, view: View) -> QuantizedTensor<B> {
    match view {
        View::SwapDims(first, second) => B::q_swap_dims(tensor, first, second),
        View::Permute(axes) => B::q_permute(tensor, &axes),
        View::Reshape(shape) => B::q_reshape(tensor, shape),
        _ => unreachable!("other views of a quantized tensor are taken at once"),
    }
}

impl<B: Backend> fmt::Debug for OffloadQuantizedTensor<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            QuantizedRepr::Resident(QuantizedResident { inner, .. }) => inner.fmt(f),
            QuantizedRepr::Lazy(lazy) => lazy.fmt(f),
        }
    }
}

impl<B: Backend> TensorMetadata for OffloadQuantizedTensor<B> {
    fn dtype(&self) -> DType {
        DType::QFloat(*self.scheme())
    }

    fn shape(&self) -> Shape {
        match &self.0 {
            QuantizedRepr::Resident(QuantizedResident { inner, .. }) => inner.shape(),
            QuantizedRepr::Lazy(lazy) => lazy.shape.clone(),
        }
    }
}

#[deny(clippy::missing_trait_methods)]
impl<B: Backend> QTensorPrimitive for OffloadQuantizedTensor<B> {
    fn scheme(&self) -> &QuantScheme {
        match &self.0 {
            QuantizedRepr::Resident(QuantizedResident { inner, .. }) => inner.scheme(),
            QuantizedRepr::Lazy(lazy) => match lazy.weight.dtype() {
                DType::QFloat(scheme) => scheme,
                _ => unreachable!("a quantized handle has a quantized weight"),
            },
        }
    }

    fn acc_precision(&self) -> QuantAcc {
        self.resident().map(QTensorPrimitive::acc_precision).unwrap_or_default()
    }

    fn propagation(&self) -> QuantPropagation {
        self.resident().map(QTensorPrimitive::propagation).unwrap_or_default()
    }

    fn default_scheme() -> QuantScheme {
        QuantizedTensor::<B>::default_scheme()
    }
}
