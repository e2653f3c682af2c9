//! Generates one reply to a prompt.

use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use super::reasoning::{Piece, Splitter};
use super::stop::StopFilter;
use super::{Prompt, Vocabulary};
use crate::decoding::{Generator, Rules, Sampling};

pub struct ReplySettings<'a> {
    pub max_tokens: usize,
    /// The most tokens that the prompt and the reply may have together.
    pub context_length: usize,
    pub sampling: Sampling,
    pub rules: Rules,
    /// The reply ends before the first of these. The model's own stop strings stay in its text.
    pub stop: &'a [String],
}

pub enum Progress<'a> {
    /// So many of the prompt's tokens have been read.
    Prompt {
        done: usize,
        total: usize,
    },
    Token(u32),
    Reasoning(&'a str),
    Text(&'a str),
}

/// What a model has answered.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Reply {
    /// The prompt as the model saw it.
    pub prompt_tokens: Vec<u32>,
    /// How many of those were in the KV cache already.
    pub cached_tokens: usize,
    /// The reply's tokens, with the one that ended it.
    pub tokens: Vec<u32>,
    /// The reply's text, without its reasoning.
    pub text: String,
    /// What the model thought before it answered. It is empty if the model gave none.
    pub reasoning: String,
    /// The passes over the model's weights, the prompt's included. A draft's do not count.
    pub passes: usize,
    /// Why it ended.
    pub stop_reason: StopReason,
    /// The time to the first token.
    pub prompt_seconds: f64,
    /// The time from the first token to the last.
    pub reply_seconds: f64,
    /// The seed that repeats it. `None` if it was greedy.
    pub seed: Option<u64>,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StopReason {
    /// The model ended it.
    End,
    /// It came to one of the request's stop strings.
    StopString,
    /// It has as many tokens as it may.
    MaxTokens,
    /// The model's context is full.
    ContextFull,
    /// The caller cancelled it.
    Cancelled,
}

/// `on_progress` can cancel the reply, which then has the tokens so far.
pub fn reply(
    generator: &mut Generator,
    vocabulary: &Vocabulary,
    whole @ Prompt { tokens: prompt, history, .. }: &Prompt,
    settings: ReplySettings,
    mut on_progress: impl FnMut(Progress) -> Result<ControlFlow<()>>,
) -> Result<Reply> {
    let ReplySettings { max_tokens, context_length, sampling, rules, stop } = settings;
    let (total, start) = (prompt.len(), Instant::now());
    let end = total.saturating_add(max_tokens).min(context_length);
    let (cached_tokens, earlier_passes) = (generator.cached_tokens(prompt), generator.passes());
    generator.begin_reply(sampling, rules, total..end);
    generator.expect_return_to(*history);

    let (mut stop_reason, mut read) = (None, Some(cached_tokens).filter(|_| total < end));
    while let Some(done) = read {
        if on_progress(Progress::Prompt { done, total })?.is_break() {
            stop_reason = Some(StopReason::Cancelled);
            break;
        }
        read = generator.read_chunk(prompt);
    }

    let (mut splitter, mut thoughts) = (Splitter::new(vocabulary, whole)?, String::new());
    let (mut tokens, mut text, mut filter) = (prompt.clone(), String::new(), StopFilter::new(stop));
    let mut prompt_time = None;
    while stop_reason.is_none() && tokens.len() < end {
        let chosen = generator.advance(&tokens, end - tokens.len()).map_err(anyhow::Error::msg)?;
        prompt_time.get_or_insert_with(|| start.elapsed());
        for token in chosen {
            tokens.push(token);
            let Piece { reasoning, answer: piece } = splitter.push(token)?;
            let sure = filter.push(&piece);
            let mut is_cancelled = on_progress(Progress::Token(token))?.is_break();
            is_cancelled |=
                !reasoning.is_empty() && on_progress(Progress::Reasoning(&reasoning))?.is_break();
            thoughts += &reasoning;
            is_cancelled |= !sure.is_empty() && on_progress(Progress::Text(&sure))?.is_break();
            text += &sure;

            // A special token has no text, so a stop string that names one is matched by its id.
            let names_token = |stop: &String| vocabulary.tokenizer.token_to_id(stop) == Some(token);
            let is_in_text = |stop: &String| !sure.is_empty() && text.contains(stop);
            stop_reason = if filter.has_stopped
                || (piece.is_empty() && reasoning.is_empty() && stop.iter().any(names_token))
            {
                Some(StopReason::StopString)
            } else if vocabulary.ends_text(token)
                || vocabulary.generation.stop_strings.iter().any(is_in_text)
            {
                Some(StopReason::End)
            } else {
                is_cancelled.then_some(StopReason::Cancelled)
            };
            if stop_reason.is_some() {
                break;
            }
        }
    }
    let Piece { reasoning, answer } = splitter.finish()?;
    if !reasoning.is_empty() {
        let _ = on_progress(Progress::Reasoning(&reasoning))?;
    }
    let rest = filter.push(&answer) + &filter.finish();
    if !rest.is_empty() {
        let _ = on_progress(Progress::Text(&rest))?;
    }

    let limit =
        if end - total == max_tokens { StopReason::MaxTokens } else { StopReason::ContextFull };
    let prompt_time = prompt_time.unwrap_or_else(|| start.elapsed());
    Ok(Reply {
        tokens: tokens.split_off(total),
        prompt_tokens: tokens,
        cached_tokens,
        text: text + &rest,
        reasoning: (thoughts + &reasoning).trim_end().to_owned(),
        passes: generator.passes() - earlier_passes,
        stop_reason: stop_reason.unwrap_or(limit),
        prompt_seconds: prompt_time.as_secs_f64(),
        reply_seconds: (start.elapsed() - prompt_time).as_secs_f64(),
        seed: (sampling.temperature > 0.0).then_some(sampling.seed),
    })
}
