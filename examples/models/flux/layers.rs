//! The pieces that FLUX's blocks are made of. Activations are `[tokens, width]`.
//!
//! They are written for Fusion, which joins a chain of ops only if all their results have one
//! shape. So what is broadcast is made first, and each chain is ended before the next begins. That
//! also gives the same kernels wherever an offloader's fences fall.

use std::convert::identity;

use burn::nn::{Gelu, Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::DType;

pub(super) use super::super::product::unfused;

const EPSILON: f32 = 1e-6;
pub(super) const MLP_RATIO: usize = 4;

/// PyTorch stores `[out, in]`, which is also the order that Burn multiplies fastest.
pub(super) fn linear<B: Backend>(from: usize, to: usize, device: &B::Device) -> Linear<B> {
    LinearConfig::new(from, to).with_layout(LinearLayout::Col).init(device)
}

/// `then` joins the chain that adds the bias. The product stays alone, as Burn's fastest kernels
/// for it cannot be fused.
pub(super) fn project_then<B: Backend>(
    linear: &Linear<B>,
    x: Tensor<B, 2>,
    then: impl FnOnce(Tensor<B, 2>) -> Tensor<B, 2>,
) -> Tensor<B, 2> {
    let bias = linear.bias.as_ref().map(|bias| unfused(bias.val().unsqueeze()));
    let product = unfused(x.matmul(linear.weight.val()));
    unfused(then(bias.into_iter().fold(product, Tensor::add)))
}

pub(super) fn project<B: Backend>(linear: &Linear<B>, x: Tensor<B, 2>) -> Tensor<B, 2> {
    project_then(linear, x, identity)
}

/// Inside a chain this costs nothing.
pub(super) fn wide<B: Backend, const D: usize>(x: Tensor<B, D>) -> Tensor<B, D> {
    x.cast(DType::F32)
}

pub(super) fn silu<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    let (dtype, x) = (x.dtype(), wide(x));
    (x.clone() / ((-x).exp() + 1.0)).cast(dtype)
}

/// The tanh approximation, written with one exponential.
pub(super) fn gelu<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    const SLOPE: f32 = -1.595_769_2;
    let (dtype, x) = (x.dtype(), wide(x));
    let exponent = (x.clone().square() * (SLOPE * 0.044_715) + SLOPE) * x.clone();
    (x / (exponent.exp() + 1.0)).cast(dtype)
}

/// The root mean square along the last axis, in f32.
pub(super) fn size<B: Backend, const D: usize>(wide: Tensor<B, D>) -> Tensor<B, D> {
    unfused((wide.square().mean_dim(D - 1) + EPSILON).sqrt())
}

/// A layer norm whose bias and gain come from the timestep.
pub(super) fn modulate<B: Backend>(
    x: Tensor<B, 2>,
    shift: Tensor<B, 2>,
    scale: Tensor<B, 2>,
) -> Tensor<B, 2> {
    // Widening anew each time is cheaper than writing the wide values out.
    let (dtype, mean) = (x.dtype(), unfused(wide(x.clone()).mean_dim(1)));
    let deviation = size(wide(x.clone()) - mean.clone());
    let normed = ((wide(x) - mean) / deviation).cast(dtype);
    unfused(normed.clone() * scale + normed + shift)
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

    pub fn forward(
        &self,
        x: Tensor<B, 2>,
        then: impl FnOnce(Tensor<B, 2>) -> Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        project_then(&self.net.2, project_then(&self.net.0.proj, x, gelu), then)
    }
}
