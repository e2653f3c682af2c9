//! A pipeline that has been opened, but whose weights have not been fetched yet.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use burn::prelude::*;
use burn_offload::{Checkpoint, Offload, OffloadBackend};
use burn_offload_hub::{Fetch, Files, HubOptions, Location, Superseded, WeightsFile, consistently};

use super::components::{Adapters, Components, Weights};
use super::configs::Reader;
use super::family::Configs;
use super::source::{Source, TRANSFORMERS};
use super::stages::{AnyStages, Stages};
use super::tensors::{Conditioning, Inputs};
use super::{DiffusionPipeline, DiffusionPrompt, DiffusionRequest, DiffusionSettings, Kind};
use crate::error::caught;
use crate::events::OnLoadEvent;
use crate::hardware::{AnyOffload, Hardware, Task};
use crate::inspect::Sizes;
use crate::{Error, Event, Lora, MemorySize, RunOptions};

/// Which pipeline for pictures or videos to run, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DiffusionOptions {
    /// A diffusers pipeline: its id on the hub, its folder, or its `transformer` folder. Without
    /// one there can only be latents, from `transformer` or else from seeded random weights.
    pub model: Option<PathBuf>,
    /// The transformer as one safetensors or GGUF file, in place of the pipeline's own. On the hub
    /// it is `owner/repo:Q4_K_S` or `owner/repo/file`.
    pub transformer: Option<PathBuf>,
    /// The same for the second transformer of Wan 2.2, which takes the steps with little noise.
    pub transformer_2: Option<PathBuf>,
    /// Adapters for that one. Those of [`RunOptions::loras`] are for the first.
    pub loras_2: Vec<Lora>,
    /// Whether to load the text encoders, which a prompt of text needs.
    pub encoders: bool,
    /// Whether to load the VAE's decoder, which turns latents into pictures.
    pub decoder: bool,
    /// Where and how it runs.
    pub run: RunOptions,
}

impl DiffusionOptions {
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
            transformer_2: None,
            loras_2: Vec::new(),
            encoders: false,
            decoder: false,
            run: RunOptions::default(),
        }
    }
}

/// A pipeline's configs. It can refuse a request before any weights are downloaded.
pub struct DiffusionModel {
    options: DiffusionOptions,
    on_event: OnLoadEvent,
    pub(super) hardware: Hardware,
    source: Option<Source>,
    transformers: [Option<WeightsFile>; 2],
    kind: Kind,
    configs: Configs,
    adapters: Adapters,
    /// The last prompts with their length and their tokens, so that a warning comes only once.
    last_tokens: Option<(Prompts, Vec<Vec<u32>>)>,
}

/// The texts of a request, and how many tokens each may have.
type Prompts = (Vec<String>, usize);

impl DiffusionModel {
    /// `on_event` gets the progress of downloads, and later that of [`load`](Self::load).
    pub fn open(
        options: DiffusionOptions,
        on_event: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        caught(|| {
            ensure!(
                options.model.is_some() || !(options.encoders || options.decoder),
                "a prompt or a picture needs a pipeline; name one with `DiffusionOptions::model`"
            );
            let (hardware, on_event) =
                (Hardware::choose(&options.run)?, Arc::new(on_event) as OnLoadEvent);
            consistently(|| Self::read(options.clone(), on_event.clone(), hardware))
        })
    }

