//! `burn-offload image`

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use burn_offload_pipelines::{DiffusionSettings, Event, Precision, VideoWriter};
use clap::ValueEnum;

use super::outputs::{Outputs, extension, is_for_latents};
use super::summary::Summary;
use super::{Flags, check, open};

const EXAMPLES: &str = "\
Examples:
  burn-offload image --model Tongyi-MAI/Z-Image-Turbo --prompt 'a red kite' --output kite.png
  burn-offload image --model black-forest-labs/FLUX.1-schnell --steps 4 --text-tokens 256 --prompt 'a red kite'
  burn-offload image --model black-forest-labs/FLUX.1-dev --transformer city96/FLUX.1-dev-gguf:Q4_K_S --prompt 'a red kite'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A .png or a .jpg gets the picture, and a .safetensors the decoder's latents [default:
    /// picture.png or the next free name with a prompt, otherwise latents.safetensors]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Png,
    Jpeg,
    Latents,
}

pub fn run(Args { output, flags }: &Args) -> Result<()> {
    let outputs =
        Outputs::new(flags, output, flags.prompt.as_ref().map(|_| "picture.png"), flags.inputs());
    ensure!(!VideoWriter::is_folder(outputs.path()), "--output is a folder; name a file");
    let format = match &*extension(outputs.path()) {
        "png" => Format::Png,
        "jpg" | "jpeg" => Format::Jpeg,
        other if other.is_empty() || is_for_latents(outputs.path()) => Format::Latents,
        other => bail!("--output cannot be a `.{other}`; name a .png, a .jpg or a .safetensors"),
    };
    // Once before any download, and again when the model's files are known.
    outputs.check(&[])?;
    let mut request = flags.request()?;
    let mut model = open(flags.options(format != Format::Latents), false)?;
    let settings = check(&mut model, &request)?;
    let mut pipeline = model.load()?;
    outputs.check(pipeline.files())?;

    let mut summary = Summary::default();
    for (seed, path) in outputs.planned() {
        request.seed = seed;
        let (notes, on_event) =
            (notes(flags, &settings, seed, pipeline.precision()), |it: Event| summary.record(it));
        let bytes = match format {
            Format::Png => pipeline.draw(&request, on_event)?.to_png(&notes)?,
            Format::Jpeg => pipeline.draw(&request, on_event)?.to_jpeg()?,
            Format::Latents => pipeline.denoise(&request, on_event)?.to_safetensors(),
        };
        summary.add_output(outputs.write_bytes(&path, &bytes)?, &flags.run)?;
    }
    summary.finish(&pipeline, &flags.run)
}

/// What it takes to draw the picture again, under the flags' names.
fn notes(
    flags: &Flags,
    settings: &DiffusionSettings,
    seed: u64,
    precision: Precision,
) -> Vec<(&'static str, String)> {
    let path = |path: &Option<PathBuf>| path.as_ref().map(|it| it.display().to_string());
    let loras = flags.run.loras.iter().map(|it| format!("{}:{}", it.path.display(), it.strength));
    let notes = [
        ("prompt", flags.prompt.clone()),
        ("negative-prompt", flags.negative_prompt.clone()),
        ("text-tokens", flags.prompt.as_ref().map(|_| settings.text_tokens.to_string())),
        ("model", path(&flags.model)),
        ("revision", flags.run.of_model.revision.clone()),
        ("transformer", path(&flags.transformer)),
        ("lora", Some(Vec::from_iter(loras).join("\n")).filter(|it| !it.is_empty())),
        ("embeddings", path(&flags.embeddings)),
        ("latents", path(&flags.latents)),
        ("seed", Some(seed.to_string())),
        ("height", Some(settings.height.to_string())),
        ("width", Some(settings.width.to_string())),
        ("steps", Some(settings.steps.to_string())),
        ("guidance", Some(settings.guidance.to_string())),
        ("dtype", Some(format!("{precision:?}").to_lowercase())),
        ("storage", flags.run.storage.to_possible_value().map(|it| it.get_name().to_owned())),
    ];
    notes.into_iter().filter_map(|(key, text)| Some((key, text?))).collect()
}
