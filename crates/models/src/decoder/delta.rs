//! A gated delta net, with its projections.

use burn::module::{Initializer, Param};
use burn::nn::Linear;
use burn::prelude::*;
use burn_offload_ops::{DeltaInputs, DeltaNet, DeltaState};
use burn_offload_text::architecture::{self, Architecture, Norms};

use super::{RmsNorm, linear};
use crate::matmul::project;

#[derive(Module, Debug)]
pub(super) struct Delta<B: Backend> {
    in_proj_qkv: Linear<B>,
    in_proj_z: Linear<B>,
    in_proj_a: Linear<B>,
    in_proj_b: Linear<B>,
    taps: Param<Tensor<B, 3>>,
    rates: Param<Tensor<B, 1>>,
    dt_bias: Param<Tensor<B, 1>>,
    norm: RmsNorm<B>,
    out_proj: Linear<B>,
    key_heads: usize,
    is_as_in_gguf: bool,
}

impl<B: Backend> Delta<B> {
    pub fn new(model: &Architecture, it: architecture::Delta, device: &B::Device) -> Self {
        let projection = |to| linear(model.width, to, false, device);
        let [outer, inner] = if it.is_as_in_gguf { [1, it.channels()] } else { [it.channels(), 1] };
        let negative = Initializer::Uniform { min: -1.0, max: 0.0 };
        Self {
            in_proj_qkv: projection(it.channels()),
            in_proj_z: projection(it.values()),
            in_proj_a: projection(it.value_heads),
            in_proj_b: projection(it.value_heads),
            taps: negative.init([outer, inner, it.taps], device),
            rates: negative.init([it.value_heads], device),
            dt_bias: negative.init([it.value_heads], device),
            norm: RmsNorm::new(it.value_size, Norms { adds_one: false, ..model.norms }, device),
            out_proj: linear(it.values(), model.width, false, device),
            key_heads: it.key_heads,
            is_as_in_gguf: it.is_as_in_gguf,
        }
    }

    pub fn forward(&self, x: Tensor<B, 2>, state: &mut DeltaState<B>) -> Tensor<B, 2> {
        let [channels, gate, steps, strengths] =
            [&self.in_proj_qkv, &self.in_proj_z, &self.in_proj_a, &self.in_proj_b]
                .map(|it| project(it, x.clone()));
        let (decay, norm) =
            ([self.rates.val(), self.dt_bias.val()], (self.norm.gamma.val(), self.norm.epsilon));
        let net = DeltaNet::new(self.key_heads, self.taps.val(), decay, norm)
            .as_in_gguf(self.is_as_in_gguf);
        project(
            &self.out_proj,
            net.forward(DeltaInputs { channels, gate, steps, strengths }, state),
        )
    }
}
