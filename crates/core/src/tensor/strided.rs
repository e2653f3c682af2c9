//! Views of a buffer by strides, and their elements gathered on the host.

use std::ops::Range;

use super::{Axes, Layout, Shape};

#[derive(Clone, Copy)]
struct Dim {
    len: usize,
    stride: isize,
}

/// A start and strides, counted in elements.
pub struct Strided {
    start: isize,
    dims: Vec<Dim>,
}

impl Strided {
    /// A stored tensor as `axes` shows it.
    pub fn new(layout: &Layout, axes: &Axes) -> Self {
        let dims = std::iter::zip(layout.shape.iter(), layout.strides());
        let dims: Vec<_> =
            dims.map(|(&len, stride)| Dim { len, stride: stride as isize }).collect();
        Self { start: 0, dims: axes.arrange(&dims) }
    }

    pub fn dense(shape: &[usize]) -> Self {
        let mut dims: Vec<_> = shape.iter().map(|&len| Dim { len, stride: 1 }).collect();
        for dim in (1..dims.len()).rev() {
            dims[dim - 1].stride = dims[dim].stride * dims[dim].len as isize;
        }
        Self { start: 0, dims }
    }

    pub fn shape(&self) -> Shape {
        self.dims.iter().map(|dim| dim.len).collect::<Vec<_>>().into()
    }

    pub fn length(&self, axis: usize) -> usize {
        self.dims[axis].len
    }

    pub fn swap(&mut self, first: usize, second: usize) {
        self.dims.swap(first, second);
    }

    pub fn permute(&mut self, axes: &[usize]) {
        self.dims = axes.iter().map(|&axis| self.dims[axis]).collect();
    }

    pub fn expand(&mut self, shape: &[usize]) {
        let added = shape.len() - self.dims.len();
        self.dims.splice(..0, std::iter::repeat_n(Dim { len: 1, stride: 0 }, added));
        for (dim, &len) in self.dims.iter_mut().zip(shape) {
            *dim = Dim { len, stride: if dim.len == len { dim.stride } else { 0 } };
        }
    }

    /// A negative step begins at the range's end.
    pub fn slice(&mut self, axis: usize, range: Range<usize>, step: isize) {
        let dim = &mut self.dims[axis];
        let first = if step < 0 { range.end.saturating_sub(1) } else { range.start };
        self.start += first as isize * dim.stride;
        *dim = Dim { len: range.len().div_ceil(step.unsigned_abs()), stride: dim.stride * step };
    }

    /// The axis then counts windows, and a new last one runs through each.
    pub fn unfold(&mut self, axis: usize, size: usize, step: usize) {
        let Dim { len, stride } = self.dims[axis];
        let windows = (len + step).saturating_sub(size) / step;
        self.dims[axis] = Dim { len: windows, stride: stride * step as isize };
        self.dims.push(Dim { len: size, stride });
    }

    /// Returns `None` unless the new shape differs only in axes of length one.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut long = self.dims.iter().copied().filter(|dim| dim.len != 1);
        let dim = |&len: &usize| match len {
            1 => Some(Dim { len, stride: 0 }),
            _ => long.next().filter(|dim| dim.len == len),
        };
        Some(Self { start: self.start, dims: shape.iter().map(dim).collect::<Option<_>>()? })
    }

    /// The start and the strides. Returns `None` if it runs backwards along an axis.
    pub fn forwards(&self) -> Option<(usize, Vec<usize>)> {
        let strides = self.dims.iter().map(|dim| usize::try_from(dim.stride).ok());
        Some((self.start as usize, strides.collect::<Option<_>>()?))
    }

    /// The elements that it shows of `bytes`, row-major and unpadded. `element` is their size.
    pub fn gather(&self, bytes: &[u8], element: usize) -> Vec<u8> {
        let count = self.shape().num_elements();
        let mut gathered = Vec::with_capacity(count * element);
        if count > 0 {
            append(&self.dims, self.start, bytes, element, &mut gathered);
        }
        gathered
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
