//! The pieces that the diffusion pipelines' models are made of. Activations are `[tokens, width]`.

use burn::nn::{Embedding, Gelu, Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::activation::silu;
use burn::tensor::{DType, TensorPrimitive};

use crate::matmul::project;

/// PyTorch stores `[out, in]`, so with this layout nothing is transposed at load.
pub(crate) fn linear<B: Backend>(from: usize, to: usize, device: &B::Device) -> Linear<B> {
    LinearConfig::new(from, to).with_layout(LinearLayout::Col).init(device)
}

/// A row of `table` for each index.
pub(crate) fn embed<B: Backend>(table: &Embedding<B>, indices: &[u32]) -> Tensor<B, 2> {
    let indices = Tensor::<B, 1, Int>::from_data(indices, &table.weight.device());
    table.forward(indices.unsqueeze()).squeeze_dim(0)
}

/// The rows of each, one after another. A single part is not copied.
pub(crate) fn joined<B: Backend>(parts: impl IntoIterator<Item = Tensor<B, 2>>) -> Tensor<B, 2> {
    let mut parts = Vec::from_iter(parts);
    if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, 0) }
}

pub(crate) fn wide<B: Backend, const D: usize>(x: Tensor<B, D>) -> Tensor<B, D> {
    x.cast(DType::F32)
}

/// The tanh approximation, written with one exponential and rounded once, as PyTorch rounds it.
pub(crate) fn gelu<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    const SLOPE: f32 = -1.595_769_2;
    let (dtype, x) = (x.dtype(), wide(x));
    let exponent = (x.clone().square() * (SLOPE * 0.044_715) + SLOPE) * x.clone();
    (x / (exponent.exp() + 1.0)).cast(dtype)
}

/// A layer norm whose bias and gain come from the timestep, each as `[1, width]`.
pub(crate) fn modulate<B: Backend>(
    x: Tensor<B, 2>,
    shift: Tensor<B, 2>,
    scale: Tensor<B, 2>,
    epsilon: f64,
) -> Tensor<B, 2> {
    // Burn's own layer norm squares values in their type, which f16 has no range for.
    let dtype = x.dtype();
    let working = if dtype == DType::F16 { DType::F32 } else { dtype };
    let [gain, bias] = [scale + 1.0, shift]
        .map(|it| it.cast(working).squeeze_dim::<1>(0).into_primitive().tensor());
    let normed =
        B::layer_norm(x.cast(working).into_primitive().tensor(), gain, Some(bias), epsilon);
    Tensor::<B, 2>::from_primitive(TensorPrimitive::Float(normed)).cast(dtype)
}

/// Cosines and then sines of `value`, at falling frequencies, as `[1, count]`.
pub(crate) fn sinusoids(value: f64, count: usize) -> TensorData {
    let half = count / 2;
    let angles = (0..half).map(|it| value * 1e-4f64.powf(it as f64 / half as f64));
    let waves = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
    TensorData::new(waves.map(|wave| wave as f32).collect(), [1, count])
}

/// Brings a condition to the model's width.
#[derive(Module, Debug)]
pub(crate) struct Embedder<B: Backend> {
    linear_1: Linear<B>,
    linear_2: Linear<B>,
}

impl<B: Backend> Embedder<B> {
    pub fn new(from: usize, width: usize, device: &B::Device) -> Self {
        Self { linear_1: linear(from, width, device), linear_2: linear(width, width, device) }
    }

    pub fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        self.forward_with(x, silu)
    }

    pub fn forward_with(
        &self,
        x: Tensor<B, 2>,
        activation: fn(Tensor<B, 2>) -> Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        project(&self.linear_2, activation(project(&self.linear_1, x)))
    }
}

#[derive(Module, Debug)]
pub(crate) struct FeedForward<B: Backend> {
    /// The middle one only holds the place of diffusers' dropout.
    net: (Widening<B>, Gelu, Linear<B>),
}

#[derive(Module, Debug)]
struct Widening<B: Backend> {
    proj: Linear<B>,
}

impl<B: Backend> FeedForward<B> {
    pub fn new(width: usize, hidden: usize, device: &B::Device) -> Self {
        let widening = Widening { proj: linear(width, hidden, device) };
        Self { net: (widening, Gelu::new(), linear(hidden, width, device)) }
    }

    pub fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        project(&self.net.2, gelu(project(&self.net.0.proj, x)))
    }
}
