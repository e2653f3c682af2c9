//! Reads prompts, and refuses those that a model cannot take.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, ensure};

use crate::architecture::Architecture;

/// About a million tokens. A tokenizer takes some hundred times a text's size in memory.
pub(crate) const MAX_PROMPT_BYTES: usize = 4 << 20;

pub struct Prompt {
    pub tokens: Vec<u32>,
    /// Whether the reply continues its text, and is no turn of its own.
    pub is_raw: bool,
    /// About how many of the tokens are the conversation so far. The rest open the reply, and a
    /// template may write them otherwise in the next turn.
    pub history: usize,
}

pub fn check_prompt(prompt: &[u32], model: &Architecture) -> Result<()> {
    let highest = *prompt.iter().max().context("the prompt is empty")?;
    let (known, context) = (model.vocab_size, model.context_length);
    ensure!(
        (highest as usize) < known,
        "the prompt has token {highest}, but the model knows only {known}"
    );
    ensure!(
        prompt.len() < context,
        "the prompt has {} tokens and the model's context takes {context} in all; shorten it",
        prompt.len()
    );
    Ok(())
}

/// All of the input.
pub fn read_prompt(input: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    input.take(MAX_PROMPT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    as_text(bytes)
}

/// The next line without its ending. Returns `None` at the end of the input.
pub fn read_prompt_line(input: impl BufRead) -> Result<Option<String>> {
    let mut bytes = Vec::new();
    if input.take(MAX_PROMPT_BYTES as u64 + 1).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(None);
    }
    Ok(Some(as_text(bytes)?.lines().collect()))
}

pub(super) fn check_size(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_PROMPT_BYTES,
        "the text has more than {} MiB, which is beyond any model's context; shorten it",
        MAX_PROMPT_BYTES >> 20
    );
    Ok(())
}

fn as_text(bytes: Vec<u8>) -> Result<String> {
    check_size(bytes.len())?;
    let text = String::from_utf8(bytes).context("the text is not UTF-8; convert it")?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
