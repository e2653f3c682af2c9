//! A language model that has been opened, but whose weights have not been fetched yet.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use burn_offload::Adapter;
use burn_offload_hub::{Fetch, HubOptions, Superseded, consistently};
use burn_offload_text::architecture::Architecture;
use burn_offload_text::{Prompt, Vocabulary, check_prompt};

use super::loading::{DryRunTask, LoadTask};
use super::{Source, TextPipeline, TextPrompt, TextRequest};
use crate::error::caught;
use crate::events::OnLoadEvent;
use crate::hardware::Hardware;
use crate::{DryRun, Error, Event, Lora, RunOptions, StorageFormat};

/// Which language model to run, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TextOptions {
    /// A folder or a GGUF file. On the hub it is `owner/repo`, `owner/repo:Q4_K_M` or
    /// `owner/repo/file.gguf`, each perhaps with `@revision`.
    pub model: PathBuf,
    /// A small model with the same vocabulary, whose guesses let one pass give many tokens.
    pub draft: Option<PathBuf>,
    /// How many guesses each pass checks. The default follows the measured times.
    pub draft_tokens: Option<usize>,
    /// The most tokens of a prompt or a scored text in one pass. Fewer need less memory, and more
    /// time. The default follows the model's size.
    pub batch_size: Option<NonZeroUsize>,
    /// Loads the whole model onto Burn's plain backend, with no offloader, for comparison.
    pub resident: bool,
    /// Where and how it runs.
    pub run: RunOptions,
}

impl TextOptions {
    /// The defaults, for this [`model`](Self::model).
    pub fn new(model: impl Into<PathBuf>) -> Self {
        let run = RunOptions::default();
        Self {
            model: model.into(),
            draft: None,
            draft_tokens: None,
            batch_size: None,
            resident: false,
            run,
        }
    }

    pub(super) fn max_batch(&self) -> usize {
        self.batch_size.map_or(usize::MAX, NonZeroUsize::get)
    }

    /// Tells the model's sizes and where its weights would go. Weights that are not on this machine
    /// are taken to be floats, unless they are GGUF, whose header is fetched.
    pub fn dry_run(&self) -> Result<DryRun, Error> {
        caught(|| {
            let (hardware, silent) =
                (Hardware::choose(&self.run)?, Arc::new(|_: Event| ()) as OnLoadEvent);
            let hub = self.run.hub(&silent);
            let part = consistently(|| Part::open(&self.model, &hub, Fetch::Headers))?;
            let has_weights =
                matches!(part.source, Source::Gguf(..)) || part.source.has_local_weights();
            hardware.run(
                &self.run,
                DryRunTask { part: &part, has_weights, options: &self.run, hardware },
            )
        })
    }
}

/// The main model or the draft.
pub(super) struct Part {
    pub name: String,
    pub source: Source,
    pub config: Architecture,
}

impl Part {
    fn open(model: &Path, hub: &HubOptions, fetch: Fetch) -> Result<Self> {
        let source = Source::open(model, hub, fetch)?;
        Ok(Self { name: model.display().to_string(), config: source.config()?, source })
    }
}

/// A language model's config and tokenizer. It can refuse a request before any weights are
/// downloaded.
pub struct TextModel {
    pub(super) options: TextOptions,
    pub(super) on_event: OnLoadEvent,
    pub(super) hardware: Hardware,
    pub(super) main: Part,
    pub(super) draft: Option<Part>,
    pub(super) vocabulary: Vocabulary,
    /// Its error matters only to a request that has messages.
    template: Result<Option<String>, String>,
    pub(super) adapters: Vec<(Adapter, f64)>,
}

