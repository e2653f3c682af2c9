//! The Z-Image transformer, for one picture at a time. Its fields are declared in the order of
//! their use, and [`z_image_mapping`] gives a checkpoint their names.
//!
//! The text and the picture each go through a few blocks of their own, and then through the rest
//! together. With guidance, both passes run as one, so that each weight is fetched once.
#![allow(non_snake_case, reason = "fields are named as in a checkpoint")]

mod block;
mod config;
mod names;

use burn::module::{Initializer, Param};
use burn::nn::{Gelu, Linear, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::activation::silu;
use burn_offload_ops::rms_norm;

pub use config::ZImageConfig;
pub use names::z_image_mapping;

use crate::attention::rotation_over;
use crate::layers::{joined, linear, modulate, sinusoids};
use crate::matmul::project;
use block::{Block, Sequences};

/// The text and the picture are each padded to a multiple of this, with tokens that are attended to.
const PADDED_TO: usize = 32;
const SINUSOIDS: usize = 256;
const TIME_HIDDEN: usize = 1024;
const LAST_EPSILON: f64 = 1e-6;

#[derive(Module, Debug)]
pub struct ZImage<B: Backend> {
    cap_embedder: (RmsNorm<B>, Linear<B>),
    cap_pad_token: Param<Tensor<B, 2>>,
    context_refiner: Vec<Block<B>>,
    t_embedder: TimeEmbedder<B>,
    x_embedder: Linear<B>,
    x_pad_token: Param<Tensor<B, 2>>,
    noise_refiner: Vec<Block<B>>,
    layers: Vec<Block<B>>,
    final_layer: FinalLayer<B>,
    time_scale: f64,
}

/// Here and below, a `Gelu` only holds the place of diffusers' SiLU.
#[derive(Module, Debug)]
struct TimeEmbedder<B: Backend> {
    mlp: (Linear<B>, Gelu, Linear<B>),
}

#[derive(Module, Debug)]
struct FinalLayer<B: Backend> {
    adaLN_modulation: (Gelu, Linear<B>),
    linear: Linear<B>,
}

/// All that stays the same from one step to the next, for a pass with each text.
#[derive(Clone, Debug)]
pub struct Prompts<B: Backend> {
    /// After their own blocks.
    texts: Vec<Tensor<B, 2>>,
    pictures: Sequences<B>,
    /// Each picture, followed by its text.
    both: Sequences<B>,
}

impl ZImageConfig {
    pub fn init<B: Backend>(&self, device: &B::Device) -> ZImage<B> {
        let (width, time, patch) = (self.dim, self.time_width(), 4 * self.in_channels);
        let blocks = |count, is_modulated| {
            (0..count).map(|_| Block::new(self, is_modulated, device)).collect()
        };
        let text_norm =
            RmsNormConfig::new(self.cap_feat_dim).with_epsilon(self.norm_eps).init(device);
        let first = linear(SINUSOIDS, TIME_HIDDEN, device);
        ZImage {
            cap_embedder: (text_norm, linear(self.cap_feat_dim, width, device)),
            cap_pad_token: Initializer::Zeros.init([1, width], device),
            context_refiner: blocks(self.n_refiner_layers, false),
            t_embedder: TimeEmbedder {
                mlp: (first, Gelu::new(), linear(TIME_HIDDEN, time, device)),
            },
            x_embedder: linear(patch, width, device),
            x_pad_token: Initializer::Zeros.init([1, width], device),
            noise_refiner: blocks(self.n_refiner_layers, true),
            layers: blocks(self.n_layers, true),
            final_layer: FinalLayer {
                adaLN_modulation: (Gelu::new(), linear(time, width, device)),
                linear: linear(width, patch, device),
            },
            time_scale: self.t_scale,
        }
    }
}

impl<B: Backend> ZImage<B> {
    /// Each of `texts` is `[tokens, cap_feat_dim]`. The picture has so many rows and columns of
    /// tokens, each of which is 2 × 2 latents.
    pub fn prompts(
        &self,
        config: &ZImageConfig,
        texts: Vec<Tensor<B, 2>>,
        [rows, columns]: [usize; 2],
    ) -> Prompts<B> {
        let (device, (norm, layer)) = (texts[0].device(), &self.cap_embedder);
        let embedded = |text| project(layer, rms_norm(text, norm.gamma.val(), norm.epsilon));
        let texts =
            Vec::from_iter(texts.into_iter().map(|it| padded(embedded(it), &self.cap_pad_token)));
        let lengths = Vec::from_iter(texts.iter().map(|it| it.dims()[0]));

        // A text counts from 1 on the first axis, and the picture comes next. Its padding is at 0.
        let of_text = |length: usize| (1..=length).map(|it| [it, 0, 0]);
        let of_picture = |length: usize| {
            let place = move |it| {
                if it < rows * columns { [length + 1, it / columns, it % columns] } else { [0; 3] }
            };
            (0..(rows * columns).next_multiple_of(PADDED_TO)).map(place)
        };
        let sequences = |of_one: &dyn Fn(usize) -> Vec<[usize; 3]>| {
            let each = Vec::from_iter(lengths.iter().map(|&it| of_one(it)));
            let places = each.iter().flatten().copied();
            let rotation = rotation_over(places, config.axes_dims, config.rope_theta, &device);
            Sequences { lengths: each.iter().map(Vec::len).collect(), rotation }
        };
        let alone = sequences(&|length| of_text(length).collect());
        let refined =
            self.context_refiner.iter().fold(joined(texts), |x, it| it.forward(x, None, &alone));
        Prompts {
            texts: refined.split_with_sizes(lengths.clone(), 0),
            pictures: sequences(&|length| of_picture(length).collect()),
            both: sequences(&|length| of_picture(length).chain(of_text(length)).collect()),
        }
    }

    /// The velocity of `latents`, which are `[channels, rows, columns]`, at a noise level between 0
    /// and 1, for each of the texts.
    pub fn forward(
        &self,
        latents: Tensor<B, 3>,
        level: f32,
        prompts: &Prompts<B>,
    ) -> Vec<Tensor<B, 3>> {
        let (Prompts { texts, pictures, both }, dims) = (prompts, latents.dims());
        let [channels, rows, columns] = [dims[0], dims[1] / 2, dims[2] / 2];
        // This model's time runs from the noise to the picture, and so does its output.
        let waves = sinusoids(self.time_scale * (1.0 - f64::from(level)), SINUSOIDS);
        let waves = Tensor::from_data(waves, (&latents.device(), latents.dtype()));
        let time = project(&self.t_embedder.mlp.2, silu(project(&self.t_embedder.mlp.0, waves)));
        let run = |blocks: &[Block<B>], x, sequences| {
            blocks.iter().fold(x, |x, block| block.forward(x, Some(&time), sequences))
        };

        let patches = latents.reshape([channels, rows, 2, columns, 2]).permute([1, 3, 2, 4, 0]);
        let patches = patches.reshape([rows * columns, 4 * channels]);
        let x = padded(project(&self.x_embedder, patches), &self.x_pad_token);
        let x = run(&self.noise_refiner, joined(vec![x; texts.len()]), pictures);
        let pairs = x.split(pictures.lengths[0], 0).into_iter().zip(texts.clone());
        let x = run(&self.layers, joined(pairs.flat_map(<[_; 2]>::from)), both);

        let scale = project(&self.final_layer.adaLN_modulation.1, silu(time));
        let x =
            project(&self.final_layer.linear, modulate(x, scale.zeros_like(), scale, LAST_EPSILON));
        let unpatched = |x: Tensor<B, 2>| {
            let patches = x.narrow(0, 0, rows * columns).reshape([rows, columns, 2, 2, channels]);
            -patches.permute([4, 0, 2, 1, 3]).reshape(dims)
        };
        x.split_with_sizes(both.lengths.clone(), 0).into_iter().map(unpatched).collect()
    }
}

fn padded<B: Backend>(x: Tensor<B, 2>, token: &Param<Tensor<B, 2>>) -> Tensor<B, 2> {
    let [tokens, width] = x.dims();
    let lacking = tokens.next_multiple_of(PADDED_TO) - tokens;
    joined([x].into_iter().chain((lacking > 0).then(|| token.val().expand([lacking, width]))))
}