    /// diffusers' name for the pipeline, such as `WanPipeline`.
    pub fn class(&self) -> &'static str {
        self.kind.classes()[0]
    }

    /// Whether it makes videos, and not pictures.
    pub fn makes_videos(&self) -> bool {
        self.kind == Kind::Wan
    }

    /// The request's settings, with the model's defaults for those that it leaves open. Fails if it
    /// could not be run, as when its size does not suit the model.
    pub fn check(&mut self, request: &DiffusionRequest) -> Result<DiffusionSettings, Error> {
        caught(|| Ok(self.inputs(request)?.settings))
    }

    /// Fetches the weights and loads them.
    pub fn load(mut self) -> Result<DiffusionPipeline, Error> {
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
            let files = weights.iter().flat_map(|it| &it.1).flat_map(Checkpoint::files);
            Ok(DiffusionPipeline {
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

    pub(super) fn inputs(&mut self, request: &DiffusionRequest) -> Result<Inputs> {
        let family = self.configs.family();
        let mut inputs = Inputs::read(request, family)?;
        let DiffusionPrompt::Text(prompt) = &request.prompt else { return Ok(inputs) };
        let source = self.source.as_ref().filter(|_| self.options.encoders);
        let source = super::configs::encoder(source)?;

        let (is_guided, length) = (family.is_guided(&inputs.settings), inputs.settings.text_tokens);
        let texts = [prompt.clone(), request.negative_prompt.clone()];
        let key = (texts[..1 + usize::from(is_guided)].to_vec(), length);
        let tokens = match self.last_tokens.take().filter(|it| it.0 == key) {
            Some((_, tokens)) => tokens,
            None => {
                if !is_guided && !request.negative_prompt.is_empty() {
                    tracing::warn!(
                        "the negative prompt has no effect, as this model makes no pass for it at a \
                         guidance of {}",
                        inputs.settings.guidance
                    );
                }
                family.tokens(
                    &source.files,
                    &Vec::from_iter(key.0.iter().map(String::as_str)),
                    length,
                )?
            }
        };
        inputs.conditioning =
            Conditioning::Tokens(self.last_tokens.insert((key, tokens)).1.clone());
        Ok(inputs)
    }

    fn read(options: DiffusionOptions, on_event: OnLoadEvent, hardware: Hardware) -> Result<Self> {
        let hub = options.run.hub(&on_event);
        let source = options.model.as_ref().map(|it| Source::open(it, &hub)).transpose()?;
        let hub = HubOptions { revision: None, ..hub };
        let names = [&options.transformer, &options.transformer_2];
        let transformers = both(|index| names[index].as_ref().map(|it| locate(it, index, &hub)))?;
        let headers = open_singles(&transformers, Fetch::HeadersIfLarge)?;
        (0..).zip(&headers).for_each(|(index, file)| warn_of_other_parts(index, file));
        let (kind, configs) = configs(&options, source.as_ref(), headers, hardware)?;
        let adapters = Adapters::open(&options, kind)?;
        Ok(Self {
            options,
            on_event,
            hardware,
            source,
            transformers,
            kind,
            configs,
            adapters,
            last_tokens: None,
        })
    }

    fn weights(&self) -> Result<Weights> {
        let singles = open_singles(&self.transformers, Fetch::Whole)?;
        weights(self.kind, &self.configs, self.source.as_ref(), singles, Fetch::Whole)
    }
}

/// Something for each of the two transformers that has it.
fn both<T>(mut make: impl FnMut(usize) -> Option<Result<T>>) -> Result<[Option<T>; 2]> {
    Ok([make(0).transpose()?, make(1).transpose()?])
}

fn locate(name: &Path, index: usize, hub: &HubOptions) -> Result<WeightsFile> {
    match Location::of(name, hub)?.or_default_gguf()? {
        Location::File(file) => Ok(file),
        Location::Folder(Files::Folder(folder)) => Ok(WeightsFile::Local(folder)),
        Location::Folder(_) => bail!(
            "{} takes one file, as in `{}/name.safetensors`",
            TRANSFORMERS[index].option,
            name.display()
        ),
    }
}

fn open_singles(files: &[Option<WeightsFile>; 2], fetch: Fetch) -> Result<[Option<Checkpoint>; 2]> {
    let open = |file: &WeightsFile| Ok(Checkpoint::open(file.fetch(fetch)?)?.with_pytorch_layout());
    both(|index| files[index].as_ref().map(open))
}

fn warn_of_other_parts(index: usize, file: &Option<Checkpoint>) {
    let is_part =
        |part: &str, key: &str| key.strip_prefix(part).is_some_and(|it| it.starts_with('.'));
    let has = |part: &&str| file.iter().flat_map(Checkpoint::keys).any(|key| is_part(part, key));
    let others = Vec::from_iter(["text_encoders", "vae"].into_iter().filter(has));
    if !others.is_empty() {
        tracing::warn!(
            "{} also has `{}`, which is not used. The text encoders and the decoder are those of \
             `DiffusionOptions::model`",
            TRANSFORMERS[index].option,
            others.join("` and `")
        );
    }
}

fn configs(
    options: &DiffusionOptions,
    source: Option<&Source>,
    mut singles: [Option<Checkpoint>; 2],
    hardware: Hardware,
) -> Result<(Kind, Configs)> {
    let of_files = singles.each_ref().map(|it| it.as_ref().and_then(Kind::of_file));
    let kind =
        source.map(Source::kind).transpose()?.flatten().or(of_files[0]).unwrap_or(Kind::Flux);
    for (slot, other) in TRANSFORMERS.iter().zip(of_files) {
        if let Some(other) = other.filter(|&it| it != kind) {
            let [theirs, ours] = [other, kind].map(|it| it.classes()[0]);
            bail!(
                "{} is for a `{theirs}`, and `DiffusionOptions::model` is a `{ours}`",
                slot.option
            );
        }
    }
    let singles = &both(|it| singles[it].take().map(|it| Ok(it.with_mapping(&kind.mapping())?)))?;
    let configs =
        Configs::read(kind, &Reader { options, source, singles, is_gpu: hardware.is_gpu() })?;
    let has_second = configs.family().components().iter().any(|it| it.slot() == Some(1));
    ensure!(
        has_second || (singles[1].is_none() && options.loras_2.is_empty()),
        "this pipeline has one transformer; drop `DiffusionOptions::transformer_2` and \
         `DiffusionOptions::loras_2`"
    );
    Ok((kind, configs))
}

fn weights(
    kind: Kind,
    configs: &Configs,
    source: Option<&Source>,
    mut singles: [Option<Checkpoint>; 2],
    fetch: Fetch,
) -> Result<Weights> {
    let mut weights = Weights::new();
    for component in configs.family().components() {
        let single = component.slot().and_then(|index| singles[index].take());
        let own = || source.map(|it| it.checkpoint(component.folder, fetch));
        let rename = |file: Checkpoint| match component.slot() {
            Some(_) => Ok(file.with_mapping(&kind.mapping())?),
            None => (component.rename)(file),
        };
        let checkpoint = single.map(Ok).or_else(own).map(|it| rename(it?)).transpose()?;
        weights.push((component, checkpoint));
    }
    Ok(weights)
}

struct LoadTask<'a>(&'a DiffusionModel, &'a Weights);

impl Task for LoadTask<'_> {
    type Output = (Box<dyn AnyStages>, Box<dyn AnyOffload>);

    fn run<B: Backend>(self, device: &B::Device) -> Result<Self::Output> {
        let Self(DiffusionModel { options, configs, adapters, hardware, on_event, .. }, weights) =
            self;
        let offload = hardware.offload::<B>(&options.run, device)?;
        if weights.iter().any(|it| it.1.is_none()) {
            OffloadBackend::<B>::seed(device, 0);
        }
        let models = configs.load(&Components {
            options,
            weights,
            adapters,
            offload: &offload,
            on_event,
        })?;
        Ok((Box::new(Stages::new(models, hardware.dtype())), Box::new(offload)))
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
    let options = DiffusionOptions {
        encoders: is_whole,
        decoder: is_whole,
        run: run.clone(),
        ..DiffusionOptions::without_pipeline()
    };
    let singles = [transformer.map(Checkpoint::with_pytorch_layout), None];
    let (kind, configs) = configs(&options, source.as_ref(), singles.clone(), hardware)?;
    let weights = weights(kind, &configs, source.as_ref(), singles, Fetch::Headers)?;
    hardware
        .run(run, MeasureTask { options: &options, configs: &configs, weights: &weights, hardware })
}

struct MeasureTask<'a> {
    options: &'a DiffusionOptions,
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
            let (Self { options, weights, .. }, adapters) = (&self, &Adapters::default());
            let components =
                Components { options, weights, adapters, offload: &offload, on_event: &silent };
            match self.configs.load(&components) {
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
