//! Draws a picture from a prompt with FLUX.1, whose four models stream through one budget.

mod adapters;
mod configs;
mod folder;
mod job;
mod models;
mod outputs;
mod picture;
#[path = "../shared/mod.rs"]
mod shared;
mod single_file;
mod stages;
mod tensors;
mod tokens;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use burn_offload::MemorySize;
use clap::Parser;
use clap::builder::RangedU64ValueParser;

use job::Job;
use outputs::Format;
use shared::{AllowUnused, KernelChoice, Loras, Precision, Processor, Storage};

/// Draws a picture from a prompt with FLUX.1, whose weights stream through a budget.
#[derive(Parser)]
struct Args {
    /// A diffusers pipeline: its id on the Hugging Face hub, its folder, or its `transformer`
    /// [default: seeded random weights]
    #[arg(long)]
    model: Option<PathBuf>,
    /// The transformer as one safetensors or GGUF file, in place of the pipeline's own
    #[arg(long, value_name = "FILE")]
    transformer: Option<PathBuf>,
    #[command(flatten)]
    adapters: Loras,
    /// What to draw
    #[arg(long, requires = "model", conflicts_with = "embeddings", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The length that T5's prompt is padded or cut to
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u16).range(2..=512))]
    text_tokens: u16,
    /// Safetensors with `prompt_embeds` and `pooled_prompt_embeds`, in place of a prompt
    /// [default: seeded random ones]
    #[arg(long, value_name = "FILE")]
    embeddings: Option<PathBuf>,
    /// Safetensors with the starting noise, packed, as `latents` [default: from the seed]
    #[arg(long, value_name = "FILE")]
    latents: Option<PathBuf>,
    /// A `.png` or a `.jpg` gets the picture, and a `.safetensors` the decoder's `latents` [default:
    /// picture.png or the next free name with a prompt, otherwise latents.safetensors]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How many seeds to draw, from `--seed` up. Each file then has its seed in its name
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    count: u16,
    /// In pixels. For FLUX.1, a multiple of 16
    #[arg(long, default_value_t = 576, value_parser = side())]
    height: usize,
    /// In pixels. For FLUX.1, a multiple of 16
    #[arg(long, default_value_t = 1024, value_parser = side())]
    width: usize,
    /// Steps of Euler's method. FLUX.1-schnell needs only 4
    #[arg(long, default_value_t = 28, value_parser = clap::value_parser!(u16).range(1..))]
    steps: u16,
    /// How closely to follow the prompt. FLUX.1-schnell ignores it
    #[arg(long, default_value_t = 3.5)]
    guidance: f32,
    /// For the noise, and whatever else is random
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Device memory for weights, such as 4GiB or 50% [default: what activations leave]
    #[arg(long, value_name = "SIZE")]
    budget: Option<MemorySize>,
    /// Host memory for weights; the rest is read from disk [default: by what is available]
    #[arg(long, value_name = "SIZE")]
    host_budget: Option<MemorySize>,
    /// The format that the transformer's weights rest and travel in
    #[arg(long, value_enum, default_value_t = Storage::Native)]
    storage: Storage,
    #[command(flatten)]
    allow_unused: AllowUnused,
    /// Where to compute
    #[arg(long, value_enum, default_value_t = Processor::Auto)]
    backend: Processor,
    /// The type of weights and activations [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long, value_enum)]
    dtype: Option<Precision>,
    /// Whose CUDA kernels run attention, products, convolutions and layer norms in bf16 and f16
    #[arg(long, value_enum, default_value_t = KernelChoice::Auto)]
    kernels: KernelChoice,
    /// Print one JSON object with the times of the stages and the steps, and the report
    #[arg(long)]
    json: bool,
    /// Write a timeline of copies, compute and stalls, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

impl Args {
    fn output(&self) -> &Path {
        let usual = if self.prompt.is_some() { "picture.png" } else { "latents.safetensors" };
        self.output.as_deref().unwrap_or(usual.as_ref())
    }

    /// Whether the output is a picture.
    fn draws(&self) -> bool {
        Format::of(self.output()).is_ok_and(|it| it != Format::Latents)
    }
}

fn side() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=16_384)
}

fn main() -> ExitCode {
    burn_offload_support::exit_with(|| {
        let args = Args::parse();
        let is_on_gpu = shared::picks_gpu(args.backend)?;
        shared::run(&Job::open(args, is_on_gpu)?, is_on_gpu)
    })
}
