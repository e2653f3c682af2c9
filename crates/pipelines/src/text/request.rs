//! What a language model is asked, and how its tokens are chosen.

use std::hash::{BuildHasher, RandomState};

use anyhow::{Result, ensure};
use burn_offload_text::GenerationConfig;
use burn_offload_text::decoding::{Rules, Sampling};

use crate::{Cancel, Message};

/// A request for one reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TextRequest {
    /// What to reply to.
    pub prompt: TextPrompt,
    /// The most tokens that the reply may have. The default is the model's own limit, if it has
    /// one.
    pub max_tokens: Option<usize>,
    /// The reply ends before the first of these texts in its answer.
    pub stop: Vec<String>,
    /// Whether the model reasons before it answers, where its chat template has a switch for that.
    /// The default is the template's.
    pub thinks: Option<bool>,
    /// How tokens are chosen.
    pub sampling: SamplingOptions,
    /// Ends the reply early. That is no error: the reply has the tokens so far.
    pub cancel: Cancel,
}

/// What a language model reads before it replies.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum TextPrompt {
    /// A conversation, which goes through the model's chat template.
    Messages(Vec<Message>),
    /// A text that the model continues as it is.
    Raw(String),
}

/// Each option that is absent takes the model's own setting. A model that has none is greedy.
///
/// They apply in the order of transformers: the penalties, the temperature, and then the three
/// cuts.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SamplingOptions {
    /// Zero is greedy. If a cut is given and the model has no temperature, it is 1.
    pub temperature: Option<f32>,
    /// Samples among this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Samples among the fewest tokens that have this share of the probability.
    pub top_p: Option<f32>,
    /// Leaves out tokens whose probability is below this share of the likeliest one's.
    pub min_p: Option<f32>,
    /// Divides the positive logits of the tokens in the prompt and the reply, and multiplies their
    /// negative ones. 1 changes nothing.
    pub repetition_penalty: Option<f32>,
    /// Is subtracted from the logit of each token that the reply has so far.
    pub presence_penalty: Option<f32>,
    /// Is subtracted from a token's logit for each time that the reply has it.
    pub frequency_penalty: Option<f32>,
    /// How many of the last tokens the penalties look at.
    pub penalty_window: Option<usize>,
    /// The default is a random one, which the reply gives.
    pub seed: Option<u64>,
}

impl TextRequest {
    /// Asks for the assistant's next message.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Self::of(TextPrompt::Messages(messages.into_iter().collect()))
    }

    /// Asks for a text to be continued, without the chat template.
    pub fn raw(text: impl Into<String>) -> Self {
        Self::of(TextPrompt::Raw(text.into()))
    }

    fn of(prompt: TextPrompt) -> Self {
        let (max_tokens, stop, thinks, sampling, cancel) = Default::default();
        Self { prompt, max_tokens, stop, thinks, sampling, cancel }
    }

    pub(super) fn check(&self) -> Result<()> {
        let SamplingOptions { temperature, top_k, top_p, min_p, repetition_penalty, .. } =
            self.sampling;
        let additive = [self.sampling.presence_penalty, self.sampling.frequency_penalty];
        let is_share = |share: f32| (0.0..=1.0).contains(&share);
        ensure!(
            temperature.is_none_or(|it| (0.0..=1e6).contains(&it)),
            "the temperature must be from 0 to a million"
        );
        ensure!(top_k != Some(0), "top-k must be above 0");
        ensure!(
            top_p.is_none_or(|it| it > 0.0 && is_share(it)),
            "top-p must be above 0 and at most 1"
        );
        ensure!(min_p.is_none_or(is_share), "min-p must be from 0 to 1");
        ensure!(
            repetition_penalty.is_none_or(|it| (1e-6..=1e6).contains(&it)),
            "the repetition penalty must be from a millionth to a million"
        );
        ensure!(
            additive.iter().flatten().all(|it| it.abs() <= 1e6),
            "a penalty must be at most a million either way"
        );
        ensure!(self.stop.iter().all(|it| !it.is_empty()), "a stop string must not be empty");
        Ok(())
    }
}

impl SamplingOptions {
    /// Lays these options over the model's `own`.
    pub(super) fn over(&self, own: &GenerationConfig) -> (Sampling, Rules) {
        let has_cut = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let base = own.sampling.filter(|it| it.temperature > 0.0);
        let base = base.unwrap_or(Sampling { temperature: has_cut.into(), ..Sampling::default() });
        let sampling = Sampling {
            temperature: self.temperature.unwrap_or(base.temperature),
            top_k: self.top_k.or(base.top_k),
            top_p: self.top_p.or(base.top_p),
            min_p: self.min_p.or(base.min_p),
            // Short enough to type again, and to survive any reader of JSON.
            seed: self.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32),
        };
        let rules = Rules {
            repetition_penalty: self.repetition_penalty.or(own.rules.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(own.rules.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(own.rules.frequency_penalty),
            penalty_window: self.penalty_window.or(own.rules.penalty_window),
            ..own.rules.clone()
        };
        (sampling, rules)
    }
}
