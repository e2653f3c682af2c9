//! Generates text with a Llama-architecture model whose weights stream through a small budget.

mod checkpoint;
mod files;
mod hub;
mod job;
#[path = "../models/mod.rs"]
pub mod models;
mod perplexity;
mod text;

use std::path::PathBuf;
use std::process::ExitCode;
use std::{io, panic};

use anyhow::Result;
use burn::tensor::DType;
use burn::tensor::quantization::{QuantLevel, QuantScheme, QuantValue};
use burn_flex::Flex;
use burn_offload::{MemorySize, StorageFormat};
use clap::{Parser, ValueEnum};

use job::Job;

/// Generates text, greedily, with a model whose weights stream through a small memory budget.
#[derive(Parser)]
struct Args {
    /// A Llama-architecture model: its id on the Hugging Face hub, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// What to ask
    #[arg(long, default_value = "Why is the sky blue?", allow_hyphen_values = true)]
    prompt: String,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Stop after this many tokens
    #[arg(long, default_value_t = 64)]
    max_tokens: usize,
    /// Device memory for weights, such as 200MiB, 4g or 50% [default: a third of the model]
    #[arg(long, value_name = "SIZE")]
    budget: Option<MemorySize>,
    /// Host memory for weights; the rest is read from disk [default: by what is available]
    #[arg(long, value_name = "SIZE")]
    host_budget: Option<MemorySize>,
    /// Where to compute
    #[arg(long, value_enum, default_value_t = Backend::Auto)]
    backend: Backend,
    /// The type of weights and activations
    #[arg(long, value_enum, default_value_t = Precision::F32)]
    dtype: Precision,
    /// The format that weights rest and travel in
    #[arg(long, value_enum, default_value_t = Storage::Native)]
    storage: Storage,
    /// Score this text, and generate none
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "raw", "max_tokens"])]
    perplexity: Option<PathBuf>,
    /// Load the whole model on the plain backend
    #[arg(long)]
    no_offload: bool,
    /// Print one JSON object with the tokens, the text and the report
    #[arg(long)]
    json: bool,
    /// Write a timeline of copies, compute and stalls, which Perfetto opens
    #[arg(long, value_name = "FILE", conflicts_with = "no_offload")]
    trace: Option<PathBuf>,
    /// Print the model's sizes and where its weights would go, and load none
    #[arg(long, conflicts_with_all = ["no_offload", "trace"])]
    dry_run: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Backend {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    Bf16,
    F16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Bf16 => Self::BF16,
            Precision::F16 => Self::F16,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Storage {
    Native,
    Lossless,
    Fp8E4m3,
    Fp8E5m2,
    Fp8Scaled,
    Int8,
    Int4,
}

impl From<Storage> for StorageFormat {
    fn from(storage: Storage) -> Self {
        let quantized = |value, block| {
            Self::Quantized(
                QuantScheme::default().with_value(value).with_level(QuantLevel::block([block])),
            )
        };
        match storage {
            Storage::Native => Self::Native,
            Storage::Lossless => Self::Lossless,
            Storage::Fp8E4m3 => Self::Fp8E4m3,
            Storage::Fp8E5m2 => Self::Fp8E5m2,
            Storage::Fp8Scaled => Self::Fp8Scaled,
            Storage::Int8 => quantized(QuantValue::Q8S, 64),
            Storage::Int4 => quantized(QuantValue::Q4S, 32),
        }
    }
}

fn main() -> ExitCode {
    // An op can only panic, as it does if the checkpoint changes under it. Its message is enough.
    if std::env::var_os("RUST_BACKTRACE").is_none_or(|it| it == "0") {
        panic::set_hook(Box::new(|panic| {
            eprintln!("error: {}", panic.payload_as_str().unwrap_or("a panic"))
        }));
    }
    let Ok(outcome) = panic::catch_unwind(|| run(Args::parse())) else { return ExitCode::FAILURE };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(args: Args) -> Result<()> {
    anyhow::ensure!(
        !args.no_offload || args.storage == Storage::Native,
        "`--storage` needs the offloader. Drop `--no-offload`; a `--budget` that the model fits in keeps it on the device"
    );
    if args.backend != Backend::Cpu {
        match cuda::check() {
            Ok(()) => return cuda::run(&Job::open(args)?),
            Err(cause) if args.backend == Backend::Cuda => {
                anyhow::bail!("no usable GPU: {cause}. Pass `--backend cpu`");
            }
            Err(cause) => eprintln!("No usable GPU ({cause}), so this runs on the CPU."),
        }
    }
    Job::open(args)?.run::<Flex>(&Default::default())
}

#[cfg(feature = "cuda")]
mod cuda {
    use burn_cuda::Cuda;
    use burn_offload::{Offload, OffloadConfig};
    use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

    pub fn check() -> anyhow::Result<()> {
        // CubeCL keeps its tuning between runs, but its compiled kernels only when asked to.
        let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
        config.compilation.cache.get_or_insert_default();
        CubeClRuntimeConfig::set(config);

        // Without a driver or a card this is an error, where the backend itself would panic.
        Offload::<Cuda>::new(&Default::default(), OffloadConfig::new())?;
        Ok(())
    }

    pub fn run(job: &super::Job) -> anyhow::Result<()> {
        eprintln!("Using CUDA. A first run spends some minutes compiling and tuning kernels.");
        job.run::<Cuda>(&Default::default())
    }
}

#[cfg(not(feature = "cuda"))]
mod cuda {
    pub fn check() -> anyhow::Result<()> {
        anyhow::bail!("built without the `cuda` feature")
    }

    pub fn run(_: &super::Job) -> anyhow::Result<()> {
        check()
    }
}
