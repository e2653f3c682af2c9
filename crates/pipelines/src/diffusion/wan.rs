//! `WanPipeline`: UMT5, one or two transformers with guidance, and a decoder of frames.

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_offload::OffloadBackend;
use burn_offload_hub::{Files, read_json};
use burn_offload_models::sampling::{Schedule, Solver, UniPcSchedule};
use burn_offload_models::t5::{T5Config, T5Encoder};
use burn_offload_models::wan::{Positions, Wan, WanConfig};
use burn_offload_models::wan_vae::{History, WanDecoder, WanVaeConfig};
use serde_json::Value;

use super::components::{Component, Components, VAE};
use super::configs::{
    self, Check, Reader, SCHEDULE, Shapes, TransformerConfig, encoder, must_match,
};
use super::family::Family;
use super::stages::{Models, OnPicture, Run};
use super::tensors::{Embedding, check_finite};
use super::{DiffusionSettings, Latents, tokens};

/// Their names in the report.
const UMT5: &str = "UMT5";
const TRANSFORMERS: [&str; 2] = ["Wan", "Wan 2"];
/// Attention's time grows with the square of this. 81 frames of 720 × 1280 have 75,600.
const MAX_TOKENS: usize = 1 << 20;

#[derive(Clone)]
enum Scheduler {
    UniPc(UniPcSchedule),
    Euler(Schedule),
}

#[derive(Clone)]
pub(super) struct Configs {
    transformers: Vec<WanConfig>,
    /// The timestep below which the second transformer takes over, if there is one.
    boundary: Option<f64>,
    scheduler: Scheduler,
    vae: WanVaeConfig,
    has_decoder: bool,
    /// Absent without the text encoder.
    umt5: Option<T5Config>,
}

impl Configs {
    pub fn read(reader: &Reader) -> Result<Self> {
        let boundary = boundary(reader)?;
        let transformers = (0..=boundary.iter().len()).map(|it| reader.required_transformer(it));
        let transformers = transformers.collect::<Result<Vec<WanConfig>>>()?;
        let vae = reader.optional(configs::VAE, WanVaeConfig::check)?.unwrap_or_default();
        let umt5 = || configs::read(reader.files()?, "text_encoder/config.json", T5Config::check);
        let umt5 = reader.options.encoders.then(umt5).transpose()?;
        for transformer in &transformers {
            must_match("vae", "z_dim", vae.z_dim, transformer.in_channels)?;
            let width = umt5.as_ref().map_or(transformers[0].text_dim, |it| it.d_model);
            must_match("text_encoder", "d_model", width, transformer.text_dim)?;
        }
        let (scheduler, has_decoder) = (scheduler(reader)?, reader.options.decoder);
        Ok(Self { transformers, boundary, scheduler, vae, has_decoder, umt5 })
    }

    pub fn load<B: Backend>(&self, parts: &Components<B>) -> Result<Loaded<OffloadBackend<B>>> {
        let umt5 = self.umt5.as_ref().map(|config| parts.require(UMT5, |it| config.init(it)));
        let load = |(name, config): (_, &WanConfig)| parts.require(name, |it| config.init(it));
        Ok(Loaded {
            umt5: umt5.transpose()?,
            transformers: TRANSFORMERS
                .into_iter()
                .zip(&self.transformers)
                .map(load)
                .collect::<Result<_>>()?,
            vae: parts.load(VAE, |it| self.vae.init(it))?,
            configs: self.clone(),
        })
    }

    fn solver(&self, steps: usize) -> Solver {
        match &self.scheduler {
            Scheduler::UniPc(it) => it.solver(steps),
            Scheduler::Euler(it) => it.solver(steps),
        }
    }
}

impl Family for Configs {
    fn defaults(&self) -> DiffusionSettings {
        let picture = DiffusionSettings::of_picture([480, 832], 50, 5.0);
        DiffusionSettings {
            frames: 81,
            guidance_2: self.boundary.map(|_| picture.guidance),
            ..picture
        }
    }

    fn is_guided(&self, settings: &DiffusionSettings) -> bool {
        settings.guidance > 1.0 || settings.guidance_2 > Some(1.0)
    }

