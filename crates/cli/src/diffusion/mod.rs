//! What `burn-offload image` and `burn-offload video` share.

pub mod image;
mod outputs;
mod summary;
pub mod video;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn_offload_pipelines::{
    DiffusionModel, DiffusionOptions, DiffusionPrompt, DiffusionRequest, DiffusionSettings,
};
use clap::builder::RangedU64ValueParser;

use crate::flags::RunFlags;
use crate::terminal::{note, show_progress, warn_of_unread_input};

#[derive(clap::Args)]
struct Flags {
    /// A diffusers pipeline: its id on the Hugging Face hub, its folder, or its transformer
    #[arg(long, short)]
    model: Option<PathBuf>,
    /// The transformer as one safetensors or GGUF file, in place of the pipeline's own. On the
    /// hub it is owner/repo:Q4_K_S or owner/repo/file
    #[arg(long, value_name = "FILE")]
    transformer: Option<PathBuf>,
    /// What to show
    #[arg(
        long,
        short,
        requires = "model",
        conflicts_with = "embeddings",
        allow_hyphen_values = true
    )]
    prompt: Option<String>,
    /// What to steer away from. It needs guidance, and FLUX.1 has no use for it
    #[arg(long, value_name = "PROMPT", requires = "prompt", allow_hyphen_values = true)]
    negative_prompt: Option<String>,
    /// The most tokens of a prompt [default: 512]
    #[arg(long, value_parser = within(2, 512))]
    text_tokens: Option<usize>,
    /// Safetensors with prompt_embeds and what else diffusers takes in place of a prompt
    /// [default: seeded random ones]
    #[arg(long, value_name = "FILE")]
    embeddings: Option<PathBuf>,
    /// Safetensors with the starting noise as latents, shaped as for diffusers [default: from the seed]
    #[arg(long, value_name = "FILE")]
    latents: Option<PathBuf>,
    /// How many seeds to run, from --seed up. Each output then has its seed in its name
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    count: u16,
    /// In pixels, a multiple of 16 [default: the model's]
    #[arg(long, value_parser = within(1, 16_384))]
    height: Option<usize>,
    /// In pixels, a multiple of 16 [default: the model's]
    #[arg(long, value_parser = within(1, 16_384))]
    width: Option<usize>,
    /// The steps from the noise to the result [default: the model's]
    #[arg(long, value_parser = within(1, u16::MAX.into()))]
    steps: Option<usize>,
    /// How closely to follow the prompt, on diffusers' scale for the model [default: the model's]
    #[arg(long)]
    guidance: Option<f32>,
    /// For the noise, and whatever else is random
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    run: RunFlags,
}

impl Flags {
    fn options(&self, decodes: bool) -> DiffusionOptions {
        let mut options = DiffusionOptions::without_pipeline();
        (options.model, options.transformer) = (self.model.clone(), self.transformer.clone());
        (options.encoders, options.decoder) = (self.prompt.is_some(), decodes);
        options.run = self.run.options();
        options
    }

    fn request(&self) -> Result<DiffusionRequest> {
        let mut request = DiffusionRequest::new(self.prompt.clone().unwrap_or_default());
        if self.prompt.is_none() {
            request.prompt = self
                .embeddings
                .clone()
                .map_or(DiffusionPrompt::Random, DiffusionPrompt::Embeddings);
        }
        request.negative_prompt = self.negative_prompt.clone().unwrap_or_default();
        (request.height, request.width) = (self.height, self.width);
        (request.steps, request.guidance) = (self.steps, self.guidance);
        (request.text_tokens, request.noise) = (self.text_tokens, self.latents.clone());
        ensure!(
            self.count == 1 || !request.has_noise_from_a_file()?,
            "a file gives the starting noise, so all of --count would be alike; drop one of the two"
        );
        Ok(request)
    }

    /// Each with its flag.
    fn inputs(&self) -> Vec<(&'static str, PathBuf)> {
        let named = [
            ("--model", &self.model),
            ("--transformer", &self.transformer),
            ("--embeddings", &self.embeddings),
            ("--latents", &self.latents),
        ];
        let loras = self.run.loras.iter().map(|lora| ("--lora", lora.path.clone()));
        named
            .into_iter()
            .filter_map(|(flag, path)| Some((flag, path.clone()?)))
            .chain(loras)
            .collect()
    }
}

fn open(options: DiffusionOptions, is_for_videos: bool) -> Result<DiffusionModel> {
    let model = DiffusionModel::open(options, show_progress)?;
    let (makes, command) =
        if model.makes_videos() { ("videos", "video") } else { ("pictures", "image") };
    ensure!(
        model.makes_videos() == is_for_videos,
        "a `{}` makes {makes}; use `burn-offload {command}`",
        model.class()
    );
    Ok(model)
}

fn check(model: &mut DiffusionModel, request: &DiffusionRequest) -> Result<DiffusionSettings> {
    let settings = model.check(request)?;
    warn_of_unread_input("the prompt is given with --prompt");
    if request.prompt == DiffusionPrompt::Random {
        note("No --prompt or --embeddings were given, so the prompt is seeded noise.");
    }
    Ok(settings)
}

fn within(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}
