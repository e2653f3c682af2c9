//! The decoder's layers, over single frames.

use std::collections::HashMap;

use burn::module::{Initializer, Param, ParamId};
use burn::nn::Gelu;
use burn::nn::conv::{Conv2d, Conv3d, Conv3dConfig};
use burn::prelude::*;
use burn::tensor::activation::silu;
use burn::tensor::module::conv3d;
use burn::tensor::ops::ConvOptions;
use burn_offload_ops::rms_norm;

use crate::attention::attend_in_one_head;
use crate::vae::blocks::{as_planes, conv as flat_conv, doubled};

/// `[rows, columns, channels]`.
pub(super) type Frame<B> = Tensor<B, 3>;

/// A norm divides by at least the root of this.
const MIN_SQUARES: f64 = 1e-24;
const MAX_SCORES: usize = 1 << 24;

/// The last two frames that each convolution has been given. A video begins with an empty one.
#[derive(Default)]
pub struct History<B: Backend>(HashMap<ParamId, [Frame<B>; 2]>);

impl<B: Backend> History<B> {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Frames before the first are zeros.
    pub(super) fn convolve(&mut self, layer: &Conv3d<B>, frame: Frame<B>) -> Frame<B> {
        let ([depth, height, width], id) = (layer.kernel_size, layer.weight.id);
        let mut frames = frame.clone().unsqueeze::<4>();
        if depth > 1 {
            let zeros = || [(); 2].map(|()| frame.zeros_like());
            let [older, last] = self.0.remove(&id).unwrap_or_else(zeros);
            frames = Tensor::stack(vec![older, last.clone(), frame.clone()], 0);
            self.0.insert(id, [last, frame]);
        }
        let (weight, bias) = (layer.weight.val(), layer.bias.as_ref().map(Param::val));
        let options = ConvOptions::new([1; 3], [0, height / 2, width / 2], [1; 3], 1);
        let output =
            conv3d(frames.unsqueeze::<5>().permute([0, 4, 1, 2, 3]), weight, bias, options);
        output.permute([0, 2, 3, 4, 1]).flatten(0, 2)
    }
}

pub(super) fn conv<B: Backend>(
    channels: [usize; 2],
    taps: [usize; 3],
    device: &B::Device,
) -> Conv3d<B> {
    Conv3dConfig::new(channels, taps).init(device)
}

/// An RMS norm of each pixel, with the gain as `[channels, 1, 1, 1]`.
#[derive(Module, Debug)]
pub(super) struct Norm<B: Backend> {
    gamma: Param<Tensor<B, 4>>,
}

impl<B: Backend> Norm<B> {
    pub fn new(channels: usize, device: &B::Device) -> Self {
        Self { gamma: Initializer::Ones.init([channels, 1, 1, 1], device) }
    }

    /// The norm, and then SiLU.
    pub fn activate(&self, x: Frame<B>) -> Frame<B> {
        silu(normed(x, self.gamma.val().flatten(0, 3)))
    }
}

fn normed<B: Backend>(x: Frame<B>, gain: Tensor<B, 1>) -> Frame<B> {
    let epsilon = MIN_SQUARES / gain.dims()[0] as f64;
    rms_norm(x, gain, epsilon)
}

#[derive(Module, Debug)]
pub(super) struct Resnet<B: Backend> {
    norm1: Norm<B>,
    conv1: Conv3d<B>,
    norm2: Norm<B>,
    conv2: Conv3d<B>,
    conv_shortcut: Option<Conv3d<B>>,
}

impl<B: Backend> Resnet<B> {
    pub fn new([from, to]: [usize; 2], device: &B::Device) -> Self {
        Self {
            norm1: Norm::new(from, device),
            conv1: conv([from, to], [3; 3], device),
            norm2: Norm::new(to, device),
            conv2: conv([to, to], [3; 3], device),
            conv_shortcut: (from != to).then(|| conv([from, to], [1; 3], device)),
        }
    }

    pub fn forward(&self, x: Frame<B>, history: &mut History<B>) -> Frame<B> {
        let hidden = history.convolve(&self.conv1, self.norm1.activate(x.clone()));
        let change = history.convolve(&self.conv2, self.norm2.activate(hidden));
        change + self.conv_shortcut.iter().fold(x, |x, it| history.convolve(it, x))
    }
}

#[derive(Module, Debug)]
pub(super) struct Upsampler<B: Backend> {
    /// Its first half of channels is one frame, and its second the next.
    time_conv: Option<Conv3d<B>>,
    /// The first only holds the place of diffusers' interpolation.
    resample: (Gelu, Conv2d<B>),
}

impl<B: Backend> Upsampler<B> {
    pub fn new(channels: usize, doubles_frames: bool, device: &B::Device) -> Self {
        Self {
            time_conv: doubles_frames.then(|| conv([channels, 2 * channels], [3, 1, 1], device)),
            resample: (Gelu::new(), flat_conv([channels, channels / 2], 3, device)),
        }
    }

    /// A video's first frame is not doubled, and stays out of the history of those that are.
    pub fn forward(
        &self,
        mut frames: Vec<Frame<B>>,
        is_first: bool,
        history: &mut History<B>,
    ) -> Vec<Frame<B>> {
        if let Some(layer) = self.time_conv.as_ref().filter(|_| !is_first) {
            frames =
                frames.into_iter().flat_map(|x| history.convolve(layer, x).chunk(2, 2)).collect();
        }
        let enlarged = |x| as_planes(doubled(x), |it| self.resample.1.forward(it));
        frames.into_iter().map(enlarged).collect()
    }
}

/// One head over a frame's pixels.
#[derive(Module, Debug)]
pub(super) struct Attention<B: Backend> {
    norm: FlatNorm<B>,
    to_qkv: Conv2d<B>,
    proj: Conv2d<B>,
}

#[derive(Module, Debug)]
struct FlatNorm<B: Backend> {
    gamma: Param<Tensor<B, 3>>,
}

impl<B: Backend> Attention<B> {
    pub fn new(channels: usize, device: &B::Device) -> Self {
        Self {
            norm: FlatNorm { gamma: Initializer::Ones.init([channels, 1, 1], device) },
            to_qkv: flat_conv([channels, 3 * channels], 1, device),
            proj: flat_conv([channels; 2], 1, device),
        }
    }

    pub fn forward(&self, x: Frame<B>) -> Frame<B> {
        let (dims, normed) = (x.dims(), normed(x.clone(), self.norm.gamma.val().flatten(0, 2)));
        let all = as_planes(normed, |it| self.to_qkv.forward(it)).flatten::<2>(0, 1);
        let operands = [0, 1, 2].map(|it| all.clone().narrow(1, it * dims[2], dims[2]));
        let mixed = attend_in_one_head(operands, MAX_SCORES).reshape(dims);
        as_planes(mixed, |it| self.proj.forward(it)) + x
    }
}
