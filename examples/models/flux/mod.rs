//! The FLUX.1 transformer, for one image at a time. Its fields are named as in a diffusers
//! checkpoint, and are declared in the order of their use.

mod attention;
mod blocks;
mod config;
mod layers;
mod sampler;

use burn::nn::Linear;
use burn::prelude::*;

pub use attention::Positions;
pub use config::FluxConfig;
pub use sampler::{Schedule, unpack_latents};

use blocks::{DoubleBlock, SingleBlock};
use layers::{Modulation, linear, modulate, project, project_then, silu, unfused};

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
        let embedder = |from| Embedder {
            linear_1: linear(from, width, device),
            linear_2: linear(width, width, device),
        };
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
            modulate(unfused(x.narrow(0, text_tokens, image_tokens)), shift, scale),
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
        let waves = |value| Tensor::from_data(sinusoids(value), (&pooled.device(), pooled.dtype()));
        let mut sum = self.timestep_embedder.forward(waves(sigma));
        if let Some(embedder) = &self.guidance_embedder {
            sum = unfused(sum + embedder.forward(waves(*guidance)));
        }
        unfused(silu(sum + self.text_embedder.forward(pooled.clone())))
    }
}

#[derive(Module, Debug)]
struct Embedder<B: Backend> {
    linear_1: Linear<B>,
    linear_2: Linear<B>,
}

impl<B: Backend> Embedder<B> {
    fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        project(&self.linear_2, project_then(&self.linear_1, x, silu))
    }
}

/// Cosines and then sines of a thousand times `value`, at falling frequencies.
fn sinusoids(value: f32) -> TensorData {
    const HALF: usize = SINUSOIDS / 2;
    let angles = (0..HALF).map(|it| 1e3 * f64::from(value) * 1e-4f64.powf(it as f64 / HALF as f64));
    let waves = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
    TensorData::new(waves.map(|wave| wave as f32).collect(), [1, SINUSOIDS])
}
