//! Attention over the KV cache, with its projections.

use burn::module::{Initializer, Param};
use burn::nn::Linear;
use burn::prelude::*;
use burn_offload_ops::{Activation, Heads, gated};
use burn_offload_text::architecture::{self, Architecture, Keys};

use super::kv_cache::Pass;
use super::{RmsNorm, linear};
use crate::matmul::project;

#[derive(Module, Debug)]
pub(super) struct Attention<B: Backend> {
    q_proj: Linear<B>,
    q_norm: Option<RmsNorm<B>>,
    k_proj: Option<Linear<B>>,
    k_norm: Option<RmsNorm<B>>,
    v_proj: Option<Linear<B>>,
    sinks: Option<Param<Tensor<B, 1>>>,
    gate_proj: Option<Linear<B>>,
    o_proj: Linear<B>,
    #[module(skip)]
    settings: architecture::Attention,
    value_epsilon: Option<f64>,
}

impl<B: Backend> Attention<B> {
    pub fn new(model: &Architecture, it: architecture::Attention, device: &B::Device) -> Self {
        let to_heads = |heads| linear(model.width, heads * it.head_size, it.has_biases[0], device);
        let norm = || it.has_norms.then(|| RmsNorm::new(it.head_size, model.norms, device));
        let has_keys = !matches!(it.keys, Keys::Of(_));
        Self {
            q_proj: to_heads(it.heads),
            q_norm: norm(),
            k_proj: has_keys.then(|| to_heads(it.kv_heads)),
            k_norm: norm().filter(|_| has_keys),
            v_proj: (it.keys == Keys::Own).then(|| to_heads(it.kv_heads)),
            sinks: it.has_sinks.then(|| Initializer::Zeros.init([it.heads], device)),
            gate_proj: it.has_gate.then(|| to_heads(it.heads)),
            o_proj: linear(it.heads * it.head_size, model.width, it.has_biases[1], device),
            settings: it,
            value_epsilon: it.has_value_norm.then_some(model.norms.epsilon),
        }
    }

    pub fn forward(&self, x: Tensor<B, 2>, layer: usize, pass: &mut Pass<B>) -> Tensor<B, 2> {
        let mut heads = Heads::new(self.settings.head_size);
        heads = heads.with_rotation(&pass.rotations[self.settings.rotary]);
        heads = self.settings.scale.into_iter().fold(heads, Heads::with_scale);
        heads = self.value_epsilon.into_iter().fold(heads, Heads::with_value_norm);
        heads = self.sinks.iter().map(Param::val).fold(heads, Heads::with_sinks);
        if let Some(of_queries) = &self.q_norm {
            let gains = [of_queries, self.k_norm.as_ref().unwrap_or(of_queries)];
            heads = heads.with_norms(gains.map(RmsNorm::gain), of_queries.epsilon);
        }
        let queries = project(&self.q_proj, x.clone());
        let [keys, values, gate] = [&self.k_proj, &self.v_proj, &self.gate_proj]
            .map(|it| it.as_ref().map(|it| project(it, x.clone())));
        let mixed = match (self.settings.keys, keys) {
            (Keys::Of(source), _) => pass.keys.attend_again(source, queries, heads),
            (_, keys) => {
                let keys = keys.expect("they are its own");
                pass.keys.attend(layer, [queries, keys.clone(), values.unwrap_or(keys)], heads)
            }
        };
        let mixed = gate.into_iter().fold(mixed, |it, gate| gated(gate, it, Activation::Sigmoid));
        project(&self.o_proj, mixed)
    }
}
