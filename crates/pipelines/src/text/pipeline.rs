//! A loaded language model.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use burn_offload_text::decoding::Generator;
use burn_offload_text::{Progress, ReplySettings, check_prompt, reply};

use super::loading::Loaded;
use super::{Perplexity, TextModel, TextOptions, TextPrompt, TextRequest};
use crate::error::caught;
use crate::{Error, Event, Reply, Report, Role};

/// When old turns are dropped, the reply is left room for at most a quarter of the context.
const REPLY_SHARE_DIVISOR: usize = 4;

/// Generates replies. It keeps its KV cache between requests, so that a conversation's next turn
/// reads only what is new.
pub struct TextPipeline {
    model: TextModel,
    loaded: Loaded,
    /// `None` after a failure, which may have left the KV cache half written.
    generator: Option<Generator<'static>>,
}

impl TextPipeline {
    /// [`TextModel::open`] and then [`TextModel::load`].
    pub fn load(
        options: TextOptions,
        on_event: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        TextModel::open(options, on_event)?.load()
    }

    pub(super) fn new(model: TextModel, loaded: Loaded) -> Self {
        Self { model, loaded, generator: None }
    }

    /// Its config and tokenizer, which can check a request.
    pub fn model(&self) -> &TextModel {
        &self.model
    }

    /// Generates a reply. `on_event` gets the progress through the prompt, and then each token and
    /// each piece of text.
    pub fn reply(
        &mut self,
        request: &TextRequest,
        mut on_event: impl FnMut(Event),
    ) -> Result<Reply, Error> {
        let Self { model, loaded, generator } = self;
        let prompt = caught(|| model.prompt(request))?;
        if prompt.is_raw && matches!(request.prompt, TextPrompt::Messages(_)) {
            tracing::info!("The model has no chat template, so it continues the prompt as it is.");
        }
        if generator.is_none() && !caught(|| model.can_switch_thinking(request))? {
            tracing::warn!("the chat template has no switch for reasoning, so it stays as it is");
        }
        let (sampling, rules) = request.sampling.over(&model.vocabulary.generation);
        let (max_tokens, context_length) =
            (max_tokens(model, request), model.main.config.context_length);
        let settings =
            ReplySettings { max_tokens, context_length, sampling, rules, stop: &request.stop };
        let on_progress = |progress: Progress| {
            (loaded.check_device)()?;
            on_event(match progress {
                Progress::Prompt { done, total } => Event::Prompt { done, total },
                Progress::Token(id) => Event::Token(id),
                Progress::Reasoning(text) => Event::Reasoning(text),
                Progress::Text(text) => Event::Text(text),
            });
            Ok(request.cancel.flow())
        };
        loaded.run(|| {
            let mut in_use =
                generator.take().unwrap_or_else(|| loaded.decoders.generator(&model.options));
            let reply = reply(&mut in_use, &model.vocabulary, &prompt, settings, on_progress)?;
            *generator = Some(in_use);
            Ok(reply)
        })
    }

    /// Drops the oldest turns of the request's conversation until the context has room for the
    /// reply, and returns how many messages went. A turn begins with a user's message. The last
    /// turn and any leading system message stay, even if they are too long.
    pub fn drop_oldest_turns(&self, request: &mut TextRequest) -> Result<usize, Error> {
        let context = self.model.main.config.context_length;
        let room = context
            - max_tokens(&self.model, request)
                .min(context / REPLY_SHARE_DIVISOR)
                .max(1)
                .min(context);
        let thinks = request.thinks;
        let TextPrompt::Messages(messages) = &mut request.prompt else { return Ok(0) };
        let first = messages.iter().take_while(|it| it.role == Role::System).count();
        let later_turns = (first + 1..messages.len()).filter(|&at| messages[at].role == Role::User);
        let starts = Vec::from_iter([first].into_iter().chain(later_turns));
        let fits_from = |start: usize| {
            let kept = TextPrompt::Messages([&messages[..first], &messages[start..]].concat());
            caught(|| Ok(self.model.encode(&kept, thinks)?.tokens.len() <= room))
        };
        let mut start = starts[starts.len() - 1];
        if fits_from(first).is_ok_and(|fits| fits) {
            return Ok(0);
        } else if fits_from(start)? {
            start = starts[starts.partition_point(|&it| !fits_from(it).is_ok_and(|fits| fits))];
        }
        Ok(messages.drain(first..start).len())
    }

    /// Scores a text, as it is.
    pub fn perplexity(&self, text: &str) -> Result<Perplexity, Error> {
        let tokens = caught(|| {
            let tokens = self.model.vocabulary.encode_raw(text)?.tokens;
            check_prompt(&tokens, &self.model.main.config).map(|()| tokens)
        })?;
        self.loaded.run(|| self.loaded.decoders.perplexity(&tokens, &self.model.options))
    }

    /// Where the weights are, what has moved, and where the time went. Returns `None` for a
    /// [`resident`](TextOptions::resident) model.
    pub fn report(&self) -> Option<Report> {
        self.loaded.offload.as_ref().map(|it| it.report())
    }

    /// The size of the weights of the model and its draft, in the type that they compute in.
    pub fn model_bytes(&self) -> u64 {
        (self.loaded.decoders.parameters() * self.model.hardware.dtype().size()) as u64
    }

    /// The files that its weights are read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.loaded.files
    }

    /// Writes a timeline that Perfetto opens. It needs
    /// [`RunOptions::trace`](crate::RunOptions::trace).
    pub fn write_trace(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        caught(|| {
            self.loaded
                .offload
                .as_ref()
                .context("a resident model has no trace")?
                .write_trace(path.as_ref())
        })
    }
}

impl Loaded {
    /// If the device has failed, that is the cause of any other error. The next request can try
    /// again.
    fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T, Error> {
        let outcome = caught(|| {
            let outcome = work();
            (self.check_device)().and(outcome)
        });
        if let (Err(_), Some(offload)) = (&outcome, &self.offload) {
            offload.recover();
        }
        outcome
    }
}

fn max_tokens(model: &TextModel, request: &TextRequest) -> usize {
    request.max_tokens.or(model.vocabulary.generation.max_new_tokens).unwrap_or(usize::MAX)
}
