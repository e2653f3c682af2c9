//! Runs the pipeline on a backend: encodes the prompt once, then denoises and decodes each seed.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn::tensor::{DType, Distribution, IntDType, set_default_dtypes};
use burn_offload::{Offload, OffloadBackend, OffloadConfig, Report};
use burn_offload_models::flux::{Flux, FluxConfig, Positions, Prompt, unpack_latents};
use burn_offload_models::vae::VaeDecoder;
use burn_offload_support::progress_bar;
use burn_offload_text::note;
use serde_json::json;

use crate::adapters::Adapters;
use crate::folder::{Pipeline, Source, Weights};
use crate::models::{CLIP, FLUX, Models, T5, VAE};
use crate::outputs::{self, Format};
use crate::picture::{Picture, notes};
use crate::shared::Task;
use crate::stages::{Stage, Stages, summary};
use crate::tensors::{Inputs, as_safetensors, finite};
use crate::{Args, single_file};

pub struct Job {
    args: Args,
    pipeline: Pipeline,
    weights: Weights,
    adapters: Adapters,
    inputs: Inputs,
    /// The image's rows and columns of tokens.
    patches: [usize; 2],
    dtype: DType,
}

impl Job {
    /// Whatever can be found wrong without running a model is found here.
    pub fn open(args: Args, is_on_gpu: bool) -> Result<Self> {
        // Once before any download, and again when the model's files are known.
        outputs::check(&args, &Weights::default())?;
        ensure!(
            args.model.is_some() || !args.draws(),
            "a picture needs a pipeline; name one with --model"
        );
        let adapters = Adapters::open(&args)?;
        let single = args.transformer.as_deref().map(single_file::open).transpose()?;
        let (pipeline, weights) = match (&args.model, single) {
            (Some(model), single) => Source::open(model)?
                .fetch(&args, single.as_ref(), |it| Inputs::read(&args, it).map(drop))?,
            (None, Some(single)) => {
                let pipeline =
                    Pipeline::around(single_file::config(&single, FluxConfig::default())?);
                (pipeline, Weights { flux: Some(single), ..Weights::default() })
            }
            (None, None) => {
                let size = if is_on_gpu { "FLUX.1-dev's shape" } else { "a small model" };
                note!("No --model was given, so this runs {size} with seeded random weights.");
                (Pipeline::random(is_on_gpu), Weights::default())
            }
        };
        outputs::check(&args, &weights)?;
        crate::shared::warn_of_unread_input("a picture's prompt is given with --prompt");
        if args.embeddings.is_none() && args.prompt.is_none() {
            note!("No --prompt or --embeddings were given, so the prompt is seeded noise.");
        }
        let (inputs, patches) = (Inputs::read(&args, &pipeline)?, pipeline.patches(&args)?);
        let dtype = args.dtype.map_or(if is_on_gpu { DType::BF16 } else { DType::F32 }, Into::into);
        Ok(Self { args, pipeline, weights, adapters, inputs, patches, dtype })
    }

    fn noise<B: Backend>(&self, seed: u64, device: &B::Device) -> Tensor<B, 2> {
        B::seed(device, seed);
        let shape = [self.patches[0] * self.patches[1], self.pipeline.flux.in_channels];
        // Drawn in any case, so that what else is random does not depend on a file.
        let random = normal(shape, device);
        self.inputs.latents.clone().map_or(random, |data| Tensor::from_data(data, device))
    }

    /// T5's and CLIP's outputs, where no prompt is given.
    fn given_embeddings<B: Backend>(&self, device: &B::Device) -> [Tensor<B, 2>; 2] {
        let config = &self.pipeline.flux;
        let shapes = [
            [self.args.text_tokens.into(), config.joint_attention_dim],
            [1, config.pooled_projection_dim],
        ];
        match self.inputs.embeddings.clone() {
            Some(stored) => stored.map(|data| Tensor::from_data(data, device)),
            None => shapes.map(|shape| normal(shape, device)),
        }
    }

    /// Gives the latents as the decoder takes them, in f32.
    fn denoise<B: Backend>(
        &self,
        model: &Flux<B>,
        mut latents: Tensor<B, 2>,
        prompt: &Prompt<B>,
        step_seconds: &mut Vec<f64>,
    ) -> Result<Tensor<B, 4>> {
        let Pipeline { schedule, vae, .. } = &self.pipeline;
        let (bar, steps) = (progress_bar("Steps")?, self.args.steps);
        bar.set_length(steps.into());
        for levels in bar.wrap_iter(schedule.levels(steps.into(), latents.dims()[0]).into_iter()) {
            let start = Instant::now();
            latents = model.step(latents, levels, prompt);
            B::sync(&latents.device())?;
            step_seconds.push(start.elapsed().as_secs_f64());
        }
        let latents = unpack_latents(latents, self.patches).cast(DType::F32);
        let latents = latents / vae.scaling_factor + vae.shift_factor.unwrap_or(0.0);
        finite("latents have", latents.clone())?;
        Ok(latents)
    }

