//! Loads the model on a backend and denoises.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn::tensor::{DType, IntDType, set_default_dtypes};
use burn_offload::{Offload, OffloadBackend, OffloadConfig};
use burn_offload_models::flux::{Flux, Positions, Prompt, unpack_latents};
use serde_json::json;

use crate::Args;
use crate::folder::{Decoder, Pipeline};
use crate::shared::{self, Task};
use crate::tensors::{Inputs, write_latents};

/// The decoder makes 8 × 8 pixels of a latent, and a token is 2 × 2 of those.
pub const PATCH_PIXELS: usize = 16;

pub struct Job {
    args: Args,
    pipeline: Pipeline,
    dtype: DType,
}

impl Job {
    pub fn open(args: Args, is_on_gpu: bool) -> Result<Self> {
        let pipeline = args
            .model
            .as_deref()
            .map_or_else(|| Ok(Pipeline::random(is_on_gpu)), Pipeline::open)?;
        if pipeline.checkpoint.is_none() {
            let size = if is_on_gpu { "FLUX.1-dev's shape" } else { "a small model" };
            eprintln!("No --model was given, so this runs {size} with seeded random weights.");
        }
        if args.embeddings.is_none() {
            eprintln!("No --embeddings were given, so the prompt is seeded noise.");
        }
        // Better to hear of a bad path now than after the run.
        let output = std::path::absolute(&args.output)?;
        ensure!(!output.is_dir(), "{} is a folder; name a file", output.display());
        tempfile::tempfile_in(output.parent().unwrap_or(&output))
            .with_context(|| format!("cannot write {}", output.display()))?;
        let dtype = args.dtype.map_or(if is_on_gpu { DType::BF16 } else { DType::F32 }, Into::into);
        Ok(Self { args, pipeline, dtype })
    }

    fn load<B: Backend>(
        &self,
        offload: &Offload<B>,
        device: &B::Device,
    ) -> Result<Flux<OffloadBackend<B>>> {
        let options = self.args.allow_unused.options().with_storage(self.args.storage.into());
        let loader = shared::with_progress_bar(offload.with_options(options))?;
        let model = self.pipeline.config.init(device);
        Ok(match &self.pipeline.checkpoint {
            Some(checkpoint) => loader.load(model, checkpoint)?,
            None => loader.apply(model)?,
        })
    }
}

impl Task for Job {
    fn run<B: Backend>(&self, device: &B::Device) -> Result<()> {
        let Self { args, pipeline: Pipeline { config, schedule, decoder, .. }, dtype } = self;
        set_default_dtypes::<B>(device, *dtype, IntDType::I32)?;
        OffloadBackend::<B>::set_kernels(device, args.kernels.into());
        B::seed(device, args.seed);
        let mut settings = OffloadConfig::new().with_trace(args.trace.is_some());
        if let Some(budget) = args.host_budget {
            settings = settings.with_host_budget(budget);
        }
        let offload = Offload::<B>::new(device, settings)?;
        offload.set_weight_budget(args.budget)?;
        let write_trace = || args.trace.iter().try_for_each(|path| offload.write_trace(path));
        write_trace()?;

        let patches = [args.height, args.width].map(|pixels| pixels / PATCH_PIXELS);
        let image_tokens = patches[0] * patches[1];
        let Inputs { text, pooled, noise } =
            Inputs::new(args.embeddings.as_deref(), config, image_tokens, device)?;
        let positions = Positions::new(config, text.dims()[0], patches, device);
        let prompt = Prompt { text, pooled, guidance: args.guidance, positions };
        let model = self.load(&offload, device)?;

        let (mut latents, mut step_seconds) = (noise, Vec::new());
        let bar = burn_offload_support::progress_bar("Denoising")?;
        bar.set_length(args.steps.into());
        for levels in bar.wrap_iter(schedule.levels(args.steps.into(), image_tokens).into_iter()) {
            let start = Instant::now();
            latents = model.step(latents, levels, &prompt);
            B::sync(device)?;
            step_seconds.push(start.elapsed().as_secs_f64());
        }
        let Decoder { scaling_factor, shift_factor } = *decoder;
        let latents = unpack_latents(latents, patches).cast(DType::F32);
        write_latents(latents / scaling_factor + shift_factor.unwrap_or(0.0), &args.output)?;
        write_trace()?;

        let report = offload.report();
        let text = match args.json {
            true => json!({ "step_seconds": step_seconds, "report": report }).to_string(),
            false => format!(
                "Wrote {} after {:.1} s.\n\n{report}",
                args.output.display(),
                step_seconds.iter().sum::<f64>()
            ),
        };
        Ok(writeln!(io::stdout(), "{text}")?)
    }
}
