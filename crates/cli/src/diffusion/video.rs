//! `burn-offload video`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use burn_offload_pipelines::{Cancel, DiffusionPipeline, Latents, Lora, VideoWriter};

use super::outputs::{Outputs, is_for_latents, keep};
use super::summary::Summary;
use super::{Flags, check, open, within};
use crate::flags::lora;

const EXAMPLES: &str = "\
Examples:
  burn-offload video --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --prompt 'a red kite' --output kite.mp4
  burn-offload video --model Wan-AI/Wan2.1-T2V-14B-Diffusers --transformer city96/Wan2.1-T2V-14B-gguf:Q4_K_S --prompt 'a red kite'
  burn-offload video --model Wan-AI/Wan2.2-T2V-A14B-Diffusers --lora high.safetensors --lora-2 low.safetensors --steps 4 --guidance 1 --prompt 'a red kite'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A .mp4 or a .webm, which need ffmpeg; a .gif; a folder that ends in / for PNG frames; or a
    /// .safetensors for the decoder's latents [default: video.mp4 or the next free name]
    #[arg(long, short, value_name = "PATH")]
    output: Option<PathBuf>,
    /// One more than a multiple of 4 [default: the model's]
    #[arg(long, value_parser = within(1, 4097))]
    frames: Option<usize>,
    /// Frames a second in the file. Wan was trained at 16
    #[arg(long, default_value_t = 16)]
    fps: u32,
    /// The guidance of Wan 2.2's second transformer [default: --guidance]
    #[arg(long, value_name = "GUIDANCE")]
    guidance_2: Option<f32>,
    /// As --transformer, for Wan 2.2's second one, which takes the steps with little noise
    #[arg(long, value_name = "FILE")]
    transformer_2: Option<PathBuf>,
    /// As --lora, for Wan 2.2's second transformer
    #[arg(long = "lora-2", value_name = "PATH[:STRENGTH]", value_parser = lora)]
    loras_2: Vec<Lora>,
    /// Only decode these latents, which an earlier run wrote or kept
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "embeddings", "latents", "count"])]
    decode: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: &Args) -> Result<()> {
    let flags = &args.flags;
    ensure!(
        flags.model.is_some() || flags.transformer.is_some(),
        "a video needs --model, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    );
    let outputs = Outputs::new(flags, &args.output, Some("video.mp4"), args.inputs());
    let decodes = !is_for_latents(outputs.path());
    // All of this before any download, and the paths again when the model's files are known.
    decodes.then(|| VideoWriter::new(outputs.path(), args.fps)).transpose()?;
    outputs.check(&[])?;
    let mut earlier = args.decode.as_ref().map(Latents::open).transpose()?;
    let (mut request, mut options) = (flags.request()?, flags.options(decodes));
    (request.frames, request.guidance_2) = (args.frames, args.guidance_2);
    (options.transformer_2, options.loras_2) = (args.transformer_2.clone(), args.loras_2.clone());
    let mut model = open(options, true)?;
    earlier.is_none().then(|| check(&mut model, &request)).transpose()?;
    let mut pipeline = model.load()?;
    outputs.check(pipeline.files())?;

    let mut summary = Summary::for_a_long_run();
    for (seed, path) in outputs.planned() {
        request.seed = seed;
        let denoise = || pipeline.denoise(&request, |it| summary.record(it));
        let latents = earlier.take().map_or_else(denoise, Ok)?;
        // They go to disk first, as even a process that is killed must not lose them.
        let kept = args.decode.is_none().then(|| keep(&path, &latents.to_safetensors()));
        let written = match decodes {
            true => {
                outputs.write(&path, |path| args.film(&mut pipeline, &latents, path, &mut summary))
            }
            false => outputs.write_bytes(&path, &latents.to_safetensors()),
        };
        let written = written.map_err(|error| match &kept {
            Some(Ok(file)) => {
                anyhow!("{error:#}. The latents are kept; finish with --decode {}", file.display())
            }
            Some(Err(cause)) => anyhow!("{error:#}. The latents are lost too: {cause:#}"),
            None => error,
        })?;
        summary.add_output(written, &flags.run)?;
        if let Some(Ok(file)) = kept {
            std::fs::remove_file(&file)
                .with_context(|| format!("cannot remove {}", file.display()))?;
        }
    }
    summary.finish(&pipeline, &flags.run)
}

impl Args {
    fn inputs(&self) -> Vec<(&'static str, PathBuf)> {
        let named = [("--transformer-2", &self.transformer_2), ("--decode", &self.decode)];
        let named = named.into_iter().filter_map(|(flag, path)| Some((flag, path.clone()?)));
        let loras = self.loras_2.iter().map(|lora| ("--lora-2", lora.path.clone()));
        named.chain(loras).chain(self.flags.inputs()).collect()
    }

    fn film(
        &self,
        pipeline: &mut DiffusionPipeline,
        latents: &Latents,
        path: &Path,
        summary: &mut Summary,
    ) -> Result<()> {
        let mut video = VideoWriter::new(path, self.fps)?;
        pipeline.decode(
            latents,
            &Cancel::default(),
            |it| summary.record(it),
            |it| video.write(&it),
        )?;
        Ok(video.finish()?)
    }
}
