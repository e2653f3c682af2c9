//! Views of a weight: their shapes, and their values worked out on the host.

use std::borrow::Cow;

use burn_backend::{Shape, Slice};
use burn_offload_core::tensor::{Axes, Layout, Strided};

use crate::convert::ToBurn;

/// An op that only picks or rearranges elements.
#[derive(Clone, Debug)]
pub(crate) enum View {
    SwapDims(usize, usize),
    Permute(Vec<usize>),
    Reshape(Shape),
    Expand(Shape),
    Slice(Vec<Slice>),
    Flip(Vec<usize>),
    Unfold { dim: usize, size: usize, step: usize },
}

/// What the views since a tensor was last computed may have done to its strides.
#[derive(Clone, Copy, Default)]
pub(crate) struct ViewKinds {
    pub is_permuted: bool,
    /// Whether its elements may lie apart, backwards or on top of each other.
    pub is_strided: bool,
}

impl ViewKinds {
    pub fn and(self, view: &View) -> Self {
        match view {
            View::SwapDims(..) | View::Permute(_) => Self { is_permuted: true, ..self },
            View::Reshape(_) => self,
            _ => Self { is_strided: true, ..self },
        }
    }
}

impl View {
    /// The permutation that this view is, if it is one.
    pub fn permutation(&self, rank: usize) -> Option<Vec<usize>> {
        match self {
            Self::Permute(axes) => Some(axes.clone()),
            Self::SwapDims(first, second) => {
                let mut axes: Vec<_> = (0..rank).collect();
                axes.swap(*first, *second);
                Some(axes)
            }
            _ => None,
        }
    }

    pub fn shape_after(&self, shape: &Shape) -> Shape {
        if let Self::Reshape(shape) = self {
            return shape.clone();
        }
        let mut strided = Strided::dense(shape);
        self.apply(&mut strided);
        strided.shape().to_burn()
    }

    /// Returns `None` if the view may have to copy the elements.
    pub fn without_copying(&self, mut strided: Strided) -> Option<Strided> {
        if let Self::Reshape(shape) = self {
            return strided.reshaped(shape);
        }
        self.apply(&mut strided);
        Some(strided)
    }

    /// A reshape takes the buffer to be dense.
    fn apply(&self, strided: &mut Strided) {
        match self {
            Self::SwapDims(first, second) => strided.swap(*first, *second),
            Self::Permute(axes) => strided.permute(axes),
            Self::Reshape(shape) => *strided = Strided::dense(shape),
            Self::Expand(shape) => strided.expand(shape),
            Self::Slice(slices) => {
                for (axis, slice) in slices.iter().enumerate() {
                    strided.slice(axis, slice.to_range(strided.length(axis)), slice.step);
                }
            }
            Self::Flip(axes) => {
                axes.iter().for_each(|&it| strided.slice(it, 0..strided.length(it), -1))
            }
            Self::Unfold { dim, size, step } => strided.unfold(*dim, *size, *step),
        }
    }
}

/// The elements that `axes` and then `views` show of a stored tensor, row-major and unpadded.
pub(super) fn evaluate(bytes: &[u8], layout: &Layout, axes: &Axes, views: &[View]) -> Vec<u8> {
    let (mut strided, mut bytes) = (Strided::new(layout, axes), Cow::Borrowed(bytes));
    for view in views {
        if matches!(view, View::Reshape(_)) {
            bytes = Cow::Owned(strided.gather(&bytes, layout.dtype.size()));
        }
        view.apply(&mut strided);
    }
    strided.gather(&bytes, layout.dtype.size())
}
