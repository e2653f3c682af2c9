//! The Wan 2.1 and 2.2 text-to-video transformer, for one video at a time. Its fields are named as in a
//! diffusers checkpoint, and are declared in the order of their use.

mod block;
mod config;
mod names;

use burn::module::Param;
use burn::nn::Linear;
use burn::nn::conv::{Conv3d, Conv3dConfig};
use burn::prelude::*;
use burn::tensor::activation::silu;
use burn_offload_ops::PairRotation;

pub use config::WanConfig;
pub use names::wan_mapping;

use crate::attention::{ROTARY_BASE, rotation_over};
use crate::layers::{Embedder, gelu, joined, linear, modulate, sinusoids};
use crate::matmul::{matmul, project};
use block::{Block, modulation, modulation_table};

/// Passes run as one while they have no more tokens than this in all, so that each weight is
/// fetched once. A longer video would need too much memory for that, and its passes take turns at
/// each block. It also takes most cards longer over a block than its weights take on the link.
const MAX_JOINED_TOKENS: usize = 1 << 15;

#[derive(Module, Debug)]
pub struct Wan<B: Backend> {
    patch_embedding: Conv3d<B>,
    condition_embedder: Conditioner<B>,
    blocks: Vec<Block<B>>,
    scale_shift_table: Param<Tensor<B, 3>>,
    proj_out: Linear<B>,
    frequencies: usize,
    epsilon: f64,
}

#[derive(Module, Debug)]
struct Conditioner<B: Backend> {
    time_embedder: Embedder<B>,
    time_proj: Linear<B>,
    text_embedder: Embedder<B>,
}

/// Where each token of a video stands.
#[derive(Clone, Debug)]
pub struct Positions<B: Backend> {
    /// For the tokens of as many passes as run as one.
    rotation: PairRotation<B>,
    passes: usize,
}

impl<B: Backend> Positions<B> {
    /// For latents of so many frames, rows and columns, and at most so many `texts` in a step.
    pub fn new(config: &WanConfig, size: [usize; 3], texts: usize, device: &B::Device) -> Self {
        let [frames, rows, columns] = patches(size, config.patch_size);
        let tokens = frames * rows * columns;
        let passes = (MAX_JOINED_TOKENS / tokens).clamp(1, texts);
        let place = |token| [token / (rows * columns), token / columns % rows, token % columns];
        let (head, part) = (config.attention_head_dim, config.attention_head_dim / 6 * 2);
        let places = (0..passes * tokens).map(|row| place(row % tokens));
        let rotation = rotation_over(places, [head - 2 * part, part, part], ROTARY_BASE, device);
        Self { rotation, passes }
    }
}

impl WanConfig {
    pub fn init<B: Backend>(&self, device: &B::Device) -> Wan<B> {
        let (width, patch) = (self.width(), self.patch_size);
        let outputs =
            self.out_channels.unwrap_or(self.in_channels) * patch.iter().product::<usize>();
        Wan {
            patch_embedding: Conv3dConfig::new([self.in_channels, width], patch)
                .with_stride(patch)
                .init(device),
            condition_embedder: Conditioner {
                time_embedder: Embedder::new(self.freq_dim, width, device),
                time_proj: linear(width, 6 * width, device),
                text_embedder: Embedder::new(self.text_dim, width, device),
            },
            blocks: (0..self.num_layers).map(|_| Block::new(self, device)).collect(),
            scale_shift_table: modulation_table(2, width, device),
            proj_out: linear(width, outputs, device),
            frequencies: self.freq_dim,
            epsilon: self.eps,
        }
    }
}

impl<B: Backend> Wan<B> {
    /// The velocity of `latents`, which are `[channels, frames, rows, columns]`, at a timestep
    /// between 0 and 1000, for each of `texts`. Those are UMT5's outputs, as `[tokens, text_dim]`
    /// with the same number of tokens.
    pub fn forward(
        &self,
        latents: Tensor<B, 4>,
        timestep: f32,
        texts: &[Tensor<B, 2>],
        positions: &Positions<B>,
    ) -> Vec<Tensor<B, 4>> {
        let (patch @ [depth, height, width], [_, size @ ..]) =
            (self.patch_embedding.stride, latents.dims());
        let counts @ [frames, rows, columns] = patches(size, patch);
        let waves = sinusoids(timestep.into(), self.frequencies);
        let waves = Tensor::from_data(waves, (&latents.device(), latents.dtype()));
        let (x, tokens) = (self.embed_patches(latents, counts), frames * rows * columns);

        let Conditioner { time_embedder, time_proj, text_embedder } = &self.condition_embedder;
        let time = time_embedder.forward(waves);
        let for_blocks = project(time_proj, silu(time.clone())).reshape([1, 6, -1]);
        let batch = |texts: &[Tensor<B, 2>]| {
            let text = text_embedder.forward_with(joined(texts.to_vec()), gelu);
            let rotation = positions.rotation.of_tokens(0..texts.len() * tokens);
            (joined(vec![x.clone(); texts.len()]), (text, rotation, texts.len()))
        };
        let (mut xs, batches): (Vec<_>, Vec<_>) = texts.chunks(positions.passes).map(batch).unzip();
        drop(x);
        for block in &self.blocks {
            let run = |(x, (text, rotation, passes)): (_, &(_, _, usize))| {
                block.forward(x, text, &for_blocks, rotation, *passes)
            };
            xs = xs.into_iter().zip(&batches).map(run).collect();
        }

        let [shift, scale] = modulation(&self.scale_shift_table, &time.unsqueeze());
        let output = |x| {
            let x = modulate(x, shift.clone(), scale.clone(), self.epsilon);
            project(&self.proj_out, x).split(tokens, 0)
        };
        let unpatched = |x: Tensor<B, 2>| {
            let channels = x.dims()[1] / (depth * height * width);
            let x = x.reshape([frames, rows, columns, depth, height, width, channels]);
            x.permute([6, 0, 3, 1, 4, 2, 5]).reshape([channels, size[0], size[1], size[2]])
        };
        xs.into_iter().flat_map(output).map(unpatched).collect()
    }

    /// The convolution's patches do not overlap, so it is a matmul with each.
    fn embed_patches(
        &self,
        latents: Tensor<B, 4>,
        [frames, rows, columns]: [usize; 3],
    ) -> Tensor<B, 2> {
        let Conv3d { weight, bias, stride: [depth, height, width], .. } = &self.patch_embedding;
        let channels = latents.dims()[0];
        let cut = latents.reshape([channels, frames, *depth, rows, *height, columns, *width]);
        let patches = cut.permute([1, 3, 5, 0, 2, 4, 6]).flatten::<5>(0, 2).flatten(1, 4);
        let embedded = matmul(patches, weight.val().flatten::<2>(1, 4).transpose());
        bias.iter().fold(embedded, |x, bias| x + bias.val().unsqueeze())
    }
}

fn patches(size: [usize; 3], patch: [usize; 3]) -> [usize; 3] {
    let fits = size.iter().zip(patch).all(|(len, part)| len.is_multiple_of(part));
    assert!(fits, "latents of {size:?} cannot be cut into patches of {patch:?}");
    std::array::from_fn(|axis| size[axis] / patch[axis])
}
