//! Matmuls that are right for a single token on the plain backend too.

use burn::nn::Linear;
use burn::prelude::*;
use burn_offload_ops::linear;

pub(crate) fn matmul<B: Backend>(lhs: Tensor<B, 2>, rhs: Tensor<B, 2>) -> Tensor<B, 2> {
    linear(lhs, rhs, None)
}

pub(crate) fn project<B: Backend>(layer: &Linear<B>, x: Tensor<B, 2>) -> Tensor<B, 2> {
    linear(x, layer.weight.val(), layer.bias.as_ref().map(|bias| bias.val()))
}
