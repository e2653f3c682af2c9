//! Runs FLUX.1's denoising loop with weights that stream through a small budget.

mod folder;
mod job;
#[path = "../shared/mod.rs"]
mod shared;
mod tensors;

use std::path::PathBuf;
use std::process::ExitCode;

use burn_offload::MemorySize;
use clap::Parser;

use job::Job;
use shared::{AllowUnused, KernelChoice, Precision, Processor, Storage};

/// Turns noise into the latents of an image with FLUX.1, whose weights stream through a budget.
#[derive(Parser)]
struct Args {
    /// A diffusers pipeline's folder, or its `transformer` [default: seeded random weights]
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
    /// Safetensors with `prompt_embeds` and `pooled_prompt_embeds` [default: seeded random ones]
    #[arg(long, value_name = "FILE")]
    embeddings: Option<PathBuf>,
    /// Where to write `latents`, as safetensors, ready for the decoder
    #[arg(long, value_name = "FILE", default_value = "latents.safetensors")]
    output: PathBuf,
    /// In pixels, a multiple of 16
    #[arg(long, default_value_t = 576, value_parser = side)]
    height: usize,
    /// In pixels, a multiple of 16
    #[arg(long, default_value_t = 1024, value_parser = side)]
    width: usize,
    /// Steps of Euler's method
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
    /// The format that weights rest and travel in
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
    /// Whose CUDA kernels run attention, products and layer norms in bf16 and f16
    #[arg(long, value_enum, default_value_t = KernelChoice::Auto)]
    kernels: KernelChoice,
    /// Print one JSON object with the steps' times and the report
    #[arg(long)]
    json: bool,
    /// Write a timeline of copies, compute and stalls, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

fn side(text: &str) -> Result<usize, &'static str> {
    let pixels =
        text.parse().ok().filter(|it: &usize| *it > 0 && it.is_multiple_of(job::PATCH_PIXELS));
    pixels.ok_or("it must be a positive multiple of 16")
}

fn main() -> ExitCode {
    burn_offload_support::exit_with(|| {
        let args = Args::parse();
        let is_on_gpu = shared::picks_gpu(args.backend)?;
        shared::run(&Job::open(args, is_on_gpu)?, is_on_gpu)
    })
}
