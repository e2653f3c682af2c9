//! A gated feed-forward layer, and a mixture of them.

use burn::module::{Initializer, Param};
use burn::nn::Linear;
use burn::prelude::*;
use burn_offload_ops::{
    Activation, ExpertLayer, Experts, Routing, add_shared_expert, gated, routed_experts,
};
use burn_offload_text::architecture::{self, Architecture, ExpertLayout, FeedForward};

use super::linear;
use crate::matmul::project;

const RANDOM: Initializer = Initializer::Normal { mean: 0.0, std: 0.02 };

#[derive(Module, Debug)]
pub(super) struct Mlp<B: Backend> {
    gate_proj: Linear<B>,
    up_proj: Linear<B>,
    down_proj: Linear<B>,
    #[module(skip)]
    activation: Activation,
}

impl<B: Backend> Mlp<B> {
    pub fn new(width: usize, it: architecture::Mlp, device: &B::Device) -> Self {
        Self {
            gate_proj: linear(width, it.hidden, it.has_biases, device),
            up_proj: linear(width, it.hidden, it.has_biases, device),
            down_proj: linear(it.hidden, width, it.has_biases, device),
            activation: activation_of(it),
        }
    }

    pub fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let [gate, up] = [&self.gate_proj, &self.up_proj].map(|it| project(it, x.clone()));
        project(&self.down_proj, gated(gate, up, self.activation))
    }
}

fn activation_of(mlp: architecture::Mlp) -> Activation {
    match mlp.activation {
        architecture::Activation::Silu => Activation::Silu,
        architecture::Activation::Gelu => Activation::Gelu,
        architecture::Activation::ClampedSilu { slope, limit } => {
            Activation::ClampedSilu { slope, limit }
        }
    }
}

#[derive(Module, Debug)]
pub(super) struct Moe<B: Backend> {
    gate: Linear<B>,
    /// Either these or the stacks are empty.
    experts: Vec<Mlp<B>>,
    stacks: Option<Stacks<B>>,
    scales: Option<Param<Tensor<B, 1>>>,
    shared_expert: Option<Mlp<B>>,
    shared_expert_gate: Option<Linear<B>>,
    #[module(skip)]
    settings: architecture::Experts,
}

/// Without a gate of their own, `up` and its bias have the gate's too.
#[derive(Module, Debug)]
struct Stacks<B: Backend> {
    gate: Option<Param<Tensor<B, 3>>>,
    up: Param<Tensor<B, 3>>,
    down: Param<Tensor<B, 3>>,
    gate_bias: Option<Param<Tensor<B, 2>>>,
    up_bias: Option<Param<Tensor<B, 2>>>,
    down_bias: Option<Param<Tensor<B, 2>>>,
    #[module(skip)]
    layout: ExpertLayout,
}

impl<B: Backend> Moe<B> {
    pub fn new(model: &Architecture, part: FeedForward, device: &B::Device) -> Option<Self> {
        let (it, width) = (part.experts()?, model.width);
        let is_stacked = model.expert_layout != ExpertLayout::Separate;
        let separate = (0..it.count).filter(|_| !is_stacked);
        let shared = part.mlp().filter(|_| matches!(part, FeedForward::Shared(..)));
        let has_scales = matches!(part, FeedForward::Parallel(..));
        Some(Self {
            gate: linear(width, it.count, it.each.has_biases, device),
            experts: separate.map(|_| Mlp::new(width, it.each, device)).collect(),
            stacks: is_stacked.then(|| Stacks::new(model, it, device)),
            scales: has_scales.then(|| Initializer::Ones.init([it.count], device)),
            shared_expert: shared.map(|it| Mlp::new(width, it, device)),
            shared_expert_gate: shared.map(|_| linear(width, 1, false, device)),
            settings: it,
        })
    }

    /// Takes the inputs of the experts and of the router, and gives `[tokens, width]` too.
    pub fn forward(&self, x: Tensor<B, 2>, for_router: Tensor<B, 2>) -> Tensor<B, 2> {
        let matrices =
            |it: &Mlp<B>| [&it.gate_proj, &it.up_proj, &it.down_proj].map(|it| it.weight.val());
        let experts = match &self.stacks {
            Some(stacks) => stacks.experts(),
            None => Experts::Separate(self.experts.iter().map(matrices).collect()).into(),
        };
        let experts = experts.with_activation(activation_of(self.settings.each));
        let experts = self.scales.iter().map(Param::val).fold(experts, ExpertLayer::with_scales);
        let routing = Routing::top(self.settings.per_token).normalized(self.settings.is_normalized);
        let routed = routed_experts(x.clone(), project(&self.gate, for_router), experts, routing);
        match self.shared_expert.as_ref().zip(self.shared_expert_gate.as_ref()) {
            Some((shared, gate)) => {
                add_shared_expert(routed, shared.forward(x.clone()), x, gate.weight.val())
            }
            None => routed,
        }
    }
}

impl<B: Backend> Stacks<B> {
    fn new(model: &Architecture, it: architecture::Experts, device: &B::Device) -> Self {
        let (layout, width, hidden) = (model.expert_layout, model.width, it.each.hidden);
        let stack = |from, to| match layout {
            ExpertLayout::InterleavedColumns => RANDOM.init([it.count, from, to], device),
            _ => RANDOM.init([it.count, to, from], device),
        };
        let bias = |to| it.each.has_biases.then(|| RANDOM.init([it.count, to], device));
        let has_gate = layout == ExpertLayout::Stacked;
        let widened = if has_gate { hidden } else { 2 * hidden };
        Self {
            gate: has_gate.then(|| stack(width, hidden)),
            up: stack(width, widened),
            down: stack(hidden, width),
            gate_bias: bias(hidden).filter(|_| has_gate),
            up_bias: bias(widened),
            down_bias: bias(width),
            layout,
        }
    }

    fn experts(&self) -> ExpertLayer<B> {
        let [up, down] = [self.up.val(), self.down.val()];
        let experts = ExpertLayer::from(match (&self.gate, self.layout) {
            (Some(gate), _) => Experts::Stacked([gate.val(), up, down]),
            (_, ExpertLayout::Interleaved) => Experts::Interleaved([up, down]),
            (_, ExpertLayout::InterleavedColumns) => {
                Experts::Interleaved([up, down].map(|it| it.swap_dims(1, 2)))
            }
            _ => Experts::Fused([up, down]),
        });
        let Some((up, down)) = self.up_bias.as_ref().zip(self.down_bias.as_ref()) else {
            return experts;
        };
        let hidden = up.dims()[1] / 2;
        let [gate, up] = match (&self.gate_bias, self.layout) {
            (Some(gate), _) => [gate.val(), up.val()],
            (_, ExpertLayout::Fused) => [0, hidden].map(|first| up.val().narrow(1, first, hidden)),
            _ => [0, 1].map(|first| up.val().slice(s![.., first..;2])),
        };
        experts.with_biases([gate, up, down.val()])
    }
}
