//! The small ops between a decoder's attention and its feed-forward layers.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::{sigmoid, silu};
use burn_offload_kernels::{Activation, Norm, Op, RmsNormOp};

use crate::launcher::{Call, spec, unwrap, wrap};

/// What an RMS norm multiplies by. A tensor converts into one.
#[derive(Clone, Debug)]
pub struct Gain<B: Backend> {
    pub(crate) weight: Tensor<B, 1>,
    pub(crate) adds_one: bool,
}

impl<B: Backend> Gain<B> {
    /// `1 + weight`, as in Gemma 3 and Qwen3.5. The sum is not rounded to the weight's type.
    pub fn one_plus(weight: Tensor<B, 1>) -> Self {
        Self { weight, adds_one: true }
    }
}

impl<B: Backend> From<Tensor<B, 1>> for Gain<B> {
    fn from(weight: Tensor<B, 1>) -> Self {
        Self { weight, adds_one: false }
    }
}

/// `x / √(mean(x²) + epsilon) × gain` along the last axis, as Burn's `RmsNorm` computes it.
pub fn rms_norm<B: Backend, const D: usize>(
    x: Tensor<B, D>,
    gain: impl Into<Gain<B>>,
    epsilon: f64,
) -> Tensor<B, D> {
    let Gain { weight, adds_one } = gain.into();
    let norm = Norm { epsilon, adds_one };
    let op = || Some(RmsNormOp { input: spec(&x)?, gain: spec(&weight)?, addend: None, norm });
    if let Some(call) = Call::<B>::of(&x.device(), || op().map(Op::RmsNorm)) {
        let [normed] = call.run(vec![unwrap(x), unwrap(weight)]);
        return wrap(normed);
    }
    if !adds_one {
        return normalized(x, epsilon) * weight.unsqueeze();
    }
    let (dtype, gain) = (x.dtype(), weight.cast(DType::F32) + 1.0);
    (normalized(x.cast(DType::F32), epsilon) * gain.unsqueeze()).cast(dtype)
}

/// An RMS norm with no gain.
pub(crate) fn normalized<B: Backend, const D: usize>(
    x: Tensor<B, D>,
    epsilon: f64,
) -> Tensor<B, D> {
    let (dtype, squares) = (x.dtype(), x.clone().cast(DType::F32).square());
    x / (squares.mean_dim(D - 1) + epsilon).sqrt().cast(dtype)
}

/// Gives `x + addend`, and then the [`rms_norm`] of that sum.
pub fn add_rms_norm<B: Backend, const D: usize>(
    x: Tensor<B, D>,
    addend: Tensor<B, D>,
    gain: impl Into<Gain<B>>,
    epsilon: f64,
) -> (Tensor<B, D>, Tensor<B, D>) {
    let gain = gain.into();
    let op = || {
        let norm = Norm { epsilon, adds_one: gain.adds_one };
        let (input, gain, addend) = (spec(&x)?, spec(&gain.weight)?, Some(spec(&addend)?));
        Some(Op::RmsNorm(RmsNormOp { input, gain, addend, norm }))
    };
    if let Some(call) = Call::<B>::of(&x.device(), op) {
        let [normed, sum] = call.run(vec![unwrap(x), unwrap(gain.weight), unwrap(addend)]);
        return (wrap(sum), wrap(normed));
    }
    let sum = x + addend;
    (sum.clone(), rms_norm(sum, gain, epsilon))
}

/// `silu(gate) × up`.
pub fn swiglu<B: Backend, const D: usize>(gate: Tensor<B, D>, up: Tensor<B, D>) -> Tensor<B, D> {
    gated(gate, up, Activation::Silu)
}

/// Applies a gate to `up`, as `activation` says.
pub fn gated<B: Backend, const D: usize>(
    gate: Tensor<B, D>,
    up: Tensor<B, D>,
    activation: Activation,
) -> Tensor<B, D> {
    let are_alike = (gate.dims(), gate.dtype()) == (up.dims(), up.dtype());
    let op = || Some(Op::Gate(spec(&gate).filter(|_| are_alike)?, activation));
    if let Some(call) = Call::<B>::of(&gate.device(), op) {
        let [gated] = call.run(vec![unwrap(gate), unwrap(up)]);
        return wrap(gated);
    }
    match activation {
        Activation::Silu => silu(gate) * up,
        Activation::Sigmoid => sigmoid(gate) * up,
        Activation::Gelu => {
            // Half of one more than tanh(x) is the sigmoid of 2 x. Cubes are too large for f16.
            const SLOPE: f32 = 1.595_769_2;
            let (dtype, gate) = (gate.dtype(), gate.cast(DType::F32));
            let steep = (gate.clone().square() * (SLOPE * 0.044_715) + SLOPE) * gate.clone();
            (gate * sigmoid(steep)).cast(dtype) * up
        }
        Activation::ClampedSilu { slope, limit } => {
            let gate = gate.clamp_max(limit);
            gate.clone() * sigmoid(gate * slope) * (up.clamp(-limit, limit) + 1.0)
        }
    }
}
