//! How a tensor's elements are arranged in memory.

use std::sync::Arc;

use super::{Buffer, DType, HostTensor, Shape};

/// The padding that a device gives to tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Padding {
    None,
    /// Rows are not padded, and tensors start at multiples of this many bytes.
    Aligned(usize),
    /// Rows are padded to a power of two up to this many bytes, and to multiples of it beyond.
    /// Tensors start at multiples of it. This is what CubeCL does, and a weight with other
    /// strides could be given another kernel, and so other rounding.
    Pitched(usize),
}

impl Padding {
    pub const CUDA: Self = Self::Pitched(512);
}

/// A row-major tensor whose rows may be padded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub shape: Shape,
    pub dtype: DType,
    /// Bytes from the start of one row to the next.
    pub pitch: usize,
    padding: Padding,
}

impl Layout {
    pub fn new(shape: Shape, dtype: DType, padding: Padding) -> Self {
        let width = shape.last().copied().unwrap_or(1);
        let row_bytes = width * dtype.size();
        let pitch = match padding {
            Padding::Pitched(widest) if width > 1 => {
                row_bytes.next_multiple_of(row_bytes.next_power_of_two().clamp(16, widest))
            }
            _ => row_bytes,
        };
        Self { shape, dtype, pitch, padding }
    }

    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self::new(self.shape.clone(), dtype, self.padding)
    }

    pub fn with_length(&self, axis: usize, len: usize) -> Self {
        let mut shape = self.shape.clone();
        shape[axis] = len;
        Self::new(shape, self.dtype, self.padding)
    }

    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub fn row_bytes(&self) -> usize {
        self.width() * self.dtype.size()
    }

    pub fn is_padded(&self) -> bool {
        self.pitch != self.row_bytes()
    }

    /// Where an element lies in the padded bytes.
    pub fn offset_of(&self, element: usize) -> usize {
        element / self.width() * self.pitch + element % self.width() * self.dtype.size()
    }

    /// The first element at or after an offset in the padded bytes.
    pub fn element_at(&self, offset: usize) -> usize {
        offset / self.pitch * self.width()
            + (offset % self.pitch / self.dtype.size()).min(self.width())
    }

    /// A tensor of this shape and type over unpadded bytes.
    pub fn tensor(&self, bytes: Buffer) -> HostTensor {
        HostTensor { bytes, shape: self.shape.clone(), dtype: self.dtype }
    }

    /// The size of the elements alone.
    pub fn data_bytes(&self) -> usize {
        self.shape.num_elements() * self.dtype.size()
    }

    pub fn padded_bytes(&self) -> usize {
        self.shape.iter().rev().skip(1).product::<usize>() * self.pitch
    }

    /// The device memory that the tensor takes.
    pub fn device_bytes(&self) -> u64 {
        self.aligned(self.padded_bytes())
    }

    /// Where the next tensor can start after `bytes`.
    pub fn aligned(&self, bytes: usize) -> u64 {
        match self.padding {
            Padding::None => bytes as u64,
            Padding::Aligned(alignment) | Padding::Pitched(alignment) => {
                bytes.next_multiple_of(alignment) as u64
            }
        }
    }

    /// In elements.
    pub fn strides(&self) -> Vec<usize> {
        let mut strides = vec![1; self.shape.len()];
        let mut stride = self.pitch / self.dtype.size();
        for dim in (0..self.shape.len().saturating_sub(1)).rev() {
            strides[dim] = stride;
            stride *= self.shape[dim];
        }
        strides
    }
}

/// The order in which a tensor shows the axes of its storage. The default is the stored order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Axes(Option<Arc<[usize]>>);

impl Axes {
    /// Returns `None` for the stored order.
    pub fn order(&self) -> Option<&[usize]> {
        self.0.as_deref()
    }

    /// The order after permuting by `axes` as well.
    pub fn then(&self, axes: &[usize]) -> Self {
        let stored_axis = |&axis: &usize| self.order().map_or(axis, |order| order[axis]);
        let order: Arc<[usize]> = axes.iter().map(stored_axis).collect();
        Self((!order.is_sorted()).then_some(order))
    }

    /// The permutation that leads back to the stored order.
    pub fn inverse(&self) -> Option<Vec<usize>> {
        let order = self.order()?;
        let mut inverse = vec![0; order.len()];
        order.iter().enumerate().for_each(|(shown, &stored)| inverse[stored] = shown);
        Some(inverse)
    }

    /// Undoes [`arrange`](Self::arrange).
    pub fn stored<T: Copy>(&self, shown: &[T]) -> Vec<T> {
        Self(self.inverse().map(Arc::from)).arrange(shown)
    }

    /// Reorders a list that has one item for each stored axis.
    pub fn arrange<T: Copy>(&self, stored: &[T]) -> Vec<T> {
        match self.order() {
            Some(order) => order.iter().map(|&axis| stored[axis]).collect(),
            None => stored.to_vec(),
        }
    }
}
