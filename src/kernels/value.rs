//! A float tensor on a device, as this crate's kernels take and give it.

use std::sync::{Arc, OnceLock};

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, DType, Shape, TensorMetadata};

use super::cuda::Direct;

#[derive(Clone, Debug)]
pub(crate) enum Value<B: Backend> {
    Inner(FloatTensor<B>),
    /// One that many kernels may read, as a weight is. Its clones share one [`Direct`] form.
    Constant(FloatTensor<B>, Arc<OnceLock<Option<Direct>>>),
    Direct(Direct),
}

impl<B: Backend> Value<B> {
    #[inline]
    pub fn into_inner(self) -> FloatTensor<B> {
        match self {
            Self::Inner(inner) | Self::Constant(inner, _) => inner,
            Self::Direct(direct) => direct.into_inner::<B>(),
        }
    }

    pub fn as_inner(&self) -> Option<&FloatTensor<B>> {
        match self {
            Self::Inner(inner) | Self::Constant(inner, _) => Some(inner),
            Self::Direct(_) => None,
        }
    }

    pub fn into_constant(self) -> Self {
        match self {
            Self::Inner(inner) => Self::Constant(inner, Arc::default()),
            other => other,
        }
    }

    /// Returns itself unless `B` is CUDA under Fusion.
    pub fn into_direct(self) -> Self {
        match self {
            Self::Inner(inner) => Direct::of::<B>(inner).map_or_else(Self::Inner, Self::Direct),
            Self::Constant(ref inner, ref direct) => {
                let direct = direct.get_or_init(|| Direct::of::<B>(inner.clone()).ok());
                direct.clone().map_or(self, Self::Direct)
            }
            Self::Direct(_) => self,
        }
    }

    /// For an op that changes neither values nor strides.
    pub fn annotate(self, op: impl FnOnce(FloatTensor<B>) -> FloatTensor<B>) -> Self {
        match self {
            Self::Inner(inner) => Self::Inner(op(inner)),
            Self::Constant(inner, direct) => Self::Constant(op(inner), direct),
            Self::Direct(_) => self,
        }
    }

    pub fn device(&self) -> B::Device {
        match self {
            Self::Inner(inner) | Self::Constant(inner, _) => B::float_device(inner),
            Self::Direct(direct) => direct.device::<B>(),
        }
    }
}

impl<B: Backend> TensorMetadata for Value<B> {
    fn dtype(&self) -> DType {
        match self {
            Self::Inner(inner) | Self::Constant(inner, _) => inner.dtype(),
            Self::Direct(direct) => direct.dtype(),
        }
    }

    fn shape(&self) -> Shape {
        match self {
            Self::Inner(inner) | Self::Constant(inner, _) => inner.shape(),
            Self::Direct(direct) => direct.shape(),
        }
    }

    fn rank(&self) -> usize {
        self.as_inner().map_or_else(|| self.shape().num_dims(), TensorMetadata::rank)
    }
}