    fn noise_shape(&self, settings: &DiffusionSettings) -> Result<Vec<usize>> {
        let WanVaeConfig { z_dim, scale_factor_temporal, scale_factor_spatial, .. } = self.vae;
        for &WanConfig { patch_size: [depth, height, width], .. } in &self.transformers {
            let (frames, step) = (settings.frames, depth * scale_factor_temporal);
            let fewest = step - scale_factor_temporal + 1;
            let below = frames.saturating_sub(fewest) / step * step + fewest;
            ensure!(
                frames == below,
                "this model cannot make {frames} frames; take {below} or {}",
                below + step
            );
            let [rows, columns] =
                settings.in_squares([height, width].map(|it| it * scale_factor_spatial))?;
            let tokens = frames.div_ceil(step) * rows * columns;
            ensure!(
                tokens <= MAX_TOKENS,
                "this video has {tokens} tokens, and {MAX_TOKENS} is the most; make it smaller or shorter"
            );
        }
        let [rows, columns] = settings.in_squares([scale_factor_spatial; 2])?;
        Ok(vec![z_dim, settings.frames.div_ceil(scale_factor_temporal), rows, columns])
    }

    fn embeddings(&self, settings: &DiffusionSettings) -> Vec<Embedding> {
        Embedding::of_prompts(self.is_guided(settings), self.transformers[0].text_dim)
    }

    fn tokens(&self, files: &Files, prompts: &[&str], length: usize) -> Result<Vec<Vec<u32>>> {
        let umt5 = encoder(self.umt5.as_ref())?;
        let tokens = tokens::for_umt5(files, prompts, length)?;
        tokens::check_known(UMT5, &tokens.concat(), umt5.vocab_size)?;
        Ok(tokens)
    }

    fn components(&self) -> Vec<Component> {
        let umt5 = self.umt5.iter().map(|_| Component::t5(UMT5, "text_encoder"));
        let transformers =
            (0..self.transformers.len()).map(|it| Component::transformer(TRANSFORMERS[it], it));
        self.has_decoder.then(Component::vae).into_iter().chain(umt5).chain(transformers).collect()
    }
}

pub(super) struct Loaded<B: Backend> {
    umt5: Option<T5Encoder<B>>,
    transformers: Vec<Wan<B>>,
    vae: Option<WanDecoder<B>>,
    configs: Configs,
}

impl<B: Backend> Models<B> for Loaded<B> {
    fn encode(&self, tokens: &[Vec<u32>], run: &mut Run<B>) -> Result<Vec<Tensor<B, 2>>> {
        let umt5 = encoder(self.umt5.as_ref())?;
        run.stage(UMT5, |_| Ok(tokens.iter().map(|it| umt5.forward(it)).collect()))
    }

    fn denoise(
        &self,
        noise: TensorData,
        embeddings: Vec<Tensor<B, 2>>,
        settings: &DiffusionSettings,
        run: &mut Run<B>,
    ) -> Result<Latents> {
        // Zeros follow each text, and are attended to.
        let length =
            embeddings.iter().fold(settings.text_tokens, |most, it| most.max(it.dims()[0]));
        let padded = |text: Tensor<B, 2>| {
            let [tokens, width] = text.dims();
            Tensor::zeros([length, width], (&run.device, run.dtype))
                .slice_assign([0..tokens, 0..width], text)
        };
        let texts = Vec::from_iter(embeddings.into_iter().map(padded));
        let (shape @ [_, size @ ..], mut latents) = (noise.shape.dims::<4>(), values_of(noise));
        let mut solver = self.configs.solver(settings.steps);
        let timesteps = Vec::from_iter(solver.timesteps().iter().copied().enumerate());
        let is_early =
            |it: &(usize, f32)| self.configs.boundary.is_none_or(|low| f64::from(it.1) >= low);
        let (early, late) = timesteps.split_at(timesteps.partition_point(is_early));

        for (index, steps) in [early, late].into_iter().enumerate().filter(|it| !it.1.is_empty()) {
            let guidance = settings.guidance_2.filter(|_| index == 1).unwrap_or(settings.guidance);
            // diffusers decides by the first guidance alone, and then applies the second, even one
            // below 1. A guidance of exactly 1 cancels the negative prompt's pass.
            let is_guided = guidance > 1.0 || (guidance < 1.0 && settings.guidance > 1.0);
            let (model, texts) = (&self.transformers[index], &texts[..1 + usize::from(is_guided)]);
            let positions =
                Positions::new(&self.configs.transformers[index], size, texts.len(), &run.device);
            latents = run.stage(TRANSFORMERS[index], |run| {
                for &(step, timestep) in steps {
                    let input = run.upload(TensorData::new(latents.clone(), shape));
                    latents = run.step(step, settings.steps, || {
                        let passes = model.forward(input, timestep, texts, &positions);
                        Ok(solver.step(latents, &guided(passes, guidance)?))
                    })?;
                }
                Ok(latents)
            })?;
        }
        let WanVaeConfig { latents_mean, latents_std, .. } = &self.configs.vae;
        let channels = latents.chunks_mut(size.iter().product());
        for (channel, (mean, deviation)) in channels.zip(latents_mean.iter().zip(latents_std)) {
            channel.iter_mut().for_each(|it| *it = *it * deviation + mean);
        }
        Ok(Latents(TensorData::new(latents, [&[1][..], &shape].concat())))
    }

