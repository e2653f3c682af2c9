//! A picture pipeline that has been opened, but whose weights have not been fetched yet.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn_offload::{Checkpoint, Offload, OffloadBackend};
use burn_offload_hub::{Fetch, Files, HubOptions, Location, Superseded, WeightsFile, consistently};
use burn_offload_models::flux::FluxConfig;

use super::adapters::Adapters;
use super::folder::{Configs, Source, Tokens, Weights};
use super::models::Models;
use super::stages::{AnyStages, Stages};
use super::tensors::Inputs;
use super::{ImagePipeline, ImagePrompt, ImageRequest, single_file};
use crate::error::caught;
use crate::events::OnLoadEvent;
use crate::hardware::{AnyOffload, Hardware, Task};
use crate::inspect::Sizes;
use crate::{Error, Event, MemorySize, RunOptions};

/// Which picture pipeline to run, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImageOptions {
    /// A diffusers pipeline: its id on the hub, its folder, or its `transformer` folder. Without
    /// one there can only be latents, from `transformer` or else from seeded random weights.
    pub model: Option<PathBuf>,
    /// The transformer as one safetensors or GGUF file, in place of the pipeline's own. On the hub
    /// it is `owner/repo:Q4_K_S` or `owner/repo/file`.
    pub transformer: Option<PathBuf>,
    /// Whether to load the text encoders, which a prompt of text needs.
    pub encoders: bool,
    /// Whether to load the VAE's decoder, which turns latents into a picture.
    pub decoder: bool,
    /// Where and how it runs.
    pub run: RunOptions,
}

impl ImageOptions {
    /// The defaults, for all of this pipeline.
    pub fn new(model: impl Into<PathBuf>) -> Self {
        Self {
            model: Some(model.into()),
            encoders: true,
            decoder: true,
            ..Self::without_pipeline()
        }
    }

    /// The defaults, with neither a pipeline nor text encoders nor a decoder.
    pub fn without_pipeline() -> Self {
        Self {
            model: None,
            transformer: None,
            encoders: false,
            decoder: false,
            run: RunOptions::default(),
        }
    }
}

/// A picture pipeline's configs. It can refuse a request before any weights are downloaded.
pub struct ImageModel {
    options: ImageOptions,
    on_event: OnLoadEvent,
    pub(super) hardware: Hardware,
    source: Option<Source>,
    transformer: Option<WeightsFile>,
    configs: Configs,
    adapters: Adapters,
    /// The last prompt with its length and its tokens, so that a warning about it comes only once.
    last_tokens: Option<(String, usize, Tokens)>,
}

impl ImageModel {
    /// `on_event` gets the progress of downloads, and later that of [`load`](Self::load).
    pub fn open(
        options: ImageOptions,
        on_event: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        caught(|| {
            ensure!(
                options.model.is_some() || !(options.encoders || options.decoder),
                "a picture needs a pipeline; name one with `ImageOptions::model`"
            );
            let (hardware, on_event) =
                (Hardware::choose(&options.run)?, Arc::new(on_event) as OnLoadEvent);
            consistently(|| Self::read(options.clone(), on_event.clone(), hardware))
        })
    }

    /// Fails if the request could not be drawn, as when its size does not suit the model.
    pub fn check(&mut self, request: &ImageRequest) -> Result<(), Error> {
        caught(|| self.inputs(request).map(drop))
    }

    /// Fetches the weights and loads them.
    pub fn load(mut self) -> Result<ImagePipeline, Error> {
        caught(|| {
            let weights = match self.weights() {
                Err(error) if error.is::<Superseded>() => {
                    self = Self::read(self.options, self.on_event, self.hardware)?;
                    self.weights()
                }
                weights => weights,
            }?;
            let (stages, offload) =
                self.hardware.run(&self.options.run, LoadTask(&self, &weights))?;
            let Weights { clip, t5, flux, vae } = &weights;
            let files = [clip, t5, flux, vae].into_iter().flatten().flat_map(Checkpoint::files);
            Ok(ImagePipeline {
                files: files.map(Path::to_owned).collect(),
                model: self,
                stages,
                offload,
            })
        })
    }

    pub(super) fn has_decoder(&self) -> bool {
        self.options.decoder
    }

    pub(super) fn inputs(&mut self, request: &ImageRequest) -> Result<Inputs> {
        request.check()?;
        let mut inputs = Inputs::read(request, &self.configs)?;
        if let ImagePrompt::Text(prompt) = &request.prompt {
            let (source, encoders) = (self.source.as_ref().zip(self.configs.text.as_ref()))
                .context("a prompt of text needs `ImageOptions::encoders`")?;
            let length = request.text_tokens;
            let tokens =
                match self.last_tokens.take().filter(|it| (&it.0, it.1) == (prompt, length)) {
                    Some((.., tokens)) => tokens,
                    None => source.tokens(encoders, prompt, length)?,
                };
            inputs.tokens =
                Some(self.last_tokens.insert((prompt.clone(), length, tokens)).2.clone());
        }
        Ok(inputs)
    }

