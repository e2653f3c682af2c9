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
    let shape = product.shape();
    // This moves nothing, and cannot be fused.
    if shape[D - 2] == 1 { product.expand(shape) } else { product }
}

pub(super) fn project<B: Backend>(linear: &Linear<B>, x: Tensor<B, 2>) -> Tensor<B, 2> {
    let projected = product(x, linear.weight.val());
    match &linear.bias {
        Some(bias) => projected + bias.val().unsqueeze(),
        None => projected,
    }
}
