//! `burn-offload image`

mod outputs;
mod summary;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use burn_offload_pipelines::{ImageModel, ImageOptions, ImagePrompt, ImageRequest, Precision};
use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;

use crate::flags::RunFlags;
use crate::terminal::{note, print, show_progress, warn_of_unread_input};
use outputs::Format;
use summary::Summary;

const EXAMPLES: &str = "\
Examples:
  burn-offload image --model black-forest-labs/FLUX.1-dev --prompt 'a red kite' --output kite.png
  burn-offload image --model black-forest-labs/FLUX.1-schnell --steps 4 --text-tokens 256 --prompt 'a red kite'
  burn-offload image --model black-forest-labs/FLUX.1-dev --transformer city96/FLUX.1-dev-gguf:Q4_K_S --prompt 'a red kite'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A diffusers pipeline: its id on the Hugging Face hub, its folder, or its transformer
    /// [default: seeded random weights]
    #[arg(long, short)]
    model: Option<PathBuf>,
    /// The transformer as one safetensors or GGUF file, in place of the pipeline's own. On the
    /// hub it is owner/repo:Q4_K_S or owner/repo/file
    #[arg(long, value_name = "FILE")]
    transformer: Option<PathBuf>,
    /// What to draw
    #[arg(
        long,
        short,
        requires = "model",
        conflicts_with = "embeddings",
        allow_hyphen_values = true
    )]
    prompt: Option<String>,
    /// The length that T5's prompt is padded or cut to
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u16).range(2..=512))]
    text_tokens: u16,
    /// Safetensors with prompt_embeds and pooled_prompt_embeds, in place of a prompt
    /// [default: seeded random ones]
    #[arg(long, value_name = "FILE")]
    embeddings: Option<PathBuf>,
    /// Safetensors with the starting noise, packed, as latents [default: from the seed]
    #[arg(long, value_name = "FILE")]
    latents: Option<PathBuf>,
    /// A .png or a .jpg gets the picture, and a .safetensors the decoder's latents [default:
    /// picture.png or the next free name with a prompt, otherwise latents.safetensors]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How many seeds to draw, from --seed up. Each file then has its seed in its name
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    count: u16,
    /// In pixels. For FLUX.1, a multiple of 16
    #[arg(long, default_value_t = 576, value_parser = side())]
    height: usize,
    /// In pixels. For FLUX.1, a multiple of 16
    #[arg(long, default_value_t = 1024, value_parser = side())]
    width: usize,
    /// Steps of Euler's method. FLUX.1-schnell needs only 4
    #[arg(long, default_value_t = 28, value_parser = clap::value_parser!(u16).range(1..))]
    steps: u16,
    /// How closely to follow the prompt. FLUX.1-schnell ignores it
    #[arg(long, default_value_t = 3.5)]
    guidance: f32,
    /// For the noise, and whatever else is random
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    run: RunFlags,
}

pub fn run(args: &Args) -> Result<()> {
    // Once before any download, and again when the model's files are known.
    outputs::check(args, &[])?;
    let mut request = args.request();
    ensure!(
        args.count == 1 || !request.has_noise_from_a_file()?,
        "a file gives the starting noise, so all of --count would be alike; drop one of the two"
    );
    let mut model = ImageModel::open(args.options(), show_progress)?;
    model.check(&request)?;
    warn_of_unread_input("a picture's prompt is given with --prompt");
    if request.prompt == ImagePrompt::Random {
        note("No --prompt or --embeddings were given, so the prompt is seeded noise.");
    }
    let mut pipeline = model.load()?;
    outputs::check(args, pipeline.files())?;

    let mut summary = Summary::default();
    for (seed, path) in outputs::planned(args) {
        request.seed = seed;
        let (notes, format) = (args.notes(seed, pipeline.precision()), Format::of(&path)?);
        let bytes = match format {
            Format::Png => pipeline.draw(&request, |it| summary.record(it))?.to_png(&notes)?,
            Format::Jpeg => pipeline.draw(&request, |it| summary.record(it))?.to_jpeg()?,
            Format::Latents => {
                pipeline.denoise(&request, |it| summary.record(it))?.to_safetensors()
            }
        };
        let written = outputs::write(args, &path, &bytes)?;
        if !args.run.json {
            print(format!("{}\n", written.display()))?;
        }
        summary.outputs.push(written);
    }
    args.run.trace.iter().try_for_each(|path| pipeline.write_trace(path))?;
    summary.print(&pipeline, &args.run)
}

impl Args {
    fn output(&self) -> &Path {
        let default = if self.prompt.is_some() { "picture.png" } else { "latents.safetensors" };
        self.output.as_deref().unwrap_or(default.as_ref())
    }

    /// Whether the output is a picture.
    fn draws(&self) -> bool {
        Format::of(self.output()).is_ok_and(|it| it != Format::Latents)
    }

    fn options(&self) -> ImageOptions {
        let mut options = ImageOptions::without_pipeline();
        (options.model, options.transformer) = (self.model.clone(), self.transformer.clone());
        (options.encoders, options.decoder) = (self.prompt.is_some(), self.draws());
        options.run = self.run.options();
        options
    }

    fn request(&self) -> ImageRequest {
        let mut request = ImageRequest::new(self.prompt.clone().unwrap_or_default());
        if self.prompt.is_none() {
            request.prompt =
                self.embeddings.clone().map_or(ImagePrompt::Random, ImagePrompt::Embeddings);
        }
        (request.height, request.width) = (self.height, self.width);
        (request.steps, request.guidance) = (self.steps.into(), self.guidance);
        (request.text_tokens, request.noise) = (self.text_tokens.into(), self.latents.clone());
        request
    }

    /// What it takes to draw the picture again, under the flags' names.
    fn notes(&self, seed: u64, precision: Precision) -> Vec<(&'static str, String)> {
        let path = |path: &Option<PathBuf>| path.as_ref().map(|it| it.display().to_string());
        let loras =
            self.run.loras.iter().map(|it| format!("{}:{}", it.path.display(), it.strength));
        let notes = [
            ("prompt", self.prompt.clone()),
            ("text-tokens", self.prompt.as_ref().map(|_| self.text_tokens.to_string())),
            ("model", path(&self.model)),
            ("revision", self.run.of_model.revision.clone()),
            ("transformer", path(&self.transformer)),
            ("lora", Some(Vec::from_iter(loras).join("\n")).filter(|it| !it.is_empty())),
            ("embeddings", path(&self.embeddings)),
            ("latents", path(&self.latents)),
            ("seed", Some(seed.to_string())),
            ("height", Some(self.height.to_string())),
            ("width", Some(self.width.to_string())),
            ("steps", Some(self.steps.to_string())),
            ("guidance", Some(self.guidance.to_string())),
            ("dtype", Some(format!("{precision:?}").to_lowercase())),
            ("storage", self.run.storage.to_possible_value().map(|it| it.get_name().to_owned())),
        ];
        notes.into_iter().filter_map(|(key, text)| Some((key, text?))).collect()
    }
}

fn side() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=16_384)
}
