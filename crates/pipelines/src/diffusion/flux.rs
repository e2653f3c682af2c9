//! `FluxPipeline`: CLIP and T5, FLUX.1's transformer, and Euler's method.

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::DType;
use burn_offload::OffloadBackend;
use burn_offload_hub::Files;
use burn_offload_models::clip::{Clip, ClipConfig};
use burn_offload_models::flux::{Flux, FluxConfig, Positions, Prompt, unpack_latents};
use burn_offload_models::sampling::Schedule;
use burn_offload_models::t5::{T5Config, T5Encoder};

use super::autoencoder::{Autoencoder, AutoencoderConfig};
use super::components::{Component, Components, renamed};
use super::configs::{
    self, Check, Reader, SCHEDULE, Shapes, TransformerConfig, encoder, must_match,
};
use super::family::Family;
use super::stages::{Models, OnPicture, Run};
use super::tensors::Embedding;
use super::{DiffusionSettings, Latents, tokens};

/// Their names in the report.
const CLIP: &str = "CLIP";
const T5: &str = "T5";
const FLUX: &str = "Flux";

#[derive(Clone)]
pub(super) struct Configs {
    flux: FluxConfig,
    schedule: Schedule,
    vae: AutoencoderConfig,
    /// Absent without the text encoders.
    text: Option<(ClipConfig, T5Config)>,
}

impl Configs {
    pub fn read(reader: &Reader) -> Result<Self> {
        let flux = reader.transformer(0)?.unwrap_or_else(|| random(reader.is_gpu));
        // A model without guidance is FLUX.1-schnell, whose schedule has no shift.
        let usual = Schedule { use_dynamic_shifting: flux.guidance_embeds, ..Schedule::default() };
        let schedule = reader.optional(SCHEDULE, Schedule::check)?.unwrap_or(usual);
        let vae = AutoencoderConfig::read(reader, flux.in_channels / 4)?;
        let text = reader.options.encoders.then(|| text_encoders(reader.files()?, &flux));
        Ok(Self { text: text.transpose()?, flux, schedule, vae })
    }

    pub fn load<B: Backend>(&self, parts: &Components<B>) -> Result<Loaded<OffloadBackend<B>>> {
        let encoders = |(clip, t5): &(ClipConfig, T5Config)| {
            anyhow::Ok((
                parts.require(CLIP, |it| clip.init(it))?,
                parts.require(T5, |it| t5.init(it))?,
            ))
        };
        Ok(Loaded {
            text: self.text.as_ref().map(encoders).transpose()?,
            flux: parts.require(FLUX, |it| self.flux.init(it))?,
            vae: self.vae.load(parts)?,
            configs: self.clone(),
        })
    }
}

impl Family for Configs {
    fn defaults(&self) -> DiffusionSettings {
        DiffusionSettings::of_picture([576, 1024], 28, 3.5)
    }

    fn is_guided(&self, _: &DiffusionSettings) -> bool {
        false
    }

    fn noise_shape(&self, settings: &DiffusionSettings) -> Result<Vec<usize>> {
        Ok(vec![self.vae.patches(settings)?.iter().product(), self.flux.in_channels])
    }

    fn embeddings(&self, _: &DiffusionSettings) -> Vec<Embedding> {
        let FluxConfig { joint_attention_dim, pooled_projection_dim, .. } = self.flux;
        vec![
            Embedding { name: "prompt_embeds", rows: None, width: joint_attention_dim },
            Embedding { name: "pooled_prompt_embeds", rows: Some(1), width: pooled_projection_dim },
        ]
    }

    fn tokens(&self, files: &Files, prompts: &[&str], length: usize) -> Result<Vec<Vec<u32>>> {
        let (clip, t5) = encoder(self.text.as_ref())?;
        let for_clip = tokens::for_clip(files, prompts[0], clip.max_position_embeddings)?;
        let for_t5 = tokens::for_t5(files, prompts[0], length)?;
        tokens::check_known(CLIP, &for_clip, clip.vocab_size)?;
        tokens::check_known(T5, &for_t5, t5.vocab_size)?;
        Ok(vec![for_t5, for_clip])
    }

    fn components(&self) -> Vec<Component> {
        let clip = Component::new(CLIP, "text_encoder", r"^text_projection\.");
        let clip = Component { rename: |file| renamed(file, "text_model", ""), ..clip };
        let text =
            [clip, Component::t5(T5, "text_encoder_2")].into_iter().filter(|_| self.text.is_some());
        self.vae
            .component()
            .into_iter()
            .chain(text)
            .chain([Component::transformer(FLUX, 0)])
            .collect()
    }
}

