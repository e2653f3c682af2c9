//! A conversation on the terminal.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use burn_offload_text::note;
use burn_offload_text::{Replier, check_prompt, read_prompt_line};
use serde_json::Value;

/// Replies to `first` and then to each line of the input, and hands each reply to `emit`.
pub fn converse(
    replier: &mut Replier,
    template: &str,
    first: Option<String>,
    emit: impl Fn(Value) -> Result<()>,
) -> Result<()> {
    let is_typed = io::stdin().is_terminal();
    let typed = std::iter::from_fn(|| {
        if is_typed {
            let _ = write!(io::stderr(), "> ");
        }
        read_prompt_line(io::stdin().lock()).transpose()
    });
    let mut turns = Vec::new();
    for line in first.map(Ok).into_iter().chain(typed) {
        let line = line.context("cannot read the input")?;
        if line.trim().is_empty() {
            continue;
        }
        turns.push(line);
        // All is rendered again, as a template may rewrite earlier turns. What stays is cached.
        let prompt = replier.vocabulary.encode_turns(template, &turns)?;
        match check_prompt(&prompt.tokens, replier.config) {
            Err(error) if is_typed => {
                note!("That turn is left out: {error}.");
                turns.pop();
                continue;
            }
            checked => checked?,
        }
        let reply = replier.reply(&prompt)?;
        turns.extend(reply["text"].as_str().map(str::to_owned));
        emit(reply)?;
    }
    Ok(())
}
