//! A gated feed-forward layer, and a mixture of them.

use burn::module::{Initializer, Param};
use burn::nn::Linear;
use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use burn::tensor::activation::silu;

use super::{DecoderConfig, ExpertLayout, linear};
use crate::matmul::{matmul, project};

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
        let gated = silu(project(&self.gate_proj, x.clone())) * project(&self.up_proj, x);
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

/// The tokens that have chosen one expert, and its share in each.
#[derive(Clone, Default)]
struct Assignment {
    tokens: Vec<i32>,
    shares: Vec<f32>,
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
        let (mut mixed, device) = (x.zeros_like(), x.device());
        for (expert, Assignment { tokens, shares }) in self.route(x.clone()).into_iter().enumerate()
        {
            mixed = match shares[..] {
                [] => continue,
                [share] if x.dims()[0] == 1 => mixed + self.run(expert, x.clone()) * share,
                _ => {
                    let tokens = Tensor::<B, 1, Int>::from_data(&tokens[..], &device);
                    let shares = Tensor::<B, 1>::from_data(&shares[..], &device).unsqueeze_dim(1);
                    let own = self.run(expert, x.clone().select(0, tokens.clone())) * shares;
                    mixed.select_assign(0, tokens, own, IndexingUpdateOp::Add)
                }
            };
        }
        mixed
    }

    /// Each token takes the experts with the highest scores. Their shares are a softmax, over them
    /// or over all.
    fn route(&self, x: Tensor<B, 2>) -> Vec<Assignment> {
        let scores = project(&self.gate, x);
        let mut assignments = vec![Assignment::default(); scores.dims()[1]];
        let scores = Vec::from_iter(scores.into_data().iter::<f32>());
        for (token, scores) in (0..).zip(scores.chunks(assignments.len())) {
            let mut ranked = Vec::from_iter(0..scores.len());
            ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            let best = &ranked[..self.experts_per_token];
            let weight = |&expert: &usize| (scores[expert] - scores[best[0]]).exp();
            let sharing = if self.has_whole_shares { best } else { &ranked };
            let total: f32 = sharing.iter().map(weight).sum();
            for expert in best {
                assignments[*expert].tokens.push(token);
                assignments[*expert].shares.push(weight(expert) / total);
            }
        }
        assignments
    }

    fn run(&self, expert: usize, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let Some(Stacks { gate, up, down }) = &self.stacks else {
            return self.experts[expert].forward(x);
        };
        let project = |stack: &Param<Tensor<B, 3>>, x| {
            matmul(x, stack.val().narrow(0, expert, 1).squeeze_dim::<2>(0).transpose())
        };
        let gated = match gate {
            Some(gate) => silu(project(gate, x.clone())) * project(up, x),
            None => {
                let both = project(up, x);
                let hidden = both.dims()[1] / 2;
                silu(both.clone().narrow(1, 0, hidden)) * both.narrow(1, hidden, hidden)
            }
        };
        project(down, gated)
    }
}
