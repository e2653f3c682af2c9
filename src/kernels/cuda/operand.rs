//! Lays operands out as kernels need them: in rows whose elements are adjacent, and which start at
//! multiples of 16 bytes.

use std::sync::LazyLock;

use burn_backend::Shape;
use burn_offload_core::tensor::{DType, Layout, Padding};
use burn_std::{Metadata, Strides};
use cubecl::prelude::{
    OobFill, TensorMapFormat, TensorMapInterleave, TensorMapPrefetch, TensorMapSwizzle, TiledArgs,
};
use cubecl::server::{TensorMapBinding, TensorMapMeta};

use super::Tensor;
use super::launch::{COMMON, Launch, Program};
use crate::convert::ToCore;
use crate::device::cube::allocate;

const ELEMENT_BYTES: usize = 2;
/// The elements in 16 bytes.
pub(super) const CHUNK: usize = 8;
/// The width of every box that the TMA copies.
const PANEL: usize = 64;

/// Those that CubeCL gives a new tensor.
pub(super) fn usual_strides(shape: Shape) -> Vec<usize> {
    Layout::new(shape.to_core(), DType::BF16, Padding::CUDA).strides()
}

/// With the device and type of `like`.
pub(super) fn empty(
    like: &Tensor,
    shape: Shape,
    strides: Vec<usize>,
    kernel: &'static str,
) -> Tensor {
    let elements = shape.iter().zip(&strides).map(|(len, stride)| len * stride).max();
    let purpose = move || format!("a tensor of `{kernel}`");
    let handle =
        allocate(&like.client, &like.device, ELEMENT_BYTES * elements.unwrap_or(1), purpose);
    Tensor::new(
        like.client.clone(),
        handle,
        Metadata::new(shape, strides),
        like.device.clone(),
        like.dtype,
    )
}

/// The tensor itself if its rows suit, and otherwise a copy. Axes before the last two may be
/// broadcast.
pub(super) fn in_rows(tensor: Tensor, kernel: &'static str) -> Tensor {
    if has_aligned_rows(&tensor) { tensor } else { copied(tensor, kernel) }
}

/// A view or a copy with all axes but the last joined into one, and with rows that suit.
pub(super) fn as_matrix(tensor: Tensor, kernel: &'static str) -> Tensor {
    match joined(&tensor).filter(has_aligned_rows) {
        Some(matrix) => matrix,
        None => joined(&copied(tensor, kernel)).expect("a copy's rows are evenly spaced"),
    }
}

/// The matrix of a tensor's last two axes, with those swapped.
pub(super) fn transposed(tensor: &Tensor) -> Tensor {
    let last_two = |axes: &[usize]| [axes[axes.len() - 1], axes[axes.len() - 2]];
    viewed(tensor, last_two(tensor.meta.shape()), last_two(tensor.meta.strides()))
}

pub(super) fn has_aligned_rows(tensor: &Tensor) -> bool {
    let is_aligned = |(from_end, (&len, &stride)): (usize, (&usize, &usize))| match from_end {
        _ if len == 1 => true,
        0 => stride == 1,
        _ => stride.is_multiple_of(CHUNK) && (stride > 0 || from_end > 1),
    };
    let axes = tensor.meta.shape().iter().zip(tensor.meta.strides().iter());
    tensor.handle.offset_start.unwrap_or(0).is_multiple_of((CHUNK * ELEMENT_BYTES) as u64)
        && axes.rev().enumerate().all(is_aligned)
}

/// With 0 for each axis of length one, which any index into a larger shape may then use.
pub(super) fn broadcast_strides(tensor: &Tensor) -> impl Iterator<Item = usize> {
    let axes = tensor.meta.shape().iter().zip(tensor.meta.strides().iter());
    axes.map(|(&len, &stride)| if len == 1 { 0 } else { stride })
}

/// For the TMA, in swizzled boxes of `rows` rows. A broadcast axis gets a length of one.
pub(super) fn tensor_map(tensor: &Tensor, rows: usize) -> TensorMapBinding {
    let (rank, width) =
        (tensor.meta.shape().len(), tensor.meta.shape().last().copied().unwrap_or(1));
    let axis = |(&len, stride)| {
        if stride == 0 { (1, width.next_multiple_of(CHUNK)) } else { (len, stride) }
    };
    let (shape, strides): (Vec<_>, Vec<_>) =
        tensor.meta.shape().iter().zip(broadcast_strides(tensor)).map(axis).unzip();
    let tile_size = [&vec![1; rank - 2][..], &[rows, PANEL]].concat().into();
    let map = TensorMapMeta {
        format: TensorMapFormat::Tiled(TiledArgs { tile_size }),
        metadata: Metadata::new(shape, strides),
        elem_stride: vec![1; rank].into(),
        interleave: TensorMapInterleave::None,
        swizzle: TensorMapSwizzle::B128,
        prefetch: TensorMapPrefetch::B128,
        oob_fill: OobFill::Zero,
        storage_ty: tensor.dtype.into(),
    };
    TensorMapBinding::new(tensor.handle.clone().binding(), map)
}

fn copied(tensor: Tensor, kernel: &'static str) -> Tensor {
    const THREADS: usize = 256;
    static PROGRAM: LazyLock<Program> =
        LazyLock::new(|| Program::new("copy_into_rows", &[COMMON, include_str!("copy.cu")]));

    let shape = tensor.meta.shape();
    let (&width, outer) = shape.split_last().expect("a tensor has an axis");
    let (rows, pitch) = (outer.iter().product::<usize>(), width.next_multiple_of(CHUNK));
    let copy = empty(&tensor, [rows, width].into(), vec![pitch, 1], kernel);
    let chunks = rows * pitch / CHUNK;
    let problem = [&[chunks, pitch], &shape[..], &tensor.meta.strides()[..]].concat();
    Launch {
        program: &PROGRAM,
        dtype: tensor.dtype,
        parameters: vec![("RANK", shape.len())],
        blocks: chunks.div_ceil(THREADS),
        threads: THREADS,
        shared_bytes: 0,
        maps: Vec::new(),
        buffers: &[&tensor, &copy],
        problem: problem.into_iter().map(|it| it as u64).collect(),
    }
    .run();
    let stride = |axis: usize| {
        outer.get(axis + 1..).map_or(1, |inner| inner.iter().product::<usize>() * pitch)
    };
    let strides: Vec<_> = (0..shape.len()).map(stride).collect();
    viewed(&copy, shape.clone(), strides)
}

/// Absent if the rows are not evenly spaced.
fn joined(tensor: &Tensor) -> Option<Tensor> {
    let mut axes = tensor.meta.shape().iter().zip(tensor.meta.strides().iter()).rev();
    let ((&width, &step), mut rows, mut pitch) = (axes.next()?, 1, 0);
    for (&len, &stride) in axes.filter(|(len, _)| **len > 1) {
        if rows == 1 {
            pitch = stride;
        }
        (stride == pitch * rows).then_some(())?;
        rows *= len;
    }
    Some(viewed(tensor, [rows, width], [pitch, step]))
}

fn viewed(tensor: &Tensor, shape: impl Into<Shape>, strides: impl Into<Strides>) -> Tensor {
    let Tensor { client, handle, device, dtype, .. } = tensor.clone();
    Tensor::new(client, handle, Metadata::new(shape, strides), device, dtype)
}
