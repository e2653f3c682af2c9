//! A kernel's operand, and the layout that kernels need: rows of adjacent elements, each of which
//! starts at a multiple of 16 bytes.

use burn_offload_core::tensor::{DType, Shape};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::Output;
use super::launch::{Buffer, COMMON, ELEMENT, Launch, Program, TensorMap, any_element_type};
use crate::op::MAX_RANK;
use crate::{Spec, WeightLayout};

pub(super) static COPY: Program =
    Program::new("copy_into_rows", &[COMMON, ELEMENT, include_str!("copy.cu")]);
const COPY_THREADS: usize = 256;

const ALIGNMENT: usize = 16;
/// The half-precision elements in 16 bytes.
pub(super) const CHUNK: usize = 8;
/// The width of every box that the tensor memory accelerator copies.
const PANEL: usize = 64;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    chunks: i64,
    output_stride: i64,
    lengths: [i64; MAX_RANK],
    strides: [i64; MAX_RANK],
}

/// A view of device memory. Its strides are in elements.
#[derive(Clone)]
pub struct Tensor<B> {
    pub buffer: B,
    pub dtype: DType,
    pub shape: Shape,
    pub strides: Vec<usize>,
    /// Present if the buffer holds a weight as it is stored, which then says where the values are.
    pub stored: Option<WeightLayout>,
}

impl<B: Buffer> Tensor<B> {
    /// A new tensor on the same device.
    pub(crate) fn beside(&self, spec: Spec, strides: Vec<usize>, kernel: &'static str) -> Self {
        let Spec { shape, dtype } = spec;
        let elements = shape.iter().zip(&strides).map(|(len, stride)| len * stride).max();
        let buffer = self.buffer.allocate(dtype.size() * elements.unwrap_or(1), kernel);
        Self { buffer, dtype, shape, strides, stored: None }
    }

    pub(super) fn new_for(&self, output: Output, kernel: &'static str) -> Self {
        let Output::New { spec, strides } = output else { unreachable!("it is no operand") };
        self.beside(spec, strides, kernel)
    }

    /// A new tensor with the device and the type of this one.
    pub(super) fn padded_like(&self, shape: Shape, kernel: &'static str) -> Self {
        self.new_for(Output::padded(shape, self.dtype), kernel)
    }

    /// The matrix of the last two axes as a weight, which is copied if it has no adjacent values.
    pub(super) fn as_weight(&self, kernel: &'static str) -> (B, WeightLayout) {
        let layout = self.stored.unwrap_or_else(|| {
            let [shape, strides] = [&*self.shape, &self.strides]
                .map(|axes| *axes.last_chunk().expect("a weight is a matrix"));
            WeightLayout { dtype: self.dtype, codec: None, shape, first: 0, strides }
        });
        match layout.is_readable() {
            true => (self.buffer.clone(), layout),
            false => self.copied(kernel).as_weight(kernel),
        }
    }

    /// The tensor itself if its rows are aligned, and otherwise a copy. Axes before the last two
    /// may be broadcast.
    pub(super) fn in_rows(self, kernel: &'static str) -> Self {
        if self.has_aligned_rows() { self } else { self.copied(kernel) }
    }

    /// A view or a copy with aligned rows, in which all axes but the last are joined into one.
    pub(super) fn as_matrix(&self, kernel: &'static str) -> Self {
        match self.joined().filter(Self::has_aligned_rows) {
            Some(matrix) => matrix,
            None => self.copied(kernel).joined().expect("a copy's rows are evenly spaced"),
        }
    }

    /// The same for a kernel that loads single values, whose rows may start anywhere.
    pub(super) fn with_adjacent_values(&self, kernel: &'static str) -> Self {
        self.joined().filter(|it| it.strides[1] == 1).unwrap_or_else(|| self.as_matrix(kernel))
    }

    /// The same for a weight, with a row for each output if it is to run along the inputs.
    pub(super) fn as_stored_matrix(&self, runs_along_inputs: bool, kernel: &'static str) -> Self {
        if runs_along_inputs { self.transposed().as_matrix(kernel) } else { self.as_matrix(kernel) }
    }