pub(super) struct Loaded<B: Backend> {
    text: Option<(Clip<B>, T5Encoder<B>)>,
    flux: Flux<B>,
    vae: Autoencoder<B>,
    configs: Configs,
}

impl<B: Backend> Models<B> for Loaded<B> {
    fn encode(&self, tokens: &[Vec<u32>], run: &mut Run<B>) -> Result<Vec<Tensor<B, 2>>> {
        let (clip, t5) = encoder(self.text.as_ref())?;
        let pooled = run.stage(CLIP, |_| Ok(clip.pooled(&tokens[1])))?;
        Ok(vec![run.stage(T5, |_| Ok(t5.forward(&tokens[0])))?, pooled])
    }

    fn denoise(
        &self,
        noise: TensorData,
        embeddings: Vec<Tensor<B, 2>>,
        settings: &DiffusionSettings,
        run: &mut Run<B>,
    ) -> Result<Latents> {
        let Configs { flux, schedule, vae, .. } = &self.configs;
        let ([text, pooled], patches) =
            ([0, 1].map(|it| embeddings[it].clone()), vae.patches(settings)?);
        let positions = Positions::new(flux, text.dims()[0], patches, &run.device);
        let prompt = Prompt { text, pooled, guidance: settings.guidance, positions };
        run.stage(FLUX, |run| {
            let (steps, mut latents) =
                (schedule.levels(settings.steps, noise.shape[0]), run.upload(noise));
            for (index, levels) in steps.into_iter().enumerate() {
                latents = run
                    .step(index, settings.steps, || Ok(self.flux.step(latents, levels, &prompt)))?;
            }
            self.vae.latents(unpack_latents(latents, patches).cast(DType::F32))
        })
    }

    fn decode(&self, latents: &Latents, run: &mut Run<B>, on_picture: OnPicture) -> Result<()> {
        on_picture(self.vae.decode(latents, run)?)
    }
}

fn text_encoders(files: &Files, flux: &FluxConfig) -> Result<(ClipConfig, T5Config)> {
    let clip = configs::read(files, "text_encoder/config.json", ClipConfig::check)?;
    let t5 = configs::read(files, "text_encoder_2/config.json", T5Config::check)?;
    must_match("text_encoder", "hidden_size", clip.hidden_size, flux.pooled_projection_dim)?;
    must_match("text_encoder_2", "d_model", t5.d_model, flux.joint_attention_dim)?;
    Ok((clip, t5))
}

/// FLUX.1-dev's shape, or one that is small enough for a CPU.
fn random(is_full_size: bool) -> FluxConfig {
    let size = if is_full_size { "FLUX.1-dev's shape" } else { "a small model" };
    tracing::info!("No model was named, so this runs {size} with seeded random weights.");
    let small = FluxConfig {
        num_layers: 2,
        num_single_layers: 4,
        num_attention_heads: 1,
        ..FluxConfig::dev()
    };
    if is_full_size { FluxConfig::dev() } else { small }
}

impl TransformerConfig for FluxConfig {
    const CHECK: Check<Self> = Self::check;

    fn fitted_to(self, file: Shapes) -> Result<Self> {
        let width = file.length("x_embedder", 0)?;
        let head = file.length("transformer_blocks.0.attn.norm_q", 0)?;
        Ok(Self {
            in_channels: file.length("x_embedder", 1)?,
            out_channels: Some(file.length("proj_out", 0)?),
            num_layers: file.blocks("transformer_blocks", "attn.to_q"),
            num_single_layers: file.blocks("single_transformer_blocks", "attn.to_q"),
            attention_head_dim: head,
            num_attention_heads: width / head,
            joint_attention_dim: file.length("context_embedder", 1)?,
            pooled_projection_dim: file.length("time_text_embed.text_embedder.linear_1", 1)?,
            guidance_embeds: file.length("time_text_embed.guidance_embedder.linear_1", 0).is_ok(),
            ..self
        })
    }

    fn blocks(&self) -> String {
        format!("{} double and {} single", self.num_layers, self.num_single_layers)
    }

    fn warn_of_other_settings(&self, of_pipeline: &Self) {
        if self.guidance_embeds != of_pipeline.guidance_embeds {
            tracing::warn!(
                "only one of `DiffusionOptions::transformer` and `DiffusionOptions::model` has guidance, as \
                 FLUX.1-dev does and -schnell does not. The schedule is that of `DiffusionOptions::model`"
            );
        }
    }
}
