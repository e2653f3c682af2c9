//! Gives ops of Burn 0.21 a copy in the place of a view that they would misread.

use burn_backend::tensor::{FloatTensor, IntTensor};
use burn_backend::{Backend, Slice, TensorMetadata};

use super::operands::copy;
use super::{Aliasing, OffloadTensor, with_floats};
use crate::device::health::Health;

/// For the kernels of CubeCL's that ignore an operand's strides: `topk`, `argtopk`, the grid of
/// `grid_sample_2d`, and a convolution's bias.
pub(super) fn dense<B: Backend>(tensor: FloatTensor<B>) -> FloatTensor<B> {
    if Health::of::<B>(&B::float_device(&tensor)).is_cubecl() { copy::<B>(tensor) } else { tensor }
}

pub(super) fn dense_int<B: Backend>(tensor: IntTensor<B>) -> IntTensor<B> {
    let (shape, device) = (tensor.shape(), B::int_device(&tensor));
    if !Health::of::<B>(&device).is_cubecl() {
        return tensor;
    }
    let everything = Vec::from_iter(shape.iter().map(|&len| Slice::from(0..len)));
    B::int_slice_assign(B::int_empty(shape, &device, tensor.dtype().into()), &everything, tensor)
}

/// For a sum or a mean. Flex takes the columns of a transposed matrix to follow each other in
/// memory, which those of a sliced, flipped or expanded one do not.
pub(super) fn sum_along<B: Backend>(
    tensor: OffloadTensor<B>,
    dim: usize,
    op: fn(FloatTensor<B>, usize) -> FloatTensor<B>,
) -> OffloadTensor<B> {
    let views = tensor.view_kinds();
    let is_misread = views.is_permuted
        && views.is_strided
        && dim + 2 == tensor.rank()
        && tensor.shape()[..dim].iter().all(|&len| len == 1)
        && Health::of::<B>(&tensor.device()).is_flex();
    OffloadTensor::from_inner(with_floats([tensor], Aliasing::Possible, |[mut tensor]| {
        if is_misread {
            // The copy is transposed too, so that its sums run in the same order.
            tensor = B::float_transpose(copy::<B>(B::float_transpose(tensor)));
        }
        op(tensor, dim)
    }))
}
