//! Matrix products that are right for a single token on every backend.
//!
//! With Fusion and autotune both on, Burn 0.21 can pick a kernel that misreads a transposed matrix
//! when the other operand has one row. That happens only if the product is fused with the next op.

use burn::nn::Linear;
use burn::prelude::*;

pub(super) fn product<B: Backend, const D: usize>(
    lhs: Tensor<B, D>,
    rhs: Tensor<B, D>,
) -> Tensor<B, D> {
    let product = lhs.matmul(rhs);
    if product.dims()[D - 2] == 1 { unfused(product) } else { product }
}

/// Moves nothing, and cannot be fused with the op before it or the op after it.
pub(super) fn unfused<B: Backend, const D: usize>(x: Tensor<B, D>) -> Tensor<B, D> {
    let shape = x.shape();
    x.expand(shape)
}

pub(super) fn project<B: Backend>(linear: &Linear<B>, x: Tensor<B, 2>) -> Tensor<B, 2> {
    let projected = product(x, linear.weight.val());
    match &linear.bias {
        Some(bias) => projected + bias.val().unsqueeze(),
        None => projected,
    }
}
