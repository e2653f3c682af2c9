//! The small ops between a decoder's attention and its feed-forward layers.

use burn::prelude::*;
use burn::tensor::activation::silu;
use burn::tensor::{DType, module};
use burn_offload_kernels::{Op, RmsNormOp};

use crate::launcher::{self, Call, spec, unwrap, wrap};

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

/// `x / √(mean(x²) + epsilon) × gain` along the last axis, as Burn's `RmsNorm` computes it.
pub fn rms_norm<B: Backend, const D: usize>(
    x: Tensor<B, D>,
    gain: Tensor<B, 1>,
    epsilon: f64,
) -> Tensor<B, D> {
    let op = || Some(RmsNormOp { input: spec(&x)?, gain: spec(&gain)?, addend: None, epsilon });
    if let Some(call) = Call::<B>::of(&x.device(), || op().map(Op::RmsNorm)) {
        let [normed] = call.run(vec![unwrap(x), unwrap(gain)]);
        return wrap(normed);
    }
    let (dtype, squares) = (x.dtype(), x.clone().cast(DType::F32).square());
    x / (squares.mean_dim(D - 1) + epsilon).sqrt().cast(dtype) * gain.unsqueeze()
}

/// Gives `x + addend`, and then the [`rms_norm`] of that sum.
pub fn add_rms_norm<B: Backend, const D: usize>(
    x: Tensor<B, D>,
    addend: Tensor<B, D>,
    gain: Tensor<B, 1>,
    epsilon: f64,
) -> (Tensor<B, D>, Tensor<B, D>) {
    let op = || {
        let (input, gain, addend) = (spec(&x)?, spec(&gain)?, Some(spec(&addend)?));
        Some(Op::RmsNorm(RmsNormOp { input, gain, addend, epsilon }))
    };
    if let Some(call) = Call::<B>::of(&x.device(), op) {
        let [normed, sum] = call.run(vec![unwrap(x), unwrap(gain), unwrap(addend)]);
        return (wrap(sum), wrap(normed));
    }
    let sum = x + addend;
    (sum.clone(), rms_norm(sum, gain, epsilon))
}

/// `silu(gate) × up`.
pub fn swiglu<B: Backend, const D: usize>(gate: Tensor<B, D>, up: Tensor<B, D>) -> Tensor<B, D> {
    let are_alike = (gate.dims(), gate.dtype()) == (up.dims(), up.dtype());
    match Call::<B>::of(&gate.device(), || spec(&gate).filter(|_| are_alike).map(Op::SwiGlu)) {
        Some(call) => {
            let [gated] = call.run(vec![unwrap(gate), unwrap(up)]);
            wrap(gated)
        }
        None => silu(gate) * up,
    }
}
