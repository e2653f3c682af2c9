//! Runs each of the pipeline's models in turn, on any backend.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::{DType, Distribution};
use burn_offload_models::flux::{Positions, Prompt, unpack_latents};

use super::folder::{Configs, Tokens};
use super::models::{CLIP, FLUX, Models, T5, VAE};
use super::tensors::{Inputs, finite};
use super::{ImageRequest, Latents, Picture};
use crate::Event;

type OnEvent<'a> = &'a mut dyn FnMut(Event);

pub(super) trait AnyStages: Send {
    fn denoise(
        &mut self,
        request: &ImageRequest,
        inputs: Inputs,
        on_event: OnEvent,
    ) -> Result<Latents>;

    /// The decoder must have been loaded.
    fn decode(&self, latents: Latents, on_event: OnEvent) -> Result<Picture>;
}

pub(super) struct Stages<B: Backend> {
    models: Models<B>,
    configs: Configs,
    dtype: DType,
    device: B::Device,
    /// The last prompt with T5's and CLIP's outputs, so that another seed need not encode it again.
    encoded: Option<(Tokens, [Tensor<B, 2>; 2])>,
}

impl<B: Backend> Stages<B> {
    pub fn new(models: Models<B>, configs: Configs, dtype: DType) -> Self {
        Self { models, configs, dtype, device: B::Device::default(), encoded: None }
    }

    fn stage<T>(
        &self,
        model: &'static str,
        on_event: OnEvent,
        work: impl FnOnce(OnEvent) -> Result<T>,
    ) -> Result<T> {
        on_event(Event::StageStarted { model });
        let (start, outcome) = (Instant::now(), work(on_event)?);
        // The next model's activations have other sizes, and could not reuse this one's memory.
        B::sync(&self.device)?;
        B::memory_cleanup(&self.device);
        B::sync(&self.device)?;
        on_event(Event::StageEnded { model, time: start.elapsed() });
        Ok(outcome)
    }

    fn encode(&mut self, tokens: Tokens, on_event: OnEvent) -> Result<[Tensor<B, 2>; 2]> {
        if let Some((_, embeddings)) = self.encoded.as_ref().filter(|it| it.0 == tokens) {
            return Ok(embeddings.clone());
        }
        let (clip, t5) = self.models.text.as_ref().expect("tokens are made only for encoders");
        let pooled = self.stage(CLIP, on_event, |_| Ok(clip.pooled(&tokens.clip)))?;
        let text = self.stage(T5, on_event, |_| Ok(t5.forward(&tokens.t5)))?;
        Ok(self.encoded.insert((tokens, [text, pooled])).1.clone())
    }
}

impl<B: Backend> AnyStages for Stages<B> {
    fn denoise(
        &mut self,
        request: &ImageRequest,
        inputs: Inputs,
        on_event: OnEvent,
    ) -> Result<Latents> {
        let (device, patches @ [rows, columns]) = (&self.device.clone(), inputs.patches);
        let flux = &self.configs.flux;
        // The noise is drawn even if a file replaces it, so that a random prompt does not depend on
        // that.
        let mut shapes = vec![[rows * columns, flux.in_channels]];
        if inputs.tokens.is_none() && inputs.embeddings.is_none() {
            shapes.push([request.text_tokens, flux.joint_attention_dim]);
            shapes.push([1, flux.pooled_projection_dim]);
        }
        let mut random = seeded_noise::<B>(request.seed, &shapes, device)?.into_iter();
        let mut next_random = || random.next().expect("it has been drawn");
        let noise = next_random();
        let mut latents = inputs.latents.map_or(noise, |data| Tensor::from_data(data, device));

        request.cancel.check()?;
        let [text, pooled] = match (inputs.tokens, inputs.embeddings) {
            (Some(tokens), _) => self.encode(tokens, on_event)?,
            (None, Some(stored)) => stored.map(|data| Tensor::from_data(data, device)),
            (None, None) => [next_random(), next_random()],
        };
        let Configs { flux, schedule, vae, .. } = &self.configs;
        let positions = Positions::new(flux, text.dims()[0], patches, device);
        let prompt = Prompt { text, pooled, guidance: request.guidance, positions };
        self.stage(FLUX, on_event, |on_event| {
            for (done, levels) in (1..).zip(schedule.levels(request.steps, rows * columns)) {
                request.cancel.check()?;
                let start = Instant::now();
                latents = self.models.flux.step(latents, levels, &prompt);
                B::sync(device)?;
                on_event(Event::Step { done, total: request.steps, time: start.elapsed() });
            }
            let latents = unpack_latents(latents, patches).cast(DType::F32);
            finite("latents have", latents / vae.scaling_factor + vae.shift_factor.unwrap_or(0.0))
                .map(Latents)
        })
    }

    fn decode(&self, Latents(latents): Latents, on_event: OnEvent) -> Result<Picture> {
        let (model, config) = (self.models.vae.as_ref().expect("it was loaded"), &self.configs.vae);
        let pixels = latents.shape[2] * latents.shape[3] * config.latent_pixels().pow(2);
        self.stage(VAE, on_event, |_| {
            let latents = Tensor::<_, 4>::from_data(latents, (&self.device, DType::F32));
            let latents = latents.cast(self.dtype);
            Picture::of(model.forward(latents, config.tile_values(pixels)))
        })
    }
}

fn seeded_noise<B: Backend>(
    seed: u64,
    shapes: &[[usize; 2]],
    device: &B::Device,
) -> Result<Vec<Tensor<B, 2>>> {
    // Burn has one generator for a process, so pipelines on several threads must take turns.
    static GENERATOR: Mutex<()> = Mutex::new(());
    let _turn = GENERATOR.lock().unwrap_or_else(PoisonError::into_inner);
    B::seed(device, seed);
    let normal = |&shape| Tensor::random(shape, Distribution::Normal(0.0, 1.0), device);
    let noise = shapes.iter().map(normal).collect();
    B::sync(device)?;
    Ok(noise)
}
