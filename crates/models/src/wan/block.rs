//! One block: attention over the video, attention to the text, and a feed-forward layer.

use burn::module::{Initializer, Param};
use burn::nn::{LayerNorm, LayerNormConfig, Linear, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn_offload_ops::{PairRotation, rms_norm};

use super::WanConfig;
use crate::attention::attend_apart;
use crate::layers::{FeedForward, linear, modulate, wide};
use crate::matmul::project;

/// Rows that are added to the timestep's to give shifts, scales and gates, as `[1, rows, width]`.
pub(super) fn modulation_table<B: Backend>(
    rows: usize,
    width: usize,
    device: &B::Device,
) -> Param<Tensor<B, 3>> {
    Initializer::Normal { mean: 0.0, std: (width as f64).sqrt().recip() }
        .init([1, rows, width], device)
}

/// Each row of the sum as `[1, width]`, in f32.
pub(super) fn modulation<B: Backend, const ROWS: usize>(
    table: &Param<Tensor<B, 3>>,
    time: &Tensor<B, 3>,
) -> [Tensor<B, 2>; ROWS] {
    let sum = (wide(table.val()) + wide(time.clone())).squeeze_dim::<2>(0);
    std::array::from_fn(|row| sum.clone().narrow(0, row, 1))
}

#[derive(Module, Debug)]
pub(super) struct Block<B: Backend> {
    scale_shift_table: Param<Tensor<B, 3>>,
    attn1: Attention<B>,
    norm2: Option<LayerNorm<B>>,
    attn2: Attention<B>,
    ffn: FeedForward<B>,
    epsilon: f64,
}

impl<B: Backend> Block<B> {
    pub fn new(config: &WanConfig, device: &B::Device) -> Self {
        let (width, epsilon) = (config.width(), config.eps);
        Self {
            scale_shift_table: modulation_table(6, width, device),
            attn1: Attention::new(config, device),
            norm2: config
                .cross_attn_norm
                .then(|| LayerNormConfig::new(width).with_epsilon(epsilon).init(device)),
            attn2: Attention::new(config, device),
            ffn: FeedForward::new(width, config.ffn_dim, device),
            epsilon,
        }
    }

    /// `x` and `text` have the rows of so many `passes`, one after another.
    pub fn forward(
        &self,
        x: Tensor<B, 2>,
        text: &Tensor<B, 2>,
        time: &Tensor<B, 3>,
        rotation: &PairRotation<B>,
        passes: usize,
    ) -> Tensor<B, 2> {
        let [shift, scale, gate, ffn_shift, ffn_scale, ffn_gate] =
            modulation(&self.scale_shift_table, time);
        let add_gated = |x: Tensor<B, 2>, change: Tensor<B, 2>, gate: Tensor<B, 2>| {
            let dtype = x.dtype();
            (wide(change) * gate + wide(x)).cast(dtype)
        };

        let normed = modulate(x.clone(), shift, scale, self.epsilon);
        let [queries, keys, values] = self.attn1.heads(normed.clone(), normed);
        let mixed = self.attn1.mix([rotation.apply(queries), rotation.apply(keys), values], passes);
        let x = add_gated(x, mixed, gate);

        let normed = self.norm2.iter().fold(x.clone(), |x, norm| norm.forward(x));
        let x = x + self.attn2.mix(self.attn2.heads(normed, text.clone()), passes);

        let change = self.ffn.forward(modulate(x.clone(), ffn_shift, ffn_scale, self.epsilon));
        add_gated(x, change, ffn_gate)
    }
}

#[derive(Module, Debug)]
struct Attention<B: Backend> {
    to_q: Linear<B>,
    norm_q: RmsNorm<B>,
    to_k: Linear<B>,
    norm_k: RmsNorm<B>,
    to_v: Linear<B>,
    to_out: Vec<Linear<B>>,
    heads: usize,
}

impl<B: Backend> Attention<B> {
    fn new(config: &WanConfig, device: &B::Device) -> Self {
        let square = || linear(config.width(), config.width(), device);
        let norm = || RmsNormConfig::new(config.width()).with_epsilon(config.eps).init(device);
        Self {
            to_q: square(),
            norm_q: norm(),
            to_k: square(),
            norm_k: norm(),
            to_v: square(),
            to_out: vec![square()],
            heads: config.num_attention_heads,
        }
    }

    /// Queries of `x`, and keys and values of `source`. The norms span all heads.
    fn heads(&self, x: Tensor<B, 2>, source: Tensor<B, 2>) -> [Tensor<B, 2>; 3] {
        let normed = |x, norm: &RmsNorm<B>| rms_norm(x, norm.gamma.val(), norm.epsilon);
        let queries = normed(project(&self.to_q, x), &self.norm_q);
        let keys = normed(project(&self.to_k, source.clone()), &self.norm_k);
        [queries, keys, project(&self.to_v, source)]
    }

    fn mix(&self, heads: [Tensor<B, 2>; 3], passes: usize) -> Tensor<B, 2> {
        let lengths = vec![[0, 1].map(|it| heads[it].dims()[0] / passes); passes];
        let heads = heads.map(|it| it.reshape([0, self.heads as i32, -1]));
        project(&self.to_out[0], attend_apart(heads, &lengths))
    }
}
