//! The decorator's quantized primitive.

use std::fmt;
use std::sync::Arc;

use burn_backend::quantization::QuantScheme;
use burn_backend::tensor::QuantizedTensor;
use burn_backend::{Backend, DType, QTensorPrimitive, Shape, TensorMetadata, TensorPrimitive};
use burn_std::quantization::{QuantAcc, QuantPropagation};

use super::{Aliasing, Lazy, LeasedOperands, OffloadBackend, Operand};
use crate::backend::View;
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
    /// Not after a permutation, which CubeCL reads back in a layout that it cannot load.
    pub can_move: bool,
    /// Set on a weight that a model keeps on the device.
    pub model_handle: Option<Arc<ModelHandle<B>>>,
}

impl<B: Backend> QuantizedResident<B> {
    pub fn into_primitive(self) -> TensorPrimitive<OffloadBackend<B>> {
        TensorPrimitive::QFloat(OffloadQuantizedTensor(QuantizedRepr::Resident(self)))
    }
}

impl<B: Backend> OffloadQuantizedTensor<B> {
    pub(crate) fn from_inner(inner: QuantizedTensor<B>) -> Self {
        Self(QuantizedRepr::Resident(QuantizedResident {
            inner,
            can_move: true,
            model_handle: None,
        }))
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
            QuantizedRepr::Resident(QuantizedResident { inner, can_move, .. }) => {
                let can_move = can_move && matches!(view, View::Reshape(_));
                let inner = apply::<B>(inner, view);
                Self(QuantizedRepr::Resident(QuantizedResident {
                    inner,
                    can_move,
                    model_handle: None,
                }))
            }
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