    fn read(options: ImageOptions, on_event: OnLoadEvent, hardware: Hardware) -> Result<Self> {
        let (hub, adapters) = (options.run.hub(&on_event), Adapters::open(&options.run.loras)?);
        let source = options.model.as_ref().map(|it| Source::open(it, &hub)).transpose()?;
        let hub = HubOptions { revision: None, ..hub };
        let locate = |name: &PathBuf| match Location::of(name, &hub)?.or_default_gguf()? {
            Location::File(file) => Ok(file),
            Location::Folder(Files::Folder(folder)) => Ok(WeightsFile::Local(folder)),
            Location::Folder(_) => anyhow::bail!(
                "`ImageOptions::transformer` takes one file, as in `{}/name.safetensors`",
                name.display()
            ),
        };
        let transformer = options.transformer.as_ref().map(locate).transpose()?;
        let single = transformer.as_ref().map(|file| {
            let header = Checkpoint::open(file.fetch(Fetch::HeadersIfLarge)?)?;
            single_file::warn_of_other_parts(&header);
            single_file::mapped(header)
        });
        let configs = configs(&options, source.as_ref(), single.transpose()?.as_ref(), hardware)?;
        Ok(Self {
            options,
            on_event,
            hardware,
            source,
            transformer,
            configs,
            adapters,
            last_tokens: None,
        })
    }

    fn weights(&self) -> Result<Weights> {
        let open =
            |file: &WeightsFile| single_file::mapped(Checkpoint::open(file.fetch(Fetch::Whole)?)?);
        let single = self.transformer.as_ref().map(open).transpose()?;
        weights(&self.options, self.source.as_ref(), single, Fetch::Whole)
    }
}

fn configs(
    options: &ImageOptions,
    source: Option<&Source>,
    single: Option<&Checkpoint>,
    hardware: Hardware,
) -> Result<Configs> {
    Ok(match (source, single) {
        (Some(source), single) => source.configs(options, single)?,
        (None, Some(single)) => {
            Configs::around(single_file::config(single, FluxConfig::default())?)
        }
        (None, None) => {
            let size = if hardware.is_gpu { "FLUX.1-dev's shape" } else { "a small model" };
            tracing::info!("No model was named, so this runs {size} with seeded random weights.");
            Configs::random(hardware.is_gpu)
        }
    })
}

fn weights(
    options: &ImageOptions,
    source: Option<&Source>,
    single: Option<Checkpoint>,
    fetch: Fetch,
) -> Result<Weights> {
    match source {
        Some(source) => source.weights(options, single.as_ref(), fetch),
        None => Ok(Weights { flux: single, ..Weights::default() }),
    }
}

struct LoadTask<'a>(&'a ImageModel, &'a Weights);

impl Task for LoadTask<'_> {
    type Output = (Box<dyn AnyStages>, Box<dyn AnyOffload>);

    fn run<B: Backend>(self, device: &B::Device) -> Result<Self::Output> {
        let Self(ImageModel { options, configs, adapters, hardware, on_event, .. }, weights) = self;
        let offload = hardware.offload::<B>(&options.run, device)?;
        if weights.flux.is_none() {
            OffloadBackend::<B>::seed(device, 0);
        }
        let mut models = Models::load(options, configs, weights, &offload, on_event)?;
        adapters.add_to(&mut models, &offload)?;
        Ok((Box::new(Stages::new(models, configs.clone(), hardware.dtype())), Box::new(offload)))
    }
}

/// The sizes of a whole pipeline, or of a `transformer` alone.
pub(crate) fn measure(
    pipeline: Option<Files>,
    transformer: Option<Checkpoint>,
    run: &RunOptions,
    hardware: Hardware,
) -> Result<Sizes> {
    let (source, is_whole) = (pipeline.map(Source::of), transformer.is_none());
    let options = ImageOptions {
        encoders: is_whole,
        decoder: is_whole,
        run: run.clone(),
        ..ImageOptions::without_pipeline()
    };
    let single = transformer.map(single_file::mapped).transpose()?;
    let configs = configs(&options, source.as_ref(), single.as_ref(), hardware)?;
    let weights = weights(&options, source.as_ref(), single, Fetch::Headers)?;
    hardware
        .run(run, MeasureTask { options: &options, configs: &configs, weights: &weights, hardware })
}

struct MeasureTask<'a> {
    options: &'a ImageOptions,
    configs: &'a Configs,
    weights: &'a Weights,
    hardware: Hardware,
}

impl Task for MeasureTask<'_> {
    type Output = Sizes;

    /// What one model keeps on the device depends on the budget and adds to what the next needs. So
    /// this raises the budget as each refusal says, until they all load.
    fn run<B: Backend>(self, device: &B::Device) -> Result<Sizes> {
        let (mut budget, silent) = (MemorySize::bytes(1), Arc::new(|_: Event| ()) as OnLoadEvent);
        loop {
            let run = RunOptions { budget: Some(budget), ..self.options.run.clone() };
            let offload: Offload<B> = self.hardware.offload(&run, device)?;
            match Models::load(self.options, self.configs, self.weights, &offload, &silent) {
                Ok(_models) => {
                    let report = offload.report();
                    let (model_bytes, stored_bytes) = (report.model_bytes, report.stored_bytes);
                    return Ok(Sizes {
                        model_bytes,
                        stored_bytes,
                        smallest_budget_bytes: report.budget_bytes,
                    });
                }
                Err(error) => match error.downcast_ref() {
                    Some(&burn_offload::Error::BudgetTooSmall { smallest_budget, .. })
                        if smallest_budget != budget =>
                    {
                        budget = smallest_budget
                    }
                    _ => return Err(error),
                },
            }
        }
    }
}