    fn decode<B: Backend>(&self, model: &VaeDecoder<B>, latents: Tensor<B, 4>) -> Result<Picture> {
        let tile_values = self.pipeline.vae.tile_values(self.args.height * self.args.width);
        let tiles = model.forward(latents.cast(self.dtype), tile_values);
        if tiles.len() > 1 {
            note!("The picture was decoded in tiles to save memory. They leave no seams.");
        }
        Picture::of(tiles)
    }

    fn print(
        &self,
        written: &[PathBuf],
        stages: &[Stage],
        step_seconds: &[f64],
        report: &Report,
    ) -> Result<()> {
        let mut out = io::stdout();
        let paths = Vec::from_iter(written.iter().map(|path| path.to_string_lossy()));
        if self.args.json {
            let all = json!({
                "step_seconds": step_seconds, "stages": stages, "outputs": paths, "report": report,
            });
            return Ok(writeln!(out, "{all}")?);
        }
        let seconds: f64 = stages.iter().map(|stage| stage.seconds).sum();
        writeln!(out, "Wrote {} after {seconds:.1} s.\n", paths.join(", "))?;
        let mut models =
            report.models.iter().filter(|it| [CLIP, T5, FLUX, VAE].contains(&&*it.name));
        models.try_for_each(|model| writeln!(out, "{}", summary(model, stages)))?;
        Ok(writeln!(out, "\n{report}")?)
    }
}

impl Task for Job {
    fn run<B: Backend>(&self, device: &B::Device) -> Result<()> {
        let Self { args, pipeline, .. } = self;
        set_default_dtypes::<B>(device, self.dtype, IntDType::I32)?;
        OffloadBackend::<B>::set_kernels(device, args.kernels.into());
        let mut settings = OffloadConfig::new().with_trace(args.trace.is_some());
        if let Some(budget) = args.host_budget {
            settings = settings.with_host_budget(budget);
        }
        let offload = Offload::<B>::new(device, settings)?;
        offload.set_weight_budget(args.budget)?;

        // A seed gives the noise first, then any random prompt, then any random weights.
        let mut first_noise = Some(self.noise(args.seed, device));
        let given = args.prompt.is_none().then(|| self.given_embeddings(device));
        note!("Loading");
        let mut models = Models::load(args, pipeline, &self.weights, &offload, device)?;
        self.adapters.add_to(&mut models, &offload)?;

        let (mut stages, mut step_seconds) = (Stages::<B>::new(device), Vec::new());
        let [text, pooled] = match models.text.as_ref().zip(pipeline.text.as_ref()) {
            Some(((clip, t5), text)) => {
                let pooled = stages
                    .run(CLIP, "Encoding with CLIP", || Ok(clip.pooled(&text.clip_tokens)))?;
                [stages.run(T5, "Encoding with T5", || Ok(t5.forward(&text.t5_tokens)))?, pooled]
            }
            None => given.expect("there is no prompt"),
        };
        let positions = Positions::new(&pipeline.flux, text.dims()[0], self.patches, device);
        let prompt = Prompt { text, pooled, guidance: args.guidance, positions };
        let mut written = Vec::new();
        for (seed, path) in outputs::planned(args) {
            let noise = first_noise.take().unwrap_or_else(|| self.noise(seed, device));
            let latents = stages.run(FLUX, &format!("Denoising seed {seed}"), || {
                self.denoise(&models.flux, noise, &prompt, &mut step_seconds)
            })?;
            let bytes = match &models.vae {
                Some(vae) => {
                    let picture = stages.run(VAE, "Decoding", || self.decode(vae, latents))?;
                    match Format::of(&path)? {
                        Format::Jpeg => picture.jpeg()?,
                        _ => picture.png(notes(args, seed, self.dtype))?,
                    }
                }
                None => as_safetensors(latents)?,
            };
            written.push(outputs::write(args, &path, &bytes)?);
        }
        args.trace.iter().try_for_each(|path| offload.write_trace(path))?;
        self.print(&written, &stages.finish(), &step_seconds, &offload.report())
    }
}

fn normal<B: Backend>(shape: [usize; 2], device: &B::Device) -> Tensor<B, 2> {
    Tensor::random(shape, Distribution::Normal(0.0, 1.0), device)
}
