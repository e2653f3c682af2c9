//! A product that avoids a fault of Burn 0.21.

use burn::prelude::*;
use burn::tensor::module;

use crate::launcher;

/// `x × weight + bias`, with `weight` as `[in, out]`.
///
/// It is Burn's `linear`, but also right for a single row on the plain CubeCL backends. There, Burn
/// 0.21 can misread a transposed matrix if Fusion joins that product with the next op.
pub fn linear<B: Backend, const D: usize>(
    x: Tensor<B, D>,
    weight: Tensor<B, 2>,
    bias: Option<Tensor<B, 1>>,
) -> Tensor<B, D> {
    let has_many_rows = x.dims().iter().nth_back(1).is_some_and(|&rows| rows > 1);
    if has_many_rows || launcher::of::<B>(&x.device()).is_some() {
        return module::linear(x, weight, bias);
    }
    let product = module::linear(x, weight, None);
    // This `expand` moves nothing, and cannot be fused.
    let shape = product.shape();
    bias.into_iter().fold(product.expand(shape), |sum, bias| sum + bias.unsqueeze())
}
