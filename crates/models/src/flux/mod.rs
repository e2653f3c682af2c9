//! The FLUX.1 transformer, for one image at a time. Its fields are named as in a diffusers
//! checkpoint, and are declared in the order of their use.

mod attention;
mod blocks;
mod config;
mod names;
mod sampler;

use burn::nn::Linear;
use burn::prelude::*;
use burn::tensor::activation::silu;

pub use attention::Positions;
pub use config::FluxConfig;
pub use names::flux_mapping;
pub use sampler::unpack_latents;

use crate::layers::{Embedder, linear, modulate, sinusoids};
use crate::matmul::project;
use blocks::{DoubleBlock, Modulation, SingleBlock};

const EPSILON: f64 = 1e-6;
const SINUSOIDS: usize = 256;

#[derive(Module, Debug)]
pub struct Flux<B: Backend> {
    time_text_embed: Conditioner<B>,
    x_embedder: Linear<B>,
    context_embedder: Linear<B>,
    transformer_blocks: Vec<DoubleBlock<B>>,
    single_transformer_blocks: Vec<SingleBlock<B>>,
    norm_out: Modulation<B>,
    proj_out: Linear<B>,
}

/// All that stays the same from one step to the next.
#[derive(Clone, Debug)]
pub struct Prompt<B: Backend> {
    /// T5's output, as `[tokens, joint_attention_dim]`.
    pub text: Tensor<B, 2>,
    /// CLIP's, as `[1, pooled_projection_dim]`.
    pub pooled: Tensor<B, 2>,
    /// A model without `guidance_embeds` ignores it.
    pub guidance: f32,
    pub positions: Positions<B>,
}

impl FluxConfig {
    pub fn init<B: Backend>(&self, device: &B::Device) -> Flux<B> {
        let width = self.width();
        let embedder = |from| Embedder::new(from, width, device);
        Flux {
            time_text_embed: Conditioner {
                timestep_embedder: embedder(SINUSOIDS),
                guidance_embedder: self.guidance_embeds.then(|| embedder(SINUSOIDS)),
                text_embedder: embedder(self.pooled_projection_dim),
            },
            x_embedder: linear(self.in_channels, width, device),
            context_embedder: linear(self.joint_attention_dim, width, device),
            transformer_blocks: (0..self.num_layers)
                .map(|_| DoubleBlock::new(self, device))
                .collect(),
            single_transformer_blocks: (0..self.num_single_layers)
                .map(|_| SingleBlock::new(self, device))
                .collect(),
            norm_out: Modulation::new(width, 2, device),
            proj_out: linear(width, self.in_channels, device),
        }
    }
}

impl<B: Backend> Flux<B> {
    /// The velocity of `latents`, which are `[image tokens, in_channels]`, at a noise level
    /// between 0 and 1.
    pub fn forward(&self, latents: Tensor<B, 2>, sigma: f32, prompt: &Prompt<B>) -> Tensor<B, 2> {
        let (condition, positions) =
            (self.time_text_embed.forward(sigma, prompt), &prompt.positions);
        let ([image_tokens, _], [text_tokens, _]) = (latents.dims(), prompt.text.dims());
        let mut streams = [
            project(&self.x_embedder, latents),
            project(&self.context_embedder, prompt.text.clone()),
        ];
        for block in &self.transformer_blocks {
            streams = block.forward(streams, &condition, positions);
        }
        let [image, text] = streams;
        let mut x = Tensor::cat(vec![text, image], 0);
        for block in &self.single_transformer_blocks {
            x = block.forward(x, &condition, positions);
        }
        let [scale, shift] = self.norm_out.forward(&condition);
        project(
            &self.proj_out,
            modulate(x.narrow(0, text_tokens, image_tokens), shift, scale, EPSILON),
        )
    }
}

#[derive(Module, Debug)]
struct Conditioner<B: Backend> {
    timestep_embedder: Embedder<B>,
    guidance_embedder: Option<Embedder<B>>,
    text_embedder: Embedder<B>,
}

impl<B: Backend> Conditioner<B> {
    /// Gives the condition after the activation that every use of it begins with.
    fn forward(&self, sigma: f32, Prompt { pooled, guidance, .. }: &Prompt<B>) -> Tensor<B, 2> {
        let waves = |value: f32| {
            let waves = sinusoids(1e3 * f64::from(value), SINUSOIDS);
            Tensor::from_data(waves, (&pooled.device(), pooled.dtype()))
        };
        let mut sum = self.timestep_embedder.forward(waves(sigma));
        if let Some(embedder) = &self.guidance_embedder {
            sum = sum + embedder.forward(waves(*guidance));
        }
        silu(sum + self.text_embedder.forward(pooled.clone()))
    }
}
