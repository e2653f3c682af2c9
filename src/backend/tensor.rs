//! The decorator's float primitive.

use std::fmt;
use std::sync::Arc;

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, DType, Shape, TensorMetadata};
use burn_offload_core::tensor::Axes;

use super::view::ViewKinds;
use super::{Adapted, Lazy};
use crate::backend::View;
use crate::device::health::Batch;
use crate::kernels::Value;
use crate::runtime::ModelHandle;

/// The float primitive of [`OffloadBackend`](crate::OffloadBackend): a tensor of `B`, or a handle
/// to a weight that rests on the host.
#[derive(Clone)]
pub struct OffloadTensor<B: Backend>(pub(crate) Repr<B>);

#[derive(Clone)]
pub(crate) enum Repr<B: Backend> {
    Resident(Resident<B>),
    Lazy(Arc<Lazy<B>>),
    Adapted(Arc<Adapted<B>>),
}

#[derive(Clone)]
pub(crate) struct Resident<B: Backend> {
    pub value: Value<B>,
    /// Set when the tensor was made by permuting another. Backends hide their strides, and a
    /// weight that is offloaded later must get the same ones back to get the same kernels.
    pub axes: Axes,
    /// Set on a weight that a model keeps on the device.
    pub model_handle: Option<Arc<ModelHandle<B>>>,
    pub origin: Origin,
    pub view_kinds: ViewKinds,
    pub batch: Batch,
}

impl<B: Backend> Resident<B> {
    pub fn new(value: Value<B>) -> Self {
        let (batch, (axes, view_kinds)) =
            (Batch::current::<B>(&value.device()), Default::default());
        Self { value, axes, model_handle: None, origin: Origin::Other, view_kinds, batch }
    }

    #[inline]
    pub fn into_value(self) -> Value<B> {
        self.batch.assert_usable();
        self.value
    }

    #[inline]
    pub fn into_inner(self) -> FloatTensor<B> {
        self.into_value().into_inner()
    }
}

/// What a tensor is, or is a view of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    /// Anything that never passed through an `Offload`.
    Other,
    Weight,
    /// A weight that may not be row-major.
    PermutedWeight,
}

impl<B: Backend> OffloadTensor<B> {
    /// Wraps a tensor of the inner backend. For the other direction, see
    /// [`OffloadBackend::with_inner`](crate::OffloadBackend::with_inner).
    pub fn from_inner(inner: FloatTensor<B>) -> Self {
        Self::from_value(Value::Inner(inner))
    }

    pub(crate) fn from_value(value: Value<B>) -> Self {
        Self(Repr::Resident(Resident::new(value)))
    }

    /// Changes only the form in which a tensor on the device is held.
    pub(crate) fn map_value(self, map: impl FnOnce(Value<B>) -> Value<B>) -> Self {
        match self.0 {
            Repr::Resident(it) => Self(Repr::Resident(Resident { value: map(it.value), ..it })),
            Repr::Lazy(_) | Repr::Adapted(_) => self,
        }
    }

    pub(crate) fn lazy(lazy: Lazy<B>) -> Self {
        Self(Repr::Lazy(Arc::new(lazy)))
    }

    pub(crate) fn as_lazy(&self) -> Option<&Lazy<B>> {
        match &self.0 {
            Repr::Lazy(lazy) => Some(lazy),
            _ => None,
        }
    }

    pub(crate) fn as_adapted(&self) -> Option<&Adapted<B>> {
        match &self.0 {
            Repr::Adapted(adapted) => Some(adapted),
            _ => None,
        }
    }

    pub(crate) fn without_adapters(self) -> Self {
        self.as_adapted().map(|adapted| adapted.base.clone()).unwrap_or(self)
    }

    pub(super) fn with_origin(mut self, origin: Origin) -> Self {
        if let Repr::Resident(resident) = &mut self.0 {
            resident.origin = origin;
        }
        self
    }

    pub(super) fn origin(&self) -> Origin {
        match &self.0 {
            Repr::Resident(resident) => resident.origin,
            Repr::Lazy(lazy) => lazy.origin(),
            Repr::Adapted(adapted) => adapted.base.origin(),
        }
    }

    pub(super) fn view_kinds(&self) -> ViewKinds {
        match &self.0 {
            Repr::Resident(resident) => resident.view_kinds,
            Repr::Lazy(lazy) => lazy.view_kinds(),
            Repr::Adapted(adapted) => adapted.base.view_kinds(),
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        (self.shape().num_elements() * self.dtype().size()) as u64
    }

    pub(super) fn device(&self) -> B::Device {
        match &self.0 {
            Repr::Resident(resident) => resident.value.device(),
            Repr::Lazy(lazy) => lazy.device.clone(),
            Repr::Adapted(adapted) => adapted.base.device(),
        }
    }

    pub(super) fn view(self, view: View) -> Self {
        self.view_by(view, super::lazy::apply::<B>)
    }

    /// A handle only notes the view. Taking it now would hold the weight on the device.
    pub(super) fn view_by(
        self,
        view: View,
        op: impl FnOnce(FloatTensor<B>, View) -> FloatTensor<B>,
    ) -> Self {
        match self.0 {
            Repr::Lazy(lazy) => Self::lazy(lazy.with_view(view)),
            Repr::Adapted(adapted) => adapted.view(view),
            Repr::Resident(viewed) => {
                let (mut origin, view_kinds) = (viewed.origin, viewed.view_kinds.and(&view));
                let axes = view.permutation(viewed.value.rank()).map(|it| viewed.axes.then(&it));
                if axes.is_some() && origin == Origin::Weight {
                    origin = Origin::PermutedWeight;
                }
                let (view, axes) = (
                    Resident::new(Value::Inner(op(viewed.into_inner(), view))),
                    axes.unwrap_or_default(),
                );
                Self(Repr::Resident(Resident { axes, origin, view_kinds, ..view }))
            }
        }
    }

    /// For an op that changes neither values nor strides, and so means nothing to a handle.
    pub(super) fn annotate(self, op: impl FnOnce(FloatTensor<B>) -> FloatTensor<B>) -> Self {
        self.map_value(|value| value.annotate(op))
    }
}

impl<B: Backend> TensorMetadata for OffloadTensor<B> {
    fn dtype(&self) -> DType {
        match &self.0 {
            Repr::Resident(resident) => resident.value.dtype(),
            Repr::Lazy(lazy) => lazy.dtype(),
            Repr::Adapted(adapted) => adapted.base.dtype(),
        }
    }

    fn shape(&self) -> Shape {
        match &self.0 {
            Repr::Resident(resident) => resident.value.shape(),
            Repr::Lazy(lazy) => lazy.shape.clone(),
            Repr::Adapted(adapted) => adapted.base.shape(),
        }
    }

    fn rank(&self) -> usize {
        match &self.0 {
            Repr::Resident(resident) => resident.value.rank(),
            Repr::Lazy(lazy) => lazy.shape.num_dims(),
            Repr::Adapted(adapted) => adapted.base.rank(),
        }
    }
}

impl<B: Backend> fmt::Debug for OffloadTensor<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Repr::Resident(resident) => resident.value.fmt(f),
            Repr::Lazy(lazy) => lazy.fmt(f),
            Repr::Adapted(adapted) => write!(f, "Adapted({:?})", adapted.base),
        }
    }
}
