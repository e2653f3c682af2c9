//! `burn-offload generate`

mod chat;
mod output;
mod sampling;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use burn_offload_pipelines::{Message, TextModel, TextOptions, TextPipeline, TextRequest};
use burn_offload_text::read_prompt;
use clap::value_parser;

use crate::flags::RunFlags;
use crate::inputs::Inputs;
use crate::terminal::{note, print, show_progress, warn_of_unread_input};
use sampling::SamplingFlags;

const DEFAULT_PROMPT: &str = "Why is the sky blue?";
const EXAMPLES: &str = "\
Examples:
  burn-offload generate --prompt 'Name three rivers.' --budget 100MiB
  burn-offload generate --model unsloth/Qwen3-8B-GGUF:Q4_K_M --chat --system 'Be brief.'
  burn-offload generate --model model.gguf --system 'Sum this up.' < notes.txt";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A Qwen, Gemma, gpt-oss, Llama, Mistral, Mixtral or Granite: a folder, a GGUF file, or on the
    /// Hugging Face hub owner/repo, owner/repo:Q4_K_M or owner/repo/file.gguf, each perhaps with @revision
    #[arg(long, short, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,
    /// What to ask [default: what is piped in, or else "Why is the sky blue?"]
    #[arg(long, short, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Instructions for the model, as its system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
    /// Hold a conversation, with a turn for each line of the input. Any --prompt is the first
    #[arg(long, conflicts_with = "raw")]
    chat: bool,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Have the model reason before it answers, where its chat template has a switch for that
    #[arg(long, conflicts_with_all = ["raw", "perplexity", "no_think"])]
    think: bool,
    /// Have it answer at once [default: as the template has it]
    #[arg(long, conflicts_with_all = ["raw", "perplexity"])]
    no_think: bool,
    /// Stop a reply after this many tokens [default: at its end]
    #[arg(long, short = 'n', value_name = "N")]
    max_tokens: Option<usize>,
    /// End a reply before this text. May be given more than once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// A small model with the same vocabulary, whose guesses let one pass give many tokens
    #[arg(long, value_name = "MODEL", conflicts_with_all = ["perplexity", "dry_run"])]
    draft: Option<PathBuf>,
    /// How many guesses each pass checks [default: by the measured times]
    #[arg(long, value_name = "N", requires = "draft", value_parser = value_parser!(u16).range(1..=1024))]
    draft_tokens: Option<u16>,
    /// The most tokens of a prompt or a scored text in one pass [default: by the model's size]
    #[arg(long, value_name = "N")]
    batch_size: Option<NonZeroUsize>,
    /// Score this text, and generate none
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "system", "chat", "raw", "max_tokens", "stop", "SamplingFlags"])]
    perplexity: Option<PathBuf>,
    /// Load the whole model on Burn's plain backend
    #[arg(long, conflicts_with_all = ["loras", "trace", "report"])]
    no_offload: bool,
    /// Print the model's sizes and where its weights would go, and load none
    #[arg(long, conflicts_with_all = ["no_offload", "trace"])]
    dry_run: bool,
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

pub fn run(args: Args) -> Result<()> {
    let mut options = TextOptions::new(&args.model);
    (options.draft, options.draft_tokens) =
        (args.draft.clone(), args.draft_tokens.map(usize::from));
    options.batch_size = args.batch_size;
    (options.resident, options.run) = (args.no_offload, args.run.options());
    if args.dry_run {
        let plan = options.dry_run()?;
        let text = if args.run.json { serde_json::to_string(&plan)? } else { plan.to_string() };
        return Ok(print(text + "\n")?);
    }
    args.check_trace(&[])?;

    let text = args.text()?;
    let model = TextModel::open(options, show_progress)?;
    ensure!(
        model.has_chat_template() || !args.chat,
        "the model has no chat template; drop --chat, or choose an instruct model"
    );
    let mut request = args.request(text.as_deref());
    if text.is_some() {
        model.check(&request)?;
    }
    let mut pipeline = model.load()?;
    args.check_trace(pipeline.files())?;

    match text {
        _ if args.chat => chat::converse(&mut pipeline, &args)?,
        Some(text) if args.perplexity.is_some() => output::score(&pipeline, &text, &args.run)?,
        _ => drop(output::reply(&mut pipeline, &mut request, &args.run)?),
    }
    args.finish(&pipeline)
}

impl Args {
    /// The prompt, or the text to score. A chat may start without one.
    fn text(&self) -> Result<Option<String>> {
        if let Some(path) = &self.perplexity {
            let text = File::open(path).map_err(Into::into).and_then(read_prompt);
            return text.map(Some).with_context(|| format!("cannot read {}", path.display()));
        }
        if self.prompt.is_some() || self.chat {
            return Ok(self.prompt.clone());
        }
        let mut piped = String::new();
        if !io::stdin().is_terminal() {
            piped = read_prompt(io::stdin()).context("cannot read the prompt from the input")?;
        }
        // As in a shell's `$(…)`, the last line break is no part of it.
        let piped = piped.trim_end_matches(['\r', '\n']);
        Ok(Some(if piped.is_empty() { DEFAULT_PROMPT } else { piped }.to_owned()))
    }

    fn request(&self, text: Option<&str>) -> TextRequest {
        let messages = self.system.iter().map(Message::system).chain(text.map(Message::user));
        let mut request = match self.raw || self.perplexity.is_some() {
            true => TextRequest::raw(text.unwrap_or_default()),
            false => TextRequest::chat(messages),
        };
        (request.max_tokens, request.stop) = (self.max_tokens, self.stop.clone());
        request.thinks = (self.think || self.no_think).then_some(self.think);
        request.sampling = self.sampling.options();
        request
    }

    /// It is better to hear of a bad path now than after the run.
    fn check_trace(&self, weights: &[PathBuf]) -> Result<()> {
        let Some(trace) = &self.run.trace else { return Ok(()) };
        let mut inputs = Inputs::default();
        weights.iter().for_each(|file| inputs.add_weights("--model", file));
        self.run.loras.iter().for_each(|lora| inputs.add("--lora", &lora.path));
        self.perplexity.iter().for_each(|path| inputs.add("--perplexity", path));
        inputs.check_output("--trace", trace)
    }

    fn finish(&self, pipeline: &TextPipeline) -> Result<()> {
        self.run.trace.iter().try_for_each(|path| pipeline.write_trace(path))?;
        self.run.report.then(|| pipeline.report()).flatten().into_iter().for_each(note);
        if self.prompt.is_some() && !self.chat {
            warn_of_unread_input("--prompt is given. Put the text there, or drop that flag");
        }
        Ok(())
    }
}
