//! Loads a language model on a backend, and hides that backend's type.

use std::path::{Path, PathBuf};

use anyhow::Result;
use burn::prelude::*;
use burn_offload::{ModelOptions, OffloadBackend};
use burn_offload_hub::Fetch;
use burn_offload_models::decoder::{Architecture, Decoder, KvCache, Sequence};
use burn_offload_text::decoding::{Generator, Sampling};

use super::model::Part;
use super::perplexity::{Perplexity, perplexity};
use super::weights::Weights;
use super::{Source, TextModel, TextOptions};
use crate::hardware::{AnyOffload, Hardware, Task, loader};
use crate::inspect::Sizes;
use crate::{DryRun, RunOptions, StorageFormat};

pub(super) struct Loaded {
    pub decoders: Box<dyn AnyDecoders>,
    /// `None` for a model on the plain backend.
    pub offload: Option<Box<dyn AnyOffload>>,
    /// Fails if the device has. The plain backend hands out a failed GPU's numbers without a word.
    pub check_device: fn() -> Result<()>,
    pub files: Vec<PathBuf>,
}

/// The model and its draft, on any backend.
pub(super) trait AnyDecoders: Send {
    /// A generator with empty KV caches.
    fn generator(&self, options: &TextOptions) -> Generator<'static>;

    fn perplexity(&self, tokens: &[u32], options: &TextOptions) -> Result<Perplexity>;

    fn parameters(&self) -> usize;
}

struct Decoders<B: Backend> {
    main: (Decoder<B>, Architecture),
    draft: Option<(Decoder<B>, Architecture)>,
}

impl<B: Backend> AnyDecoders for Decoders<B> {
    fn generator(&self, options: &TextOptions) -> Generator<'static> {
        let sequence = |(model, config): &(Decoder<B>, _)| {
            Sequence::new(model.clone(), config).with_max_chunk(options.max_batch())
        };
        let generator = Generator::new(sequence(&self.main), Sampling::default());
        self.draft
            .iter()
            .fold(generator, |it, draft| it.with_draft(sequence(draft), options.draft_tokens))
    }

    fn perplexity(&self, tokens: &[u32], options: &TextOptions) -> Result<Perplexity> {
        let (model, config) = &self.main;
        perplexity(model, tokens, KvCache::new(config), options.max_batch())
    }

    fn parameters(&self) -> usize {
        [&self.main].into_iter().chain(&self.draft).map(|(model, _)| model.num_params()).sum()
    }
}

pub(super) struct LoadTask<'a>(pub &'a TextModel);

impl Task for LoadTask<'_> {
    type Output = Loaded;

    fn run<B: Backend>(self, device: &B::Device) -> Result<Loaded> {
        let TextModel { options, hardware, main, draft, adapters, on_event, .. } = self.0;
        let (run, mut files) = (&options.run, Vec::new());
        let mut fetch = |part: &Part| {
            let weights = part.source.weights(&part.config, Fetch::Whole)?;
            files.extend(weights.checkpoint.files().map(Path::to_owned));
            run.cancel.check()?;
            anyhow::Ok(weights)
        };

        if options.resident {
            let check_device = || Ok(OffloadBackend::<B>::sync(&Default::default())?);
            check_device()?;
            let mut load = |part| {
                let weights = fetch(part)?;
                anyhow::Ok((
                    weights.resident::<B>(hardware.dtype(), &run.allow_unused, device)?,
                    weights.config,
                ))
            };
            let (main, draft) = (load(main)?, draft.as_ref().map(load).transpose()?);
            let decoders = Box::new(Decoders { main, draft });
            return Ok(Loaded { decoders, offload: None, check_device, files });
        }

        let offload = hardware.offload::<B>(run, device)?;
        let mut load = |part: &Part, storage, has_adapters| {
            let weights: Weights = fetch(part)?;
            let loader = loader(
                &offload,
                weights.options(model_options(run, storage)),
                &part.name,
                on_event,
            );
            anyhow::Ok((
                loader.load(weights.model(has_adapters, device)?, &weights.checkpoint)?,
                weights.config,
            ))
        };
        let mut main = load(main, run.storage, !adapters.is_empty())?;
        // A draft is small and runs often, so expanding its weights would cost more than it saves.
        let draft = draft.as_ref().map(|it| load(it, StorageFormat::Native, false)).transpose()?;
        for (adapter, strength) in adapters {
            offload.add_adapter(&mut main.0, adapter, *strength)?;
        }
        let decoders = Box::new(Decoders { main, draft });
        Ok(Loaded { decoders, offload: Some(Box::new(offload)), check_device: || Ok(()), files })
    }
}

pub(super) struct DryRunTask<'a> {
    pub part: &'a Part,
    /// Whether to read the weights' headers. Otherwise the weights are taken to be floats.
    pub has_weights: bool,
    pub options: &'a RunOptions,
    pub hardware: Hardware,
}

impl Task for DryRunTask<'_> {
    type Output = DryRun;

    fn run<B: Backend>(self, device: &B::Device) -> Result<DryRun> {
        let Self { part, has_weights, options, hardware } = self;
        let model_options = model_options(options, options.storage).with_name(&part.name);
        let offload = hardware.offload::<B>(options, device)?;
        match has_weights {
            true => {
                let weights = part.source.weights(&part.config, Fetch::Headers)?;
                let loader = offload.with_options(weights.options(model_options));
                weights.dry_run(&loader, !options.loras.is_empty(), device)
            }
            false => Ok(offload
                .with_options(model_options)
                .dry_run(&Decoder::new(&part.config, device))?),
        }
    }
}

/// Returns the model's sizes if it can be loaded, and whether it can be run.
pub(crate) fn measure(
    model: &Path,
    source: Source,
    options: &RunOptions,
    hardware: Hardware,
) -> (Option<Sizes>, Result<()>) {
    let mut sizes = None;
    let support = source.config().and_then(|config| {
        let part = &Part { name: model.display().to_string(), source, config };
        let DryRun { model_bytes, stored_bytes, smallest_budget_bytes, .. } =
            hardware.run(options, DryRunTask { part, has_weights: true, options, hardware })?;
        sizes = Some(Sizes { model_bytes, stored_bytes, smallest_budget_bytes });
        part.source.vocabulary().map(drop)
    });
    (sizes, support)
}

fn model_options(run: &RunOptions, storage: StorageFormat) -> ModelOptions {
    run.allow_unused
        .iter()
        .fold(ModelOptions::new().with_storage(storage), ModelOptions::allow_unused)
}