    /// A view with only these axes, in this order.
    pub(super) fn with_axes<const N: usize>(&self, axes: [usize; N]) -> Self {
        self.view(axes.map(|it| self.shape[it]).into(), axes.map(|it| self.strides[it]).into())
    }

    /// The matrix of the last two axes, with those swapped.
    pub(super) fn transposed(&self) -> Self {
        self.with_axes([self.shape.len() - 1, self.shape.len() - 2])
    }

    pub(super) fn has_aligned_rows(&self) -> bool {
        let is_aligned = |(from_end, (&len, &stride)): (usize, (&usize, &usize))| match from_end {
            _ if len == 1 => true,
            0 => stride == 1,
            _ => {
                (stride * self.dtype.size()).is_multiple_of(ALIGNMENT)
                    && (stride > 0 || from_end > 1)
            }
        };
        self.buffer.offset().is_multiple_of(ALIGNMENT as u64)
            && self.shape.iter().zip(&self.strides).rev().enumerate().all(is_aligned)
    }

    /// An axis of length one gets a stride of zero, so that any index into a larger shape is valid.
    pub(super) fn broadcast_stride(&self, axis: usize) -> usize {
        if self.shape[axis] == 1 { 0 } else { self.strides[axis] }
    }

    /// Describes the tensor in boxes of `rows` rows. A broadcast axis gets a length of one.
    pub(super) fn map(&self, rows: usize) -> TensorMap<B> {
        let (rank, width) = (self.shape.len(), self.shape.last().copied().unwrap_or(1));
        let axis = |axis| match self.broadcast_stride(axis) {
            0 => (1, width.next_multiple_of(CHUNK)),
            stride => (self.shape[axis], stride),
        };
        let (shape, strides) = (0..rank).map(axis).unzip();
        let box_shape = [&vec![1; rank - 2][..], &[rows, PANEL]].concat();
        TensorMap { buffer: self.buffer.clone(), dtype: self.dtype, shape, strides, box_shape }
    }

    fn copied(&self, kernel: &'static str) -> Self {
        let (&width, outer) = self.shape.split_last().expect("a tensor has an axis");
        let (rows, pitch) = (outer.iter().product::<usize>(), width.next_multiple_of(CHUNK));
        let spec = Spec { shape: [rows, width].into(), dtype: self.dtype };
        let copy = self.beside(spec, vec![pitch, 1], kernel);
        self.copy_into(&copy);
        let stride = |axis: usize| {
            outer.get(axis + 1..).map_or(1, |inner| inner.iter().product::<usize>() * pitch)
        };
        copy.view(self.shape.clone(), (0..self.shape.len()).map(stride).collect())
    }

    /// `copy` is a matrix of the same rows, each with room for whole chunks.
    pub(super) fn copy_into(&self, copy: &Self) {
        let chunks = copy.shape[0] * copy.shape[1].div_ceil(CHUNK);
        let padded = |axes: &[usize]| std::array::from_fn(|it| *axes.get(it).unwrap_or(&0) as i64);
        B::launch(Launch {
            program: &COPY,
            defines: [&any_element_type(self.dtype)[..], &[("RANK", self.shape.len())]].concat(),
            blocks: chunks.div_ceil(COPY_THREADS),
            threads: COPY_THREADS,
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &[&self.buffer, &copy.buffer],
            problem: cast_slice(&[Problem {
                chunks: chunks as i64,
                output_stride: copy.strides[0] as i64,
                lengths: padded(&self.shape),
                strides: padded(&self.strides),
            }]),
        });
    }

    /// Returns `None` if the rows are not evenly spaced.
    fn joined(&self) -> Option<Self> {
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        let ((&width, &step), mut rows, mut pitch) = (axes.next()?, 1, 0);
        for (&len, &stride) in axes.filter(|(len, _)| **len > 1) {
            if rows == 1 {
                pitch = stride;
            }
            (stride == pitch * rows).then_some(())?;
            rows *= len;
        }
        Some(self.view([rows, width].into(), vec![pitch, step]))
    }

    fn view(&self, shape: Shape, strides: Vec<usize>) -> Self {
        Self { buffer: self.buffer.clone(), dtype: self.dtype, shape, strides, stored: None }
    }
}
