//! The decoder's layers, over tiles.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{GroupNorm, GroupNormConfig, Linear, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::silu;
use burn::tensor::module::interpolate;
use burn::tensor::ops::{InterpolateMode, InterpolateOptions};

use super::tiles::Tiles;
use crate::attention::attend_in_one_head;
use crate::layers::{linear, wide};
use crate::matmul::project;

pub(crate) fn conv<B: Backend>(channels: [usize; 2], side: usize, device: &B::Device) -> Conv2d<B> {
    Conv2dConfig::new(channels, [side; 2]).with_padding(PaddingConfig2d::Same).init(device)
}

pub(super) fn norm<B: Backend>(groups: usize, channels: usize, device: &B::Device) -> GroupNorm<B> {
    GroupNormConfig::new(groups, channels).with_epsilon(1e-6).init(device)
}

/// Gives a tile to one of Burn's layers, which take `[1, channels, rows, width]`.
pub(crate) fn as_planes<B: Backend>(
    tile: Tensor<B, 3>,
    layer: impl FnOnce(Tensor<B, 4>) -> Tensor<B, 4>,
) -> Tensor<B, 3> {
    layer(tile.unsqueeze::<4>().permute([0, 3, 1, 2])).permute([0, 2, 3, 1]).squeeze_dim(0)
}

/// Runs `conv` on what `before` makes of `x`, which is `zoom` times as large.
fn convolve_after<B: Backend>(
    conv: &Conv2d<B>,
    x: Tiles<B>,
    zoom: usize,
    before: impl Fn(Tensor<B, 3>) -> Tensor<B, 3>,
) -> Tiles<B> {
    let [filters, _, side, _] = conv.weight.dims();
    let layer = |tile| as_planes(before(tile), |it| conv.forward(it));
    let [output] = x.map([filters, zoom, side / 2], [&layer]);
    output
}

pub(super) fn convolve<B: Backend>(conv: &Conv2d<B>, x: Tiles<B>) -> Tiles<B> {
    convolve_after(conv, x, 1, |tile| tile)
}

/// A group norm, SiLU, and then `conv`.
pub(super) fn activate_and_convolve<B: Backend>(
    norm: &GroupNorm<B>,
    conv: &Conv2d<B>,
    x: Tiles<B>,
) -> Tiles<B> {
    let activate = activator(norm, &x);
    convolve_after(conv, x, 1, activate)
}

fn activator<B: Backend>(
    norm: &GroupNorm<B>,
    x: &Tiles<B>,
) -> impl Fn(Tensor<B, 3>) -> Tensor<B, 3> + use<B> {
    let normalise = normaliser(norm, x);
    move |tile| {
        let dtype = tile.dtype();
        silu(normalise(tile)).cast(dtype)
    }
}

/// Takes the statistics of the whole image, and gives the norm of any of its rows, in f32.
fn normaliser<B: Backend>(
    norm: &GroupNorm<B>,
    x: &Tiles<B>,
) -> impl Fn(Tensor<B, 3>) -> Tensor<B, 3> + use<B> {
    let ([height, width, channels], groups) = (x.dims(), norm.num_groups);
    let mean_of = |term: &dyn Fn(Tensor<B, 3>) -> Tensor<B, 3>| {
        let columns = x.iter().map(|tile| term(wide(tile)).sum_dim(0)).reduce(Tensor::add);
        let sums = columns.expect("an image has a tile").sum_dim(1);
        let sums = sums.reshape([groups, channels / groups]).sum_dim(1);
        let means = sums / (height * width * channels / groups) as f64;
        means.repeat_dim(1, channels / groups).reshape([1, 1, channels])
    };
    let mean = mean_of(&|tile| tile);
    let variance = mean_of(&|tile| (tile - mean.clone()).square());
    let [gain, bias] = [&norm.gamma, &norm.beta]
        .map(|it| wide(it.as_ref().expect("the norm is affine").val()).unsqueeze::<3>());
    let gain = gain / (variance + norm.epsilon).sqrt();
    move |tile| (wide(tile) - mean.clone()) * gain.clone() + bias.clone()
}

