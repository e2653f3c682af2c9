//! What a front end must know of a kernel before it runs.

use burn_offload_core::tensor::{DType, Layout, Padding, Shape};

use crate::Spec;

#[derive(Clone, Debug)]
pub enum Output {
    /// The strides are in elements.
    New { spec: Spec, strides: Vec<usize> },
    /// The input with this index, which the kernel changes. No other tensor may share its memory.
    InPlace(usize),
}

impl Output {
    /// With the strides that CubeCL gives a new tensor.
    pub(super) fn padded(shape: impl Into<Shape>, dtype: DType) -> Self {
        let layout = Layout::new(shape.into(), dtype, Padding::CUDA);
        Self::New { strides: layout.strides(), spec: Spec { shape: layout.shape, dtype } }
    }
}

pub(crate) trait Described {
    fn name(&self) -> &'static str;

    /// `dtype` is the type of the op's activations.
    fn outputs(&self, dtype: DType) -> Vec<Output>;
}
