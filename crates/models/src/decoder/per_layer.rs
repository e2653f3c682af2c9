//! A second embedding table, which gives each layer an input of its own.

use burn::nn::{Embedding, EmbeddingConfig, Linear};
use burn::prelude::*;
use burn_offload_ops::{Activation, gated};
use burn_offload_text::architecture::Architecture;

use super::{RmsNorm, linear, rows};
use crate::matmul::project;

#[derive(Module, Debug)]
pub(super) struct PerLayerTable<B: Backend> {
    embed_tokens: Embedding<B>,
    projection: Linear<B>,
    norm: RmsNorm<B>,
    width: usize,
}

impl<B: Backend> PerLayerTable<B> {
    pub fn new(model: &Architecture, width: usize, device: &B::Device) -> Self {
        let all = model.layers.len() * width;
        Self {
            embed_tokens: EmbeddingConfig::new(model.vocab_size, all).init(device),
            projection: linear(model.width, all, false, device),
            norm: RmsNorm::new(width, model.norms, device),
            width,
        }
    }

    /// Takes the tokens with their first embeddings, and gives `[tokens, layers, width]`.
    pub fn forward(&self, tokens: &[u32], x: Tensor<B, 2>) -> Tensor<B, 3> {
        let own = rows(&self.embed_tokens, tokens, (self.width as f64).sqrt());
        let shape = [tokens.len(), own.dims()[1] / self.width, self.width];
        let projected = project(&self.projection, x.clone()) / (x.dims()[1] as f64).sqrt();
        (self.norm.forward(projected.reshape(shape)) + own.reshape(shape)) * 0.5f64.sqrt()
    }
}

/// What a layer makes of its input from that table.
#[derive(Module, Debug)]
pub(super) struct PerLayerInput<B: Backend> {
    gate: Linear<B>,
    projection: Linear<B>,
    norm: RmsNorm<B>,
}

impl<B: Backend> PerLayerInput<B> {
    pub fn new(model: &Architecture, width: usize, device: &B::Device) -> Self {
        Self {
            gate: linear(model.width, width, false, device),
            projection: linear(width, model.width, false, device),
            norm: RmsNorm::new(model.width, model.norms, device),
        }
    }

    pub fn forward(&self, x: Tensor<B, 2>, input: Tensor<B, 2>) -> Tensor<B, 2> {
        let gated = gated(project(&self.gate, x), input, Activation::Gelu);
        self.norm.forward(project(&self.projection, gated))
    }
}
