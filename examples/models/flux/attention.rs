//! Attention over the text's tokens followed by the image's.

use burn::nn::{Linear, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::DType;

use super::FluxConfig;
use super::layers::{linear, project, size, unfused, wide};

const ROTARY_BASE: f64 = 10_000.0;

/// The rotation of each pair of a head's values, for each token.
#[derive(Clone, Debug)]
pub struct Positions<B: Backend> {
    /// `[tokens, 1, head]`, in f32. A pair's first sine is negated.
    cosines: Tensor<B, 3>,
    sines: Tensor<B, 3>,
    /// The other value of each pair.
    partners: Tensor<B, 1, Int>,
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
        let angles_along = |(place, size): (usize, usize)| {
            (0..size).map(move |it| {
                place as f64 * ROTARY_BASE.powf(-((it / 2 * 2) as f64) / size as f64)
            })
        };
        let angles: Vec<_> = places
            .flat_map(|it| it.into_iter().zip(config.axes_dims_rope).flat_map(angles_along))
            .collect();
        let head = config.attention_head_dim;
        let table = |value: fn(usize, f64) -> f64| {
            let values = angles.iter().enumerate().map(|(index, &it)| value(index, it) as f32);
            let data = TensorData::new(values.collect(), [angles.len() / head, 1, head]);
            Tensor::from_data(data, (device, DType::F32))
        };
        let partners = (0..head as i32).map(|index| index ^ 1).collect();
        Self {
            cosines: table(|_, angle| angle.cos()),
            sines: table(|index, angle| if index % 2 == 0 { -angle.sin() } else { angle.sin() }),
            partners: Tensor::from_data(TensorData::new(partners, [head]), device),
        }
    }

    fn rotate(&self, x: Tensor<B, 3>) -> Tensor<B, 3> {
        let (dtype, partners) = (x.dtype(), x.clone().select(2, self.partners.clone()));
        let turned = wide(partners) * self.sines.clone();
        unfused((wide(x) * self.cosines.clone() + turned).cast(dtype))
    }

    /// Takes queries, keys and values as `[tokens, heads, head]`.
    ///
    /// Burn's own `attention` is fastest when it takes these steps too, but it does not fuse them.
    fn attend(&self, [queries, keys, values]: [Tensor<B, 3>; 3]) -> Tensor<B, 2> {
        let ([tokens, heads, head], dtype) = (queries.dims(), queries.dtype());
        let (queries, keys) = (self.rotate(queries), self.rotate(keys));
        let scores = unfused(queries.permute([1, 0, 2]).matmul(keys.permute([1, 2, 0])));
        let peaks = unfused(wide(unfused(scores.clone().max_dim(2))));
        let shares =
            unfused(((wide(scores) - peaks) * (head as f32).sqrt().recip()).exp().cast(dtype));
        let totals = unfused(shares.clone().sum_dim(2));
        // Dividing afterwards spares a pass over the scores.
        let mixed = unfused(shares.matmul(values.permute([1, 0, 2]))) / totals;
        unfused(mixed.permute([1, 0, 2]).reshape([tokens, heads * head]))
    }
}

fn norm<B: Backend>(config: &FluxConfig, device: &B::Device) -> RmsNorm<B> {
    RmsNormConfig::new(config.attention_head_dim).init(device)
}

/// Queries, keys and values, of which the first two are normed for each head.
fn heads<B: Backend>(
    x: Tensor<B, 2>,
    [to_q, to_k, to_v]: [&Linear<B>; 3],
    [norm_q, norm_k]: [&RmsNorm<B>; 2],
) -> [Tensor<B, 3>; 3] {
    let ([tokens, width], [head]) = (x.dims(), norm_q.gamma.dims());
    let split = |linear| unfused(project(linear, x.clone()).reshape([tokens, width / head, head]));
    let normed = |x: Tensor<B, 3>, norm: &RmsNorm<B>| {
        let (dtype, gain) = (x.dtype(), unfused(norm.gamma.val().unsqueeze()));
        let size = size(wide(x.clone()));
        unfused((wide(x) / size).cast(dtype) * gain)
    };
    [normed(split(to_q), norm_q), normed(split(to_k), norm_k), split(to_v)]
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
        positions.attend(heads(
            x,
            [&self.to_q, &self.to_k, &self.to_v],
            [&self.norm_q, &self.norm_k],
        ))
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
        let image =
            heads(image, [&self.to_q, &self.to_k, &self.to_v], [&self.norm_q, &self.norm_k]);
        let projections = [&self.add_q_proj, &self.add_k_proj, &self.add_v_proj];
        let text = heads(text, projections, [&self.norm_added_q, &self.norm_added_k]);
        let joined = [0, 1, 2].map(|it| Tensor::cat(vec![text[it].clone(), image[it].clone()], 0));
        let mixed = positions.attend(joined);
        [
            project(&self.to_out[0], mixed.clone().narrow(0, text_tokens, image_tokens)),
            project(&self.to_add_out, mixed.narrow(0, 0, text_tokens)),
        ]
    }
}