#[derive(Module, Debug)]
pub(super) struct Resnet<B: Backend> {
    norm1: GroupNorm<B>,
    conv1: Conv2d<B>,
    norm2: GroupNorm<B>,
    conv2: Conv2d<B>,
    conv_shortcut: Option<Conv2d<B>>,
}

impl<B: Backend> Resnet<B> {
    pub fn new(groups: usize, [from, to]: [usize; 2], device: &B::Device) -> Self {
        Self {
            norm1: norm(groups, from, device),
            conv1: conv([from, to], 3, device),
            norm2: norm(groups, to, device),
            conv2: conv([to, to], 3, device),
            conv_shortcut: (from != to).then(|| conv([from, to], 1, device)),
        }
    }

    pub fn forward(&self, x: Tiles<B>) -> Tiles<B> {
        let [hidden, skipped] = match &self.conv_shortcut {
            None => [activate_and_convolve(&self.norm1, &self.conv1, x.clone()), x],
            // In one pass, so that the wider input is gone by the time that both are whole.
            Some(shortcut) => {
                let activate = activator(&self.norm1, &x);
                let first = |tile| as_planes(activate(tile), |it| self.conv1.forward(it));
                let skip = |tile| as_planes(tile, |it| shortcut.forward(it));
                x.map([shortcut.weight.dims()[0], 1, 1], [&first, &skip])
            }
        };
        activate_and_convolve(&self.norm2, &self.conv2, hidden).add(skipped)
    }
}

#[derive(Module, Debug)]
pub(super) struct Upsampler<B: Backend> {
    conv: Conv2d<B>,
}

impl<B: Backend> Upsampler<B> {
    pub fn new(channels: usize, device: &B::Device) -> Self {
        Self { conv: conv([channels; 2], 3, device) }
    }

    pub fn forward(&self, x: Tiles<B>) -> Tiles<B> {
        convolve_after(&self.conv, x, 2, doubled)
    }
}

/// Repeats each pixel of `[rows, width, channels]` down and across.
pub(crate) fn doubled<B: Backend>(tile: Tensor<B, 3>) -> Tensor<B, 3> {
    let ([rows, width, _], nearest) =
        (tile.dims(), InterpolateOptions::new(InterpolateMode::Nearest));
    as_planes(tile, |it| interpolate(it, [2 * rows, 2 * width], nearest))
}

/// One head over all pixels.
#[derive(Module, Debug)]
pub(super) struct Attention<B: Backend> {
    group_norm: GroupNorm<B>,
    to_q: Linear<B>,
    to_k: Linear<B>,
    to_v: Linear<B>,
    to_out: Vec<Linear<B>>,
}

impl<B: Backend> Attention<B> {
    pub fn new(groups: usize, channels: usize, device: &B::Device) -> Self {
        let square = || linear(channels, channels, device);
        let group_norm = norm(groups, channels, device);
        Self { group_norm, to_q: square(), to_k: square(), to_v: square(), to_out: vec![square()] }
    }

    pub fn forward(&self, x: Tiles<B>) -> Tiles<B> {
        let (dims @ [height, width, channels], tile_values) = (x.dims(), x.tile_values());
        let (normalise, x) = (normaliser(&self.group_norm, &x), x.whole());
        let (pixels, dtype) = (height * width, x.dtype());
        let normed = normalise(x.clone()).cast(dtype).reshape([pixels, channels]);
        let operands = [&self.to_q, &self.to_k, &self.to_v].map(|it| project(it, normed.clone()));
        let change = project(&self.to_out[0], attend_in_one_head(operands, tile_values));
        Tiles::of(change.reshape(dims) + x, tile_values)
    }
}
