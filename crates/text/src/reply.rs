//! Generates a reply to a prompt, and prints it as it comes.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::Vocabulary;
use crate::config::DecoderConfig;
use crate::decoding::Generator;

pub struct Replier<'a> {
    pub generator: Generator<'a>,
    pub config: &'a DecoderConfig,
    pub vocabulary: &'a Vocabulary,
    pub max_tokens: usize,
    pub is_quiet: bool,
}

pub fn check_prompt(prompt: &[u32], config: &DecoderConfig) -> Result<()> {
    let highest = *prompt.iter().max().context("the prompt is empty")?;
    let (known, longest) = (config.vocab_size, config.context_length());
    ensure!(
        (highest as usize) < known,
        "the prompt has token {highest}, but the model knows only {known}"
    );
    ensure!(
        prompt.len() < longest,
        "the prompt has {} tokens and the model's context takes {longest} in all; shorten it",
        prompt.len()
    );
    Ok(())
}

impl Replier<'_> {
    /// Returns the fields of the JSON, but for the report.
    pub fn reply(&mut self, prompt: &[u32]) -> Result<Value> {
        let Self { generator, config, vocabulary, max_tokens, is_quiet } = self;
        let end = prompt.len().saturating_add(*max_tokens).min(config.context_length());
        let (cached_tokens, earlier_passes) = (generator.cached_tokens(prompt), generator.passes());
        let mut pieces = vocabulary.tokenizer.decode_stream(true);
        let (mut text, mut stdout, start) = (prompt.to_vec(), io::stdout(), Instant::now());
        'text: while text.len() < end {
            for token in generator.advance(&text, end - text.len()).map_err(anyhow::Error::msg)? {
                text.push(token);
                if !*is_quiet {
                    let piece = pieces.step(token).map_err(anyhow::Error::from_boxed)?;
                    write!(stdout, "{}", piece.unwrap_or_default())?;
                    stdout.flush()?;
                }
                if vocabulary.ends_text(token) {
                    break 'text;
                }
            }
        }
        if !*is_quiet {
            writeln!(stdout)?;
        }
        let (tokens, passes) = (&text[prompt.len()..], generator.passes() - earlier_passes);
        eprintln!("{} tokens in {:.1?} and {passes} passes", tokens.len(), start.elapsed());
        if text.len() == config.context_length() {
            eprintln!("The model's context of {end} tokens is full.");
        }
        Ok(json!({
            "prompt_tokens": prompt,
            "cached_tokens": cached_tokens,
            "tokens": tokens,
            "text": vocabulary.decode(tokens)?,
            "passes": passes,
        }))
    }
}
