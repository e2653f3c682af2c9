//! A gated feed-forward layer, and a mixture of them.

use burn::module::{Initializer, Param};
use burn::nn::Linear;
use burn::prelude::*;
use burn_offload_ops::{Experts, Routing, routed_experts, swiglu};

use super::{DecoderConfig, ExpertLayout, linear};
use crate::matmul::project;

#[derive(Module, Debug)]
pub(super) struct Mlp<B: Backend> {
    gate_proj: Linear<B>,
    up_proj: Linear<B>,
    down_proj: Linear<B>,
}

impl<B: Backend> Mlp<B> {
    pub fn new(width: usize, hidden: usize, has_bias: bool, device: &B::Device) -> Self {
        Self {
            gate_proj: linear(width, hidden, has_bias, device),
            up_proj: linear(width, hidden, has_bias, device),
            down_proj: linear(hidden, width, has_bias, device),
        }
    }

    pub fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let gated = swiglu(project(&self.gate_proj, x.clone()), project(&self.up_proj, x));
        project(&self.down_proj, gated)
    }
}

#[derive(Module, Debug)]
pub(super) struct Moe<B: Backend> {
    gate: Linear<B>,
    /// Either these or the stacks are empty.
    experts: Vec<Mlp<B>>,
    stacks: Option<Stacks<B>>,
    experts_per_token: usize,
    has_whole_shares: bool,
}

/// Each is `[experts, out, in]`.
#[derive(Module, Debug)]
struct Stacks<B: Backend> {
    /// Without it, each expert's gate is the upper half of its `up`.
    gate: Option<Param<Tensor<B, 3>>>,
    up: Param<Tensor<B, 3>>,
    down: Param<Tensor<B, 3>>,
}

impl<B: Backend> Moe<B> {
    pub fn new(config: &DecoderConfig, device: &B::Device) -> Self {
        let (width, hidden) = (config.hidden_size, config.expert_size());
        let (count, random) =
            (config.num_local_experts, Initializer::Normal { mean: 0.0, std: 0.02 });
        let stack = |from, to| random.init([count, to, from], device);
        let stacks = |gate, up| Some(Stacks { gate, up, down: stack(hidden, width) });
        let stacks = match config.expert_layout {
            ExpertLayout::Separate => None,
            ExpertLayout::Stacked => stacks(Some(stack(width, hidden)), stack(width, hidden)),
            ExpertLayout::Fused => stacks(None, stack(width, 2 * hidden)),
        };
        let separate = if stacks.is_some() { 0 } else { count };
        Self {
            gate: linear(width, count, false, device),
            experts: (0..separate).map(|_| Mlp::new(width, hidden, false, device)).collect(),
            stacks,
            experts_per_token: config.num_experts_per_tok,
            has_whole_shares: config.norm_topk_prob,
        }
    }

    /// Takes and gives `[tokens, width]`.
    pub fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let matrices = |Mlp { gate_proj, up_proj, down_proj }: &Mlp<B>| {
            [gate_proj, up_proj, down_proj].map(|it| it.weight.val())
        };
        let experts = match &self.stacks {
            Some(Stacks { gate: Some(gate), up, down }) => {
                Experts::Stacked([gate, up, down].map(Param::val))
            }
            Some(Stacks { gate: None, up, down }) => Experts::Fused([up, down].map(Param::val)),
            None => Experts::Separate(self.experts.iter().map(matrices).collect()),
        };
        let routing = Routing::top(self.experts_per_token).normalized(self.has_whole_shares);
        let scores = project(&self.gate, x.clone());
        routed_experts(x, scores, experts, routing)
    }
}
