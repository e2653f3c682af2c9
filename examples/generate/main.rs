//! Generates text with a language model whose weights stream through a small budget.

mod checkpoint;
mod conversation;
mod gguf;
mod job;
mod names;
mod perplexity;
mod sampling;
#[path = "../shared/mod.rs"]
mod shared;
mod source;

use std::path::PathBuf;
use std::process::ExitCode;

use burn_offload::MemorySize;
use clap::{Parser, value_parser};

use job::Job;
use sampling::SamplingFlags;
use shared::{AllowUnused, Compute, Loras, Storage};

/// Generates text with a model whose weights stream through a small memory budget.
#[derive(Parser)]
struct Args {
    /// A Llama, Mistral, Mixtral, Qwen or Granite: its id on the Hugging Face hub, a folder, or a GGUF file
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// A small model with the same vocabulary, whose guesses let one pass give many tokens
    #[arg(long, value_name = "MODEL", conflicts_with_all = ["perplexity", "dry_run"])]
    draft: Option<String>,
    /// How many guesses each pass checks [default: by the measured times]
    #[arg(long, value_name = "N", requires = "draft", value_parser = value_parser!(u16).range(1..=1024))]
    draft_tokens: Option<u16>,
    /// What to ask [default: what is piped in, or else "Why is the sky blue?"]
    #[arg(long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Hold a conversation, with a turn for each line of the input. Any `--prompt` is the first
    #[arg(long, conflicts_with_all = ["raw", "perplexity"])]
    chat: bool,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Stop a reply after this many tokens [default: 64, or 1024 with --chat]
    #[arg(long)]
    max_tokens: Option<usize>,
    #[command(flatten)]
    sampling: SamplingFlags,
    /// Device memory for weights, such as 200MiB, 4g or 50% [default: a third of the model, and the draft]
    #[arg(long, value_name = "SIZE")]
    budget: Option<MemorySize>,
    /// Host memory for weights; the rest is read from disk [default: by what is available]
    #[arg(long, value_name = "SIZE")]
    host_budget: Option<MemorySize>,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten)]
    allow_unused: AllowUnused,
    #[command(flatten)]
    adapters: Loras,
    /// Score this text, and generate none
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "raw", "max_tokens", "SamplingFlags"])]
    perplexity: Option<PathBuf>,
    /// Load the whole model on the plain backend
    #[arg(long, conflicts_with = "loras")]
    no_offload: bool,
    /// Print one JSON object, or one for each turn, with the tokens, the text and the report
    #[arg(long)]
    json: bool,
    /// Write a timeline of copies, compute and stalls, which Perfetto opens
    #[arg(long, value_name = "FILE", conflicts_with = "no_offload")]
    trace: Option<PathBuf>,
    /// Print the model's sizes and where its weights would go, and load none
    #[arg(long, conflicts_with_all = ["no_offload", "trace"])]
    dry_run: bool,
}

fn main() -> ExitCode {
    burn_offload_support::exit_with(|| {
        let args = Args::parse();
        anyhow::ensure!(
            !args.no_offload || args.compute.storage == Storage::Native,
            "`--storage` needs the offloader. Drop `--no-offload`; a `--budget` that the model \
             fits in keeps it on the device"
        );
        let is_on_gpu = shared::picks_gpu(args.compute.backend)?;
        shared::run(&Job::open(args)?, is_on_gpu)
    })
}
