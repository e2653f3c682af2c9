//! Prints a reply or a score, as text or as JSON.

use anyhow::Result;
use burn_offload_pipelines::{Event, Reply, StopReason, TextPipeline, TextRequest};
use serde_json::{Value, json};

use crate::flags::RunFlags;
use crate::terminal::{note, print, show_progress, show_reasoning};

/// Prints the reply as it comes. If it was sampled with a random seed, the request keeps that seed,
/// so that one seed repeats a whole conversation.
pub fn reply(
    pipeline: &mut TextPipeline,
    request: &mut TextRequest,
    flags: &RunFlags,
) -> Result<Reply> {
    let (mut printed, mut is_reasoning) = (Ok(()), false);
    let reply = pipeline.reply(request, |event| match event {
        Event::Reasoning(text) if !flags.json => {
            is_reasoning = true;
            show_reasoning(text);
        }
        Event::Text(text) if !flags.json && printed.is_ok() => {
            if std::mem::take(&mut is_reasoning) {
                note("\n");
            }
            printed = print(text).inspect_err(|_| request.cancel.cancel());
        }
        _ => show_progress(event),
    })?;
    if is_reasoning {
        note("");
    }
    printed?;
    match flags.json {
        true => print_json(serde_json::to_value(&reply)?, pipeline)?,
        false => print("\n")?,
    }
    note(summary(&reply, request.sampling.seed.is_none()));
    request.sampling.seed = request.sampling.seed.or(reply.seed);
    Ok(reply)
}

pub fn score(pipeline: &TextPipeline, text: &str, flags: &RunFlags) -> Result<()> {
    let score = pipeline.perplexity(text)?;
    match flags.json {
        true => print_json(serde_json::to_value(score)?, pipeline),
        false => Ok(print(format!(
            "The perplexity of {} tokens is {:.4}.\n",
            score.scored_tokens, score.perplexity
        ))?),
    }
}

/// One line, such as `Prompt: 36 tokens, 512.0 tokens/s. Reply: 80 tokens, 31.5 tokens/s.`
fn summary(reply: &Reply, shows_seed: bool) -> String {
    let part = |tokens: usize, timed: usize, seconds: f64| {
        let count = format!("{tokens} token{}", if tokens == 1 { "" } else { "s" });
        if timed == 0 { count } else { format!("{count}, {:.1} tokens/s", timed as f64 / seconds) }
    };
    let (read, written) = (reply.prompt_tokens.len() - reply.cached_tokens, reply.tokens.len());
    // The first token comes out of the prompt's own pass.
    let mut line = format!(
        "Prompt: {}. Reply: {}.",
        part(read, if written > 0 { read } else { 0 }, reply.prompt_seconds),
        part(written, written.saturating_sub(1), reply.reply_seconds)
    );
    line += match reply.stop_reason {
        StopReason::MaxTokens => " It reached its limit of tokens.",
        StopReason::ContextFull => " The model's context is full.",
        StopReason::Cancelled => " It was interrupted.",
        _ => "",
    };
    line.extend(
        reply.seed.filter(|_| shows_seed).map(|seed| format!(" Sampled with --seed {seed}.")),
    );
    line
}

fn print_json(mut result: Value, pipeline: &TextPipeline) -> Result<()> {
    result["report"] = match pipeline.report() {
        Some(report) => serde_json::to_value(report)?,
        None => {
            let bytes = pipeline.model_bytes();
            json!({
                "transport": "none", "model_bytes": bytes, "stored_bytes": bytes,
                "budget_bytes": null, "peak_weight_bytes": bytes, "streamed_bytes": 0,
            })
        }
    };
    Ok(print(format!("{result}\n"))?)
}
