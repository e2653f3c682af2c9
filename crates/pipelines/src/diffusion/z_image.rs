//! `ZImagePipeline`: Qwen3, Z-Image's transformer, and Euler's method with guidance.

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::DType;
use burn_offload::OffloadBackend;
use burn_offload_hub::Files;
use burn_offload_models::decoder::{Architecture, Decoder, KvCache};
use burn_offload_models::sampling::Schedule;
use burn_offload_models::z_image::{ZImage, ZImageConfig};

use super::autoencoder::{Autoencoder, AutoencoderConfig};
use super::components::{Component, Components, renamed};
use super::configs::{Check, Reader, SCHEDULE, Shapes, TransformerConfig, encoder, must_match};
use super::family::Family;
use super::source::subfolder;
use super::stages::{Models, OnPicture, Run};
use super::tensors::Embedding;
use super::{DiffusionSettings, Latents, tokens};

/// Their names in the report.
const QWEN: &str = "Qwen";
const Z_IMAGE: &str = "Z-Image";
/// Z-Image-Turbo's files differ from Z-Image's only in their weights and in this shift.
const TURBO_SHIFT: f64 = 3.0;

#[derive(Clone)]
pub(super) struct Configs {
    transformer: ZImageConfig,
    schedule: Schedule,
    vae: AutoencoderConfig,
    /// Absent without the text encoder. It ends before its last layer, where the text is taken.
    qwen: Option<Architecture>,
}

impl Configs {
    pub fn read(reader: &Reader) -> Result<Self> {
        let transformer: ZImageConfig = reader.required_transformer(0)?;
        let turbo =
            Schedule { use_dynamic_shifting: false, shift: TURBO_SHIFT, ..Schedule::default() };
        let schedule = reader.optional(SCHEDULE, Schedule::check)?.unwrap_or(turbo);
        let vae = AutoencoderConfig::read(reader, transformer.in_channels)?;
        let qwen = reader.options.encoders.then(|| text_encoder(reader.files()?, &transformer));
        Ok(Self { qwen: qwen.transpose()?, transformer, schedule, vae })
    }

    pub fn load<B: Backend>(&self, parts: &Components<B>) -> Result<Loaded<OffloadBackend<B>>> {
        let qwen =
            self.qwen.as_ref().map(|config| parts.require(QWEN, |it| Decoder::new(config, it)));
        Ok(Loaded {
            qwen: qwen.transpose()?,
            transformer: parts.require(Z_IMAGE, |it| self.transformer.init(it))?,
            vae: self.vae.load(parts)?,
            configs: self.clone(),
        })
    }
}

impl Family for Configs {
    fn defaults(&self) -> DiffusionSettings {
        let is_turbo = !self.schedule.use_dynamic_shifting && self.schedule.shift == TURBO_SHIFT;
        let (steps, guidance) = if is_turbo { (8, 0.0) } else { (50, 5.0) };
        DiffusionSettings::of_picture([1024; 2], steps, guidance)
    }

    fn is_guided(&self, settings: &DiffusionSettings) -> bool {
        settings.guidance > 0.0
    }

    fn noise_shape(&self, settings: &DiffusionSettings) -> Result<Vec<usize>> {
        let [rows, columns] = self.vae.patches(settings)?;
        Ok(vec![self.transformer.in_channels, 2 * rows, 2 * columns])
    }

    fn embeddings(&self, settings: &DiffusionSettings) -> Vec<Embedding> {
        Embedding::of_prompts(self.is_guided(settings), self.transformer.cap_feat_dim)
    }

    fn tokens(&self, files: &Files, prompts: &[&str], length: usize) -> Result<Vec<Vec<u32>>> {
        let qwen = encoder(self.qwen.as_ref())?;
        let tokens = tokens::for_qwen(files, prompts, length)?;
        tokens::check_known(QWEN, &tokens.concat(), qwen.vocab_size)?;
        Ok(tokens)
    }

    fn components(&self) -> Vec<Component> {
        let qwen = self.qwen.iter().map(|config| {
            let spares = format!(r"^(lm_head|layers\.{})\.", config.layers.len());
            let qwen = Component::new(QWEN, "text_encoder", spares);
            Component { rename: |file| renamed(file, "model", ""), ..qwen }
        });
        self.vae
            .component()
            .into_iter()
            .chain(qwen)
            .chain([Component::transformer(Z_IMAGE, 0)])
            .collect()
    }
}

pub(super) struct Loaded<B: Backend> {
    qwen: Option<Decoder<B>>,
    transformer: ZImage<B>,
    vae: Autoencoder<B>,
    configs: Configs,
}

impl<B: Backend> Models<B> for Loaded<B> {
    fn encode(&self, tokens: &[Vec<u32>], run: &mut Run<B>) -> Result<Vec<Tensor<B, 2>>> {
        let both = self.qwen.as_ref().zip(self.configs.qwen.as_ref());
        let (qwen, config) = encoder(both)?;
        let encode = |tokens: &Vec<u32>| qwen.hidden_states(tokens, &mut KvCache::new(config));
        run.stage(QWEN, |_| Ok(tokens.iter().map(encode).collect()))
    }

    fn denoise(
        &self,
        noise: TensorData,
        embeddings: Vec<Tensor<B, 2>>,
        settings: &DiffusionSettings,
        run: &mut Run<B>,
    ) -> Result<Latents> {
        let Configs { transformer, schedule, vae, .. } = &self.configs;
        let (patches, dtype) = (vae.patches(settings)?, run.dtype);
        let steps = schedule.levels(settings.steps, patches[0] * patches[1]);
        run.stage(Z_IMAGE, |run| {
            let prompts = self.transformer.prompts(transformer, embeddings, patches);
            let mut latents = Tensor::<B, 3>::from_data(noise, (&run.device, DType::F32));
            for (index, [from, to]) in steps.into_iter().enumerate() {
                latents = run.step(index, settings.steps, || {
                    let passes =
                        self.transformer.forward(latents.clone().cast(dtype), from, &prompts);
                    let guide =
                        |own: Tensor<B, 3>, other| (own.clone() - other) * settings.guidance + own;
                    let velocity = passes.into_iter().map(|it| it.cast(DType::F32)).reduce(guide);
                    Ok(latents + velocity.expect("there is a prompt") * (to - from))
                })?;
            }
            self.vae.latents(latents.unsqueeze())
        })
    }

    fn decode(&self, latents: &Latents, run: &mut Run<B>, on_picture: OnPicture) -> Result<()> {
        on_picture(self.vae.decode(latents, run)?)
    }
}

fn text_encoder(files: &Files, transformer: &ZImageConfig) -> Result<Architecture> {
    let mut whole = Architecture::read(&subfolder(files, "text_encoder", "config.json", &[])?)?;
    must_match("text_encoder", "hidden_size", whole.width, transformer.cap_feat_dim)?;
    whole.layers.pop();
    Ok(Architecture { is_tied: true, ..whole })
}

impl TransformerConfig for ZImageConfig {
    const CHECK: Check<Self> = Self::check;

    fn fitted_to(self, file: Shapes) -> Result<Self> {
        let dim = file.length("x_embedder", 0)?;
        Ok(Self {
            in_channels: file.length("x_embedder", 1)? / 4,
            dim,
            n_layers: file.blocks("layers", "attention.to_q"),
            n_refiner_layers: file.blocks("noise_refiner", "attention.to_q"),
            n_heads: dim / self.axes_dims.iter().sum::<usize>(),
            cap_feat_dim: file.length("cap_embedder.1", 1)?,
            ..self
        })
    }

    fn blocks(&self) -> String {
        self.n_layers.to_string()
    }
}
