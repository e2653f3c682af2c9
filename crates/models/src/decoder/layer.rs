//! One layer: a mixer and a feed-forward part, each of which adds to the layer's input.

use burn::module::{Initializer, Param};
use burn::prelude::*;
use burn_offload_text::architecture::{self, Architecture, FeedForward};

use super::attention::Attention;
use super::delta::Delta;
use super::feed_forward::{Mlp, Moe};
use super::kv_cache::Pass;
use super::per_layer::PerLayerInput;
use super::{RmsNorm, scaled};

#[derive(Module, Debug)]
pub(super) struct Layer<B: Backend> {
    input_layernorm: RmsNorm<B>,
    /// A layer has one of these two.
    self_attn: Option<Attention<B>>,
    linear_attn: Option<Delta<B>>,
    /// It norms the mixer's output if the next one is there, and otherwise does that one's job.
    post_attention_layernorm: RmsNorm<B>,
    pre_feedforward_layernorm: Option<RmsNorm<B>>,
    /// A layer has one of these two, or both with `branches`.
    mlp: Option<Mlp<B>>,
    moe: Option<Moe<B>>,
    branches: Option<Branches<B>>,
    post_feedforward_layernorm: Option<RmsNorm<B>>,
    per_layer: Option<PerLayerInput<B>>,
    layer_scalar: Option<Param<Tensor<B, 1>>>,
    residual_factor: f64,
}

/// The norms of a dense layer and of experts that run side by side.
#[derive(Module, Debug)]
struct Branches<B: Backend> {
    after_mlp: RmsNorm<B>,
    router_norm: RmsNorm<B>,
    before_experts: RmsNorm<B>,
    after_experts: RmsNorm<B>,
}

/// The sum so far, and its norm for the next part.
type Sum<B> = (Tensor<B, 2>, Tensor<B, 2>);

impl<B: Backend> Layer<B> {
    pub fn new(model: &Architecture, it: &architecture::Layer, device: &B::Device) -> Self {
        let norm = || RmsNorm::new(model.width, model.norms, device);
        let is_shared = matches!(it.feed_forward, FeedForward::Shared(..));
        let mlp = it.feed_forward.mlp().filter(|_| !is_shared);
        Self {
            input_layernorm: norm(),
            self_attn: it.mixer.attention().map(|it| Attention::new(model, it, device)),
            linear_attn: it.mixer.delta().map(|it| Delta::new(model, it, device)),
            post_attention_layernorm: norm(),
            pre_feedforward_layernorm: it.has_output_norms.then(norm),
            mlp: mlp.map(|it| Mlp::new(model.width, it, device)),
            moe: Moe::new(model, it.feed_forward, device),
            branches: matches!(it.feed_forward, FeedForward::Parallel(..)).then(|| Branches {
                after_mlp: norm(),
                router_norm: norm(),
                before_experts: norm(),
                after_experts: norm(),
            }),
            post_feedforward_layernorm: it.has_output_norms.then(norm),
            per_layer: model.per_layer_width.map(|it| PerLayerInput::new(model, it, device)),
            layer_scalar: it.has_scalar.then(|| Initializer::Ones.init([1], device)),
            residual_factor: model.residual_factor,
        }
    }

    pub fn first_norm(&self) -> &RmsNorm<B> {
        &self.input_layernorm
    }

    /// `input` is the layer's own from the second table, if there is one.
    pub fn forward(
        &self,
        (x, normed): Sum<B>,
        input: Option<Tensor<B, 2>>,
        (index, pass): (usize, &mut Pass<B>),
        next_norm: &RmsNorm<B>,
    ) -> Sum<B> {
        let mixed = match (&self.self_attn, &self.linear_attn) {
            (Some(attention), _) => attention.forward(normed, index, pass),
            (_, delta) => {
                delta.as_ref().expect("it has a mixer").forward(normed, &mut pass.states[index])
            }
        };
        let (mixed, norm) = match &self.pre_feedforward_layernorm {
            Some(norm) => (self.post_attention_layernorm.forward(mixed), norm),
            None => (mixed, &self.post_attention_layernorm),
        };
        let (mut x, normed) = norm.of_sum(x, scaled(mixed, self.residual_factor));
        let fed = self.feed_forward(&x, normed);
        let fed = self.post_feedforward_layernorm.iter().fold(fed, |it, norm| norm.forward(it));
        let mut addend = scaled(fed, self.residual_factor);
        if let Some((part, input)) = self.per_layer.as_ref().zip(input) {
            x = x + addend;
            addend = part.forward(x.clone(), input);
        }
        match &self.layer_scalar {
            Some(scalar) => {
                let x = (x + addend) * scalar.val().unsqueeze();
                (x.clone(), next_norm.forward(x))
            }
            None => next_norm.of_sum(x, addend),
        }
    }

    fn feed_forward(&self, x: &Tensor<B, 2>, normed: Tensor<B, 2>) -> Tensor<B, 2> {
        match (&self.mlp, &self.moe, &self.branches) {
            (Some(mlp), None, _) => mlp.forward(normed),
            (None, Some(moe), _) => moe.forward(normed.clone(), normed),
            (Some(mlp), Some(moe), Some(norms)) => {
                let dense = norms.after_mlp.forward(mlp.forward(normed));
                let for_router = norms.router_norm.forward(x.clone()) / (x.dims()[1] as f64).sqrt();
                let routed = moe.forward(norms.before_experts.forward(x.clone()), for_router);
                dense + norms.after_experts.forward(routed)
            }
            _ => unreachable!("it was built from a `FeedForward`"),
        }
    }
}
