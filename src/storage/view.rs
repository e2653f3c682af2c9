//! Views of a weight: their shapes, and their values worked out on the host.

use std::borrow::Cow;

use burn_backend::{Shape, Slice};

use super::{Axes, Layout};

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
        let mut walk = Walk::dense(shape);
        walk.apply(self);
        walk.shape()
    }
}

/// The elements that `axes` and then `views` show of a stored tensor, row-major and unpadded.
pub(super) fn evaluate(bytes: &[u8], layout: &Layout, axes: &Axes, views: &[View]) -> Vec<u8> {
    let element = layout.dtype.size();
    let dims = std::iter::zip(layout.shape.iter(), layout.strides());
    let dims: Vec<_> = dims.map(|(&len, stride)| Dim { len, stride: stride as isize }).collect();
    let mut walk = Walk { start: 0, dims: axes.arrange(&dims) };
    let mut bytes = Cow::Borrowed(bytes);
    for view in views {
        if matches!(view, View::Reshape(_)) {
            bytes = Cow::Owned(walk.collect(&bytes, element));
        }
        walk.apply(view);
    }
    walk.collect(&bytes, element)
}

#[derive(Clone, Copy)]
struct Dim {
    len: usize,
    stride: isize,
}

/// A strided path through a buffer, counted in elements.
struct Walk {
    start: isize,
    dims: Vec<Dim>,
}

impl Walk {
    fn dense(shape: &Shape) -> Self {
        let mut dims: Vec<_> = shape.iter().map(|&len| Dim { len, stride: 1 }).collect();
        for dim in (1..dims.len()).rev() {
            dims[dim - 1].stride = dims[dim].stride * dims[dim].len as isize;
        }
        Self { start: 0, dims }
    }

    fn shape(&self) -> Shape {
        self.dims.iter().map(|dim| dim.len).collect::<Vec<_>>().into()
    }

    /// A reshape takes the buffer to be dense.
    fn apply(&mut self, view: &View) {
        match view {
            View::SwapDims(first, second) => self.dims.swap(*first, *second),
            View::Permute(axes) => self.dims = axes.iter().map(|&axis| self.dims[axis]).collect(),
            View::Reshape(shape) => *self = Self::dense(shape),
            View::Expand(shape) => {
                let added = shape.len() - self.dims.len();
                self.dims.splice(..0, std::iter::repeat_n(Dim { len: 1, stride: 0 }, added));
                for (dim, &len) in self.dims.iter_mut().zip(shape.iter()) {
                    *dim = Dim { len, stride: if dim.len == len { dim.stride } else { 0 } };
                }
            }
            View::Slice(slices) => {
                slices.iter().enumerate().for_each(|(axis, slice)| self.slice(axis, slice));
            }
            View::Flip(axes) => {
                axes.iter().for_each(|&axis| self.slice(axis, &Slice::new(0, None, -1)));
            }
            View::Unfold { dim, size, step } => {
                let Dim { len, stride } = self.dims[*dim];
                let windows = (len + step).saturating_sub(*size) / step;
                self.dims[*dim] = Dim { len: windows, stride: stride * *step as isize };
                self.dims.push(Dim { len: *size, stride });
            }
        }
    }

    fn slice(&mut self, axis: usize, slice: &Slice) {
        let dim = &mut self.dims[axis];
        let range = slice.to_range(dim.len);
        let first = if slice.step < 0 { range.end.saturating_sub(1) } else { range.start };
        self.start += first as isize * dim.stride;
        *dim = Dim { len: slice.output_size(dim.len), stride: dim.stride * slice.step };
    }

    fn collect(&self, bytes: &[u8], element: usize) -> Vec<u8> {
        let count = self.shape().num_elements();
        let mut collected = Vec::with_capacity(count * element);
        if count > 0 {
            append(&self.dims, self.start, bytes, element, &mut collected);
        }
        collected
    }
}

fn append(dims: &[Dim], start: isize, bytes: &[u8], element: usize, out: &mut Vec<u8>) {
    let run = |len: usize| &bytes[start as usize * element..][..len * element];
    match dims {
        [] => out.extend_from_slice(run(1)),
        [Dim { len, stride: 1 }] => out.extend_from_slice(run(*len)),
        [outer, inner @ ..] => {
            for index in 0..outer.len as isize {
                append(inner, start + index * outer.stride, bytes, element, out);
            }
        }
    }
}