impl TextModel {
    /// `on_event` gets the progress of downloads, and later that of [`load`](Self::load).
    pub fn open(
        options: TextOptions,
        on_event: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        caught(|| {
            let RunOptions { storage, loras, trace, .. } = &options.run;
            ensure!(
                !options.resident
                    || (*storage == StorageFormat::Native && loras.is_empty() && !trace),
                "`RunOptions::storage`, adapters and traces need the offloader. Drop \
                 `TextOptions::resident`; a budget that the model fits in keeps it on the device"
            );
            let (hardware, on_event) =
                (Hardware::choose(&options.run)?, Arc::new(on_event) as OnLoadEvent);
            consistently(|| Self::read(options.clone(), on_event.clone(), hardware))
        })
    }

    /// Fails if the request could not be answered, as when its prompt is too long.
    pub fn check(&self, request: &TextRequest) -> Result<(), Error> {
        caught(|| self.prompt(request).map(drop))
    }

    /// Whether it can take a conversation. Without a template, it continues a user's message as it
    /// is.
    pub fn has_chat_template(&self) -> bool {
        self.template != Ok(None)
    }

    /// Fetches the weights and loads them.
    pub fn load(mut self) -> Result<TextPipeline, Error> {
        caught(|| {
            let load = |model: &Self| model.hardware.run(&model.options.run, LoadTask(model));
            let loaded = match load(&self) {
                Err(error) if error.is::<Superseded>() => {
                    self = Self::read(self.options, self.on_event, self.hardware)?;
                    load(&self)
                }
                loaded => loaded,
            };
            Ok(TextPipeline::new(self, loaded?))
        })
    }

    pub(super) fn prompt(&self, request: &TextRequest) -> Result<Prompt> {
        request.check()?;
        let prompt = self.encode(&request.prompt, request.thinks)?;
        check_prompt(&prompt.tokens, &self.main.config)?;
        Ok(prompt)
    }

    /// It is true too if the request leaves the switch alone.
    pub(super) fn can_switch_thinking(&self, request: &TextRequest) -> Result<bool> {
        let tokens = |thinks| anyhow::Ok(self.encode(&request.prompt, Some(thinks))?.tokens);
        Ok(request.thinks.is_none() || tokens(true)? != tokens(false)?)
    }

    pub(super) fn encode(&self, prompt: &TextPrompt, thinks: Option<bool>) -> Result<Prompt> {
        match prompt {
            TextPrompt::Raw(text) => self.vocabulary.encode_raw(text),
            TextPrompt::Messages(messages) => {
                let template = self.template.clone().map_err(anyhow::Error::msg)?;
                self.vocabulary.encode_messages(template.as_deref(), messages, thinks)
            }
        }
    }

    fn read(options: TextOptions, on_event: OnLoadEvent, hardware: Hardware) -> Result<Self> {
        let hub = options.run.hub(&on_event);
        let main = Part::open(&options.model, &hub, Fetch::HeadersIfLarge)?;
        let hub = HubOptions { revision: None, ..hub };
        let draft = options
            .draft
            .as_ref()
            .map(|it| Part::open(it, &hub, Fetch::HeadersIfLarge))
            .transpose()?;

        let vocabulary = main.source.vocabulary()?;
        if let Some(Part { source, config, name }) = &draft {
            for (name, config) in [(&main.name, &main.config), (name, config)] {
                ensure!(
                    config.delta().is_none(),
                    "{name} has recurrent layers, whose state cannot be taken back when a guess is \
                     wrong, so it runs with no draft. Drop `TextOptions::draft`"
                );
            }
            vocabulary.check_draft(
                main.config.vocab_size,
                &source.vocabulary()?,
                config.vocab_size,
            )?;
        }
        let template = match main.source.chat_template(&vocabulary) {
            Err(error) if error.is::<Superseded>() => return Err(error),
            template => template.map_err(|error| format!("{error:#}")),
        };
        let open = |Lora { path, strength }: &Lora| {
            Ok((main.source.fit_adapter(Adapter::open(path)?, &main.config)?, *strength))
        };
        let adapters = options.run.loras.iter().map(open).collect::<Result<_>>()?;
        Ok(Self { options, on_event, hardware, main, draft, vocabulary, template, adapters })
    }
}
