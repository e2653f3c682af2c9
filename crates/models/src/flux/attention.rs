//! Attention over the text's tokens followed by the image's.

use burn::nn::{Linear, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn_offload_ops::PairRotation;

use super::{EPSILON, FluxConfig};
use crate::attention::{ROTARY_BASE, attend, rotation_over};
use crate::layers::linear;
use crate::matmul::project;

/// Where each token of the text and the image stands.
#[derive(Clone, Debug)]
pub struct Positions<B: Backend> {
    text: PairRotation<B>,
    image: PairRotation<B>,
    both: PairRotation<B>,
}

impl<B: Backend> Positions<B> {
    pub fn new(
        config: &FluxConfig,
        text_tokens: usize,
        [rows, columns]: [usize; 2],
        device: &B::Device,
    ) -> Self {
        let image = (0..rows * columns).map(|token| [0, token / columns, token % columns]);
        let places = std::iter::repeat_n([0; 3], text_tokens).chain(image);
        let both = rotation_over(places, config.axes_dims_rope, ROTARY_BASE, device);
        let image = both.of_tokens(text_tokens..text_tokens + rows * columns);
        Self { text: both.of_tokens(0..text_tokens), image, both }
    }
}

fn norm<B: Backend>(config: &FluxConfig, device: &B::Device) -> RmsNorm<B> {
    RmsNormConfig::new(config.attention_head_dim).with_epsilon(EPSILON).init(device)
}

/// Queries, keys and values, of which the first two are normed and rotated.
fn heads<B: Backend>(
    x: Tensor<B, 2>,
    [to_q, to_k, to_v]: [&Linear<B>; 3],
    [norm_q, norm_k]: [&RmsNorm<B>; 2],
    rotation: &PairRotation<B>,
) -> [Tensor<B, 3>; 3] {
    let ([tokens, width], [head]) = (x.dims(), norm_q.gamma.dims());
    let turned = |linear, norm: &RmsNorm<B>| {
        rotation.apply_normed(project(linear, x.clone()), norm.gamma.val(), norm.epsilon)
    };
    [turned(to_q, norm_q), turned(to_k, norm_k), project(to_v, x.clone())]
        .map(|it| it.reshape([tokens, width / head, head]))
}

/// One set of weights for all tokens.
#[derive(Module, Debug)]
pub(super) struct SingleAttention<B: Backend> {
    to_q: Linear<B>,
    to_k: Linear<B>,
    to_v: Linear<B>,
    norm_q: RmsNorm<B>,
    norm_k: RmsNorm<B>,
}

impl<B: Backend> SingleAttention<B> {
    pub fn new(config: &FluxConfig, device: &B::Device) -> Self {
        let square = || linear(config.width(), config.width(), device);
        let (norm_q, norm_k) = (norm(config, device), norm(config, device));
        Self { to_q: square(), to_k: square(), to_v: square(), norm_q, norm_k }
    }

    pub fn forward(&self, x: Tensor<B, 2>, positions: &Positions<B>) -> Tensor<B, 2> {
        let projections = [&self.to_q, &self.to_k, &self.to_v];
        attend(heads(x, projections, [&self.norm_q, &self.norm_k], &positions.both))
    }
}

/// One set of weights for the image, and one for the text.
#[derive(Module, Debug)]
pub(super) struct JointAttention<B: Backend> {
    to_q: Linear<B>,
    to_k: Linear<B>,
    to_v: Linear<B>,
    norm_q: RmsNorm<B>,
    norm_k: RmsNorm<B>,
    add_q_proj: Linear<B>,
    add_k_proj: Linear<B>,
    add_v_proj: Linear<B>,
    norm_added_q: RmsNorm<B>,
    norm_added_k: RmsNorm<B>,
    to_out: Vec<Linear<B>>,
    to_add_out: Linear<B>,
}

impl<B: Backend> JointAttention<B> {
    pub fn new(config: &FluxConfig, device: &B::Device) -> Self {
        let square = || linear(config.width(), config.width(), device);
        Self {
            to_q: square(),
            to_k: square(),
            to_v: square(),
            norm_q: norm(config, device),
            norm_k: norm(config, device),
            add_q_proj: square(),
            add_k_proj: square(),
            add_v_proj: square(),
            norm_added_q: norm(config, device),
            norm_added_k: norm(config, device),
            to_out: vec![square()],
            to_add_out: square(),
        }
    }

    /// Takes and gives the image's tokens and the text's.
    pub fn forward(
        &self,
        [image, text]: [Tensor<B, 2>; 2],
        positions: &Positions<B>,
    ) -> [Tensor<B, 2>; 2] {
        let ([image_tokens, _], [text_tokens, _]) = (image.dims(), text.dims());
        let projections = [&self.to_q, &self.to_k, &self.to_v];
        let image = heads(image, projections, [&self.norm_q, &self.norm_k], &positions.image);
        let projections = [&self.add_q_proj, &self.add_k_proj, &self.add_v_proj];
        let text =
            heads(text, projections, [&self.norm_added_q, &self.norm_added_k], &positions.text);
        let joined = [0, 1, 2].map(|it| Tensor::cat(vec![text[it].clone(), image[it].clone()], 0));
        let mixed = attend(joined);
        [
            project(&self.to_out[0], mixed.clone().narrow(0, text_tokens, image_tokens)),
            project(&self.to_add_out, mixed.narrow(0, 0, text_tokens)),
        ]
    }
}
