//! One block: attention and a gated feed-forward layer, each between two norms.

use burn::nn::{Linear, LinearConfig, LinearLayout, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn_offload_ops::{PairRotation, add_rms_norm, rms_norm, swiglu};

use super::ZImageConfig;
use crate::attention::attend_apart;
use crate::layers::{linear, wide};
use crate::matmul::project;

/// diffusers has this for the norms of queries and keys, whatever the config says.
const HEAD_EPSILON: f64 = 1e-5;

/// Sequences that lie one after another in the rows of a tensor.
#[derive(Clone, Debug)]
pub(super) struct Sequences<B: Backend> {
    pub lengths: Vec<usize>,
    pub rotation: PairRotation<B>,
}

#[derive(Module, Debug)]
pub(super) struct Block<B: Backend> {
    /// One, or none in a block for the text alone.
    adaLN_modulation: Vec<Linear<B>>,
    attention_norm1: RmsNorm<B>,
    attention: Attention<B>,
    attention_norm2: RmsNorm<B>,
    ffn_norm1: RmsNorm<B>,
    feed_forward: FeedForward<B>,
    ffn_norm2: RmsNorm<B>,
}

#[derive(Module, Debug)]
struct Attention<B: Backend> {
    to_q: Linear<B>,
    norm_q: Option<RmsNorm<B>>,
    to_k: Linear<B>,
    norm_k: Option<RmsNorm<B>>,
    to_v: Linear<B>,
    to_out: [Linear<B>; 1],
    heads: usize,
}

#[derive(Module, Debug)]
struct FeedForward<B: Backend> {
    w1: Linear<B>,
    w3: Linear<B>,
    w2: Linear<B>,
}

impl<B: Backend> Block<B> {
    pub fn new(config: &ZImageConfig, is_modulated: bool, device: &B::Device) -> Self {
        let (width, hidden) = (config.dim, (config.dim as f64 / 3.0 * 8.0) as usize);
        let plain = |from, to| {
            LinearConfig::new(from, to).with_bias(false).with_layout(LinearLayout::Col).init(device)
        };
        let norm = || RmsNormConfig::new(width).with_epsilon(config.norm_eps).init(device);
        let head_norm =
            || RmsNormConfig::new(width / config.n_heads).with_epsilon(HEAD_EPSILON).init(device);
        let modulation = is_modulated.then(|| linear(config.time_width(), 4 * width, device));
        Self {
            adaLN_modulation: Vec::from_iter(modulation),
            attention_norm1: norm(),
            attention: Attention {
                to_q: plain(width, width),
                norm_q: config.qk_norm.then(head_norm),
                to_k: plain(width, width),
                norm_k: config.qk_norm.then(head_norm),
                to_v: plain(width, width),
                to_out: [plain(width, width)],
                heads: config.n_heads,
            },
            attention_norm2: norm(),
            ffn_norm1: norm(),
            feed_forward: FeedForward {
                w1: plain(width, hidden),
                w3: plain(width, hidden),
                w2: plain(hidden, width),
            },
            ffn_norm2: norm(),
        }
    }

    pub fn forward(
        &self,
        x: Tensor<B, 2>,
        time: Option<&Tensor<B, 2>>,
        sequences: &Sequences<B>,
    ) -> Tensor<B, 2> {
        let ([first, second, third, fourth], epsilon) = (self.gains(time), self.ffn_norm1.epsilon);
        let change = self.attention.forward(rms_norm(x.clone(), first, epsilon), sequences);
        let (x, normed) = add_rms_norm(x, rms_norm(change, second, epsilon), third, epsilon);
        let FeedForward { w1, w3, w2 } = &self.feed_forward;
        let gated = swiglu(project(w1, normed.clone()), project(w3, normed));
        x + rms_norm(project(w2, gated), fourth, epsilon)
    }

    /// Each norm's gain. The timestep scales those before a layer, and gates those after one.
    fn gains(&self, time: Option<&Tensor<B, 2>>) -> [Tensor<B, 1>; 4] {
        let norms =
            [&self.attention_norm1, &self.attention_norm2, &self.ffn_norm1, &self.ffn_norm2];
        let gains = norms.map(|it| it.gamma.val());
        let Some((layer, time)) = self.adaLN_modulation.first().zip(time) else { return gains };
        let (all, [width]) = (project(layer, time.clone()).squeeze_dim::<1>(0), gains[0].dims());
        std::array::from_fn(|it| {
            let own = wide(all.clone().narrow(0, it * width, width));
            let factor = if it % 2 == 0 { own + 1.0 } else { own.tanh() };
            (wide(gains[it].clone()) * factor).cast(time.dtype())
        })
    }
}

impl<B: Backend> Attention<B> {
    fn forward(
        &self,
        x: Tensor<B, 2>,
        Sequences { lengths, rotation }: &Sequences<B>,
    ) -> Tensor<B, 2> {
        let turned = |layer, norm: &Option<RmsNorm<B>>| match (project(layer, x.clone()), norm) {
            (x, Some(norm)) => rotation.apply_normed(x, norm.gamma.val(), norm.epsilon),
            (x, None) => rotation.apply(x),
        };
        let (queries, keys) = (turned(&self.to_q, &self.norm_q), turned(&self.to_k, &self.norm_k));
        let heads = [queries, keys, project(&self.to_v, x)]
            .map(|it| it.reshape([0, self.heads as i32, -1]));
        let lengths = Vec::from_iter(lengths.iter().map(|&it| [it; 2]));
        project(&self.to_out[0], attend_apart(heads, &lengths))
    }
}