    fn decode(&self, latents: &Latents, run: &mut Run<B>, on_picture: OnPicture) -> Result<()> {
        let (decoder, config) = (self.vae.as_ref().expect("it was loaded"), &self.configs.vae);
        let [_, channels, frames, rows, columns] = latents.dims(config.z_dim)?;
        let (decoder, mut history) = (decoder.clone(), History::default());
        let (device, dtype) = (run.device.clone(), run.dtype);
        let decoded = (0..frames).map(move |frame| {
            let planes = latents.values().chunks(rows * columns).skip(frame).step_by(frames);
            let data =
                TensorData::new(planes.flatten().copied().collect(), [channels, rows, columns]);
            decoder.forward(Tensor::from_data(data, (&device, dtype)), &mut history)
        });
        run.stage(VAE, |run| run.frames(config.frames_of(frames), decoded, on_picture))
    }
}

/// The velocity from the prompt's pass, and from the negative prompt's if there is one.
fn guided<B: Backend>(passes: Vec<Tensor<B, 4>>, guidance: f32) -> Result<Vec<f32>> {
    let guide = |own: Tensor<B, 4>, other: Tensor<B, 4>| (own - other.clone()) * guidance + other;
    let velocity = passes.into_iter().map(|it| it.cast(DType::F32)).reduce(guide);
    let velocity = values_of(velocity.expect("there is a prompt").try_into_data()?);
    // A video takes too long to find this out only at its end.
    check_finite("latents have", &velocity)?;
    Ok(velocity)
}

fn values_of(data: TensorData) -> Vec<f32> {
    data.into_vec().expect("it is in f32")
}

/// From `model_index.json`.
fn boundary(reader: &Reader) -> Result<Option<f64>> {
    let Some(index) = reader.source.map(|it| it.index()).transpose()?.flatten() else {
        return Ok(None);
    };
    ensure!(
        index.setting("expand_timesteps").is_none_or(|it| it == false),
        "`expand_timesteps` must be off; Wan 2.2's 5B model is not supported"
    );
    let ratio = |value: &Value| value.as_f64().context("`boundary_ratio` must be a number");
    Ok(index.setting("boundary_ratio").map(ratio).transpose()?.map(|it| 1e3 * it))
}

fn scheduler(reader: &Reader) -> Result<Scheduler> {
    let Some(files) = reader.files_with(SCHEDULE)? else {
        return Ok(Scheduler::UniPc(UniPcSchedule::for_flow()));
    };
    let check = |it: &Schedule| match it.check() {
        _ if it.class_name != Schedule::default().class_name => Err(
            "`_class_name` must be `UniPCMultistepScheduler` or `FlowMatchEulerDiscreteScheduler`",
        ),
        Ok(()) if it.use_dynamic_shifting => Err("`use_dynamic_shifting` must be false"),
        other => other,
    };
    let path = files.path(SCHEDULE)?;
    let json: Value = read_json(&path)?;
    match json["_class_name"] == UniPcSchedule::CLASS_NAME {
        true => configs::parse(&path, json, UniPcSchedule::check).map(Scheduler::UniPc),
        false => configs::parse(&path, json, check).map(Scheduler::Euler),
    }
}

impl TransformerConfig for WanConfig {
    const CHECK: Check<Self> = check;

    fn fitted_to(self, file: Shapes) -> Result<Self> {
        let patch = |axis| file.length("patch_embedding", axis);
        let patch_size = [patch(2)?, patch(3)?, patch(4)?];
        Ok(Self {
            patch_size,
            num_attention_heads: patch(0)? / self.attention_head_dim,
            in_channels: patch(1)?,
            out_channels: Some(file.length("proj_out", 0)? / patch_size.iter().product::<usize>()),
            text_dim: file.length("condition_embedder.text_embedder.linear_1", 1)?,
            freq_dim: file.length("condition_embedder.time_embedder.linear_1", 1)?,
            ffn_dim: file.length("blocks.0.ffn.net.2", 1)?,
            num_layers: file.blocks("blocks", "attn1.to_q"),
            cross_attn_norm: file.length("blocks.0.norm2", 0).is_ok(),
            ..self
        })
    }

    fn blocks(&self) -> String {
        self.num_layers.to_string()
    }
}

/// A model that starts from an image takes its channels beside those of the noise.
fn check(config: &WanConfig) -> Result<(), &'static str> {
    config.check()?;
    let is_from_text = config.out_channels.is_none_or(|it| it == config.in_channels);
    is_from_text
        .then_some(())
        .ok_or("it starts from an image, and only the text-to-video models are supported")
}
