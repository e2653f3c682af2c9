//! The pieces that FLUX's blocks are made of. Activations are `[tokens, width]`.
//!
//! Each piece computes in f32 and rounds once at its end. Under Fusion the casts cost nothing.
//! Each also ends its chain of ops, so Fusion makes the same kernels of it whatever comes between.

use burn::nn::{Gelu, Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::DType;

pub(super) use super::super::product::unfused;

pub(super) const EPSILON: f32 = 1e-6;
pub(super) const MLP_RATIO: usize = 4;

/// PyTorch stores `[out, in]`, which is also the order that Burn multiplies fastest.
pub(super) fn linear<B: Backend>(from: usize, to: usize, device: &B::Device) -> Linear<B> {
    LinearConfig::new(from, to).with_layout(LinearLayout::Col).init(device)
}

/// The product stays alone, as Burn's fastest kernels for it cannot be fused.
pub(super) fn project<B: Backend>(linear: &Linear<B>, x: Tensor<B, 2>) -> Tensor<B, 2> {
    let product = unfused(x.matmul(linear.weight.val()));
    linear.bias.iter().fold(product, |product, bias| unfused(product + bias.val().unsqueeze()))
}

pub(super) fn wide<B: Backend, const D: usize>(x: &Tensor<B, D>) -> Tensor<B, D> {
    x.clone().cast(DType::F32)
}

/// Ends a piece, in the type of its input.
pub(super) fn rounded<B: Backend, const D: usize>(
    result: Tensor<B, D>,
    dtype: DType,
) -> Tensor<B, D> {
    unfused(result.cast(dtype))
}

pub(super) fn silu<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    rounded(wide(&x) / ((-wide(&x)).exp() + 1.0), x.dtype())
}

/// The tanh approximation, written with one exponential.
pub(super) fn gelu<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    const SLOPE: f32 = -1.595_769_2;
    let wide = wide(&x);
    let exponent = (wide.clone() * wide.clone() * (SLOPE * 0.044_715) + SLOPE) * wide.clone();
    rounded(wide / (exponent.exp() + 1.0), x.dtype())
}

/// A layer norm whose gain and bias come from the timestep.
pub(super) fn modulate<B: Backend>(
    x: &Tensor<B, 2>,
    shift: &Tensor<B, 2>,
    scale: &Tensor<B, 2>,
) -> Tensor<B, 2> {
    // Widening anew each time is cheaper than writing the wide values out.
    let mean = unfused(wide(x).mean_dim(1));
    let deviation = wide(x) - mean.clone();
    let variance = unfused((deviation.clone() * deviation).mean_dim(1));
    let normed = (wide(x) - mean) / (variance + EPSILON).sqrt();
    rounded(normed * (wide(scale) + 1.0) + wide(shift), x.dtype())
}

pub(super) fn add_gated<B: Backend>(
    x: Tensor<B, 2>,
    gate: &Tensor<B, 2>,
    change: Tensor<B, 2>,
) -> Tensor<B, 2> {
    rounded(wide(&x) + wide(gate) * wide(&change), x.dtype())
}

/// Makes a block's shifts, scales and gates.
#[derive(Module, Debug)]
pub(super) struct Modulation<B: Backend> {
    linear: Linear<B>,
}

impl<B: Backend> Modulation<B> {
    pub fn new(width: usize, parts: usize, device: &B::Device) -> Self {
        Self { linear: linear(width, parts * width, device) }
    }

    /// `condition` has been through its activation.
    pub fn forward<const PARTS: usize>(&self, condition: &Tensor<B, 2>) -> [Tensor<B, 2>; PARTS] {
        let ([_, width], all) = (condition.dims(), project(&self.linear, condition.clone()));
        std::array::from_fn(|part| unfused(all.clone().narrow(1, part * width, width)))
    }
}

#[derive(Module, Debug)]
pub(super) struct FeedForward<B: Backend> {
    /// The middle one only holds the place of diffusers' dropout.
    net: (Widening<B>, Gelu, Linear<B>),
}

#[derive(Module, Debug)]
struct Widening<B: Backend> {
    proj: Linear<B>,
}

impl<B: Backend> FeedForward<B> {
    pub fn new(width: usize, device: &B::Device) -> Self {
        let widening = Widening { proj: linear(width, MLP_RATIO * width, device) };
        Self { net: (widening, Gelu::new(), linear(MLP_RATIO * width, width, device)) }
    }

    pub fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        project(&self.net.2, gelu(project(&self.net.0.proj, x)))
    }
}
