//! A faster route, with the same bits, for a few rows times a transposed weight on Flex.
//!
//! Flex's `gemm` repacks its right operand, which for a transposed weight takes longer than the
//! matmul itself. `(weightᵀ · inputᵀ)ᵀ` repacks the few rows instead. `gemm` cuts the inner axis by
//! its length alone, so both add in the same order, except in its routines for vectors and for
//! small outputs.

use std::ops::RangeInclusive;

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, DType, TensorMetadata};

use super::{OffloadTensor, Origin};
use crate::device::health::Health;

/// With more rows, repacking the weight is a small part of the time.
const ROWS: RangeInclusive<usize> = 2..=64;
/// Smaller shapes go to other routines of `gemm`, which add in another order.
const MIN_COLUMNS: usize = 129;
const MIN_K: usize = 3;

pub(super) fn suits<B: Backend>(input: &OffloadTensor<B>, weight: &OffloadTensor<B>) -> bool {
    let one_matrix = |tensor: &OffloadTensor<B>| {
        let shape = tensor.shape();
        let (batch, &matrix) = shape.split_last_chunk::<2>()?;
        batch.iter().all(|&len| len == 1).then_some(matrix)
    };
    // The order of the sums has been checked on no other processor.
    cfg!(target_arch = "x86_64")
        && weight.origin() == Origin::PermutedWeight
        && weight.dtype() == DType::F32
        && weight.rank() <= input.rank()
        && one_matrix(input).is_some_and(|[rows, _]| ROWS.contains(&rows))
        && one_matrix(weight).is_some_and(|[k, n]| k >= MIN_K && n >= MIN_COLUMNS)
        && Health::of::<B>(&weight.device()).is_flex()
}

pub(super) fn matmul<B: Backend>(input: FloatTensor<B>, weight: FloatTensor<B>) -> FloatTensor<B> {
    let mut shape = input.shape();
    let (rows, last) = (shape[input.rank() - 2], input.rank() - 1);
    shape[last] = weight.shape()[weight.rank() - 1];

    let swapped = B::float_matmul(B::float_transpose(weight), B::float_transpose(input));
    let output = B::float_transpose(swapped);
    // Flattening copies it into rows. Later sums over it would otherwise run in another order.
    let flat = B::float_reshape(output, [rows * shape[last]].into());
    B::float_reshape(flat, shape)
}
