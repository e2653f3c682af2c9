//! Matmuls that are right for a single token on the plain backend too.
//!
//! With Fusion and autotune both on, Burn 0.21 can pick a kernel that misreads a transposed matrix
//! when the other operand has one row. That happens only if the matmul is fused with the next op.
//! `OffloadBackend` avoids it by itself.

use burn::nn::Linear;
use burn::prelude::*;

pub(crate) fn matmul<B: Backend>(lhs: Tensor<B, 2>, rhs: Tensor<B, 2>) -> Tensor<B, 2> {
    let output = lhs.matmul(rhs);
    // This `expand` moves nothing, and cannot be fused.
    match output.dims() {
        shape @ [1, _] => output.expand(shape),
        _ => output,
    }
}

pub(crate) fn project<B: Backend>(linear: &Linear<B>, x: Tensor<B, 2>) -> Tensor<B, 2> {
    if x.dims()[0] > 1 {
        return linear.forward(x);
    }
    let bias = linear.bias.iter().map(|bias| bias.val().unsqueeze());
    bias.fold(matmul(x, linear.weight.val()), Tensor::add)
}
