//! Generates a reply to a prompt, and prints it as it comes.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};

use crate::config::DecoderConfig;
use crate::decoding::Generator;
use crate::text_stream::TextStream;
use crate::{Vocabulary, note};

pub struct Replier<'a> {
    pub generator: Generator<'a>,
    pub config: &'a DecoderConfig,
    pub vocabulary: &'a Vocabulary,
    pub max_tokens: usize,
    pub is_quiet: bool,
    /// Fails if the logits so far cannot be trusted, for a backend whose reads do not say so.
    pub check_device: &'a dyn Fn() -> Result<()>,
}

pub struct Prompt {
    pub tokens: Vec<u32>,
    /// Whether the reply continues its text, and is no turn of its own.
    pub is_raw: bool,
}

impl Replier<'_> {
    /// Returns the fields of the JSON, but for the report.
    pub fn reply(&mut self, Prompt { tokens: prompt, is_raw }: &Prompt) -> Result<Value> {
        let Self { generator, config, vocabulary, max_tokens, is_quiet, check_device } = self;
        let end = prompt.len().saturating_add(*max_tokens).min(config.context_length());
        let (cached_tokens, earlier_passes) = (generator.cached_tokens(prompt), generator.passes());
        generator.follow(&vocabulary.generation.rules, prompt.len()..end);
        let mut stream = TextStream::new(vocabulary, if *is_raw { prompt } else { &[] })?;
        let (mut tokens, mut text, start) = (prompt.clone(), String::new(), Instant::now());
        let print = |piece: &str| match *is_quiet {
            true => Ok(()),
            false => write!(io::stdout(), "{piece}").and_then(|()| io::stdout().flush()),
        };
        'reply: while tokens.len() < end {
            let chosen = generator.advance(&tokens, end - tokens.len());
            check_device()?;
            for token in chosen.map_err(anyhow::Error::msg)? {
                tokens.push(token);
                let piece = stream.push(token)?;
                print(&piece)?;
                text += &piece;
                let is_met = |stop: &String| !piece.is_empty() && text.contains(stop);
                if vocabulary.ends_text(token)
                    || vocabulary.generation.stop_strings.iter().any(is_met)
                {
                    break 'reply;
                }
            }
        }
        let rest = stream.pending()?;
        print(&format!("{rest}\n"))?;
        let (reply, passes) = (&tokens[prompt.len()..], generator.passes() - earlier_passes);
        note!("{} tokens in {:.1?} and {passes} passes", reply.len(), start.elapsed());
        if tokens.len() == config.context_length() {
            note!("The model's context of {end} tokens is full.");
        }
        Ok(json!({
            "prompt_tokens": prompt,
            "cached_tokens": cached_tokens,
            "tokens": reply,
            "text": text + &rest,
            "passes": passes,
        }))
    }
}
