//! A conversation, on the terminal or from the lines of a pipe.

use std::io::{self, IsTerminal};
use std::sync::Mutex;

use anyhow::{Context, Result};
use burn_offload_pipelines::{Cancel, Message, TextPipeline, TextPrompt};
use burn_offload_text::read_prompt_line;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use super::{Args, output};
use crate::terminal::{clear_progress, note};

/// What a shell gives for a program that Ctrl-C has ended.
const INTERRUPTED: i32 = 130;

/// Cancels the reply that is being written, if there is one.
static REPLY: Mutex<Option<Cancel>> = Mutex::new(None);

/// Replies to any `--prompt`, and then to each line of the input.
pub fn converse(pipeline: &mut TextPipeline, args: &Args) -> Result<()> {
    let mut editor = io::stdin().is_terminal().then(editor).transpose()?;
    // A second Ctrl-C ends the program, for a pass over the weights can take long.
    ctrlc::set_handler(|| match set_reply(None) {
        Some(reply) => reply.cancel(),
        None => std::process::exit(INTERRUPTED),
    })?;

    let (mut request, mut first) = (args.request(None), args.prompt.clone());
    let mut history = Vec::from_iter(args.system.iter().map(Message::system));
    while let Some(line) =
        first.take().map_or_else(|| read_line(editor.as_mut()), |it| Ok(Some(it)))?
    {
        if line.trim().is_empty() {
            continue;
        }
        request.prompt = TextPrompt::Messages([&history[..], &[Message::user(line)]].concat());
        let fitted = pipeline.drop_oldest_turns(&mut request);
        match fitted.and_then(|dropped| pipeline.model().check(&request).map(|()| dropped / 2)) {
            Ok(0) => {}
            Ok(1) => note("The context is full, so the oldest turn is dropped."),
            Ok(turns) => {
                note(format!("The context is full, so the {turns} oldest turns are dropped."))
            }
            Err(error) if editor.is_some() => {
                note(format!("That turn is left out: {error}."));
                continue;
            }
            Err(error) => return Err(error.into()),
        }

        request.cancel = Cancel::default();
        set_reply(Some(request.cancel.clone()));
        let reply = output::reply(pipeline, &mut request, &args.run)?;
        set_reply(None);
        if let TextPrompt::Messages(messages) = &request.prompt {
            history = [&messages[..], &[Message::assistant(reply.text)]].concat();
        }
    }
    Ok(())
}

/// Returns the one that was set before.
fn set_reply(reply: Option<Cancel>) -> Option<Cancel> {
    std::mem::replace(&mut REPLY.lock().expect("nothing panics under it"), reply)
}

fn editor() -> Result<DefaultEditor> {
    note("Ctrl-C stops a reply, and Ctrl-D ends the conversation.");
    // The editor writes to the terminal itself, so that stdout has only the replies.
    let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true);
    Ok(DefaultEditor::with_config(config.build())?)
}

/// Returns `None` at the end of the input.
fn read_line(editor: Option<&mut DefaultEditor>) -> Result<Option<String>> {
    clear_progress();
    let line = match editor.map(|it| it.readline("> ")) {
        None => read_prompt_line(io::stdin().lock()),
        Some(Err(ReadlineError::Eof)) => Ok(None),
        // As in a shell, Ctrl-C drops the line that is being typed.
        Some(Err(ReadlineError::Interrupted)) => Ok(Some(String::new())),
        Some(line) => line.map(Some).map_err(Into::into),
    };
    line.context("cannot read the input")
}
