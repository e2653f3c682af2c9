//! Benchmarks on a CUDA card, in bf16. `docs/benchmarks.md` explains each.

mod blocks;
mod budgets;
mod decode;
#[cfg(target_os = "linux")]
mod disk;
mod experts;
mod flux;
mod formats;
mod kernels;
mod measure;
mod schedule;
mod stack;
mod table;
mod twin;
mod wan;

use anyhow::Result;
use burn::prelude::Backend;
use burn::tensor::bf16;
use burn_offload::{Kernels, MemorySize, Offload, OffloadBackend, OffloadConfig, StorageFormat};
use clap::{Parser, ValueEnum};

use measure::Card;

type Plain = burn_cuda::Cuda<bf16>;
type Unfused = burn_cubecl::CubeBackend<cubecl::cuda::CudaRuntime, bf16, i32, u8>;
type Offloaded = OffloadBackend<Plain>;

#[derive(Parser)]
struct Args {
    #[arg(value_enum, default_value = "stack")]
    benchmarks: Vec<Benchmark>,
    /// The stack's sequence lengths [default: 1024,4096,16384 for `stack`, otherwise 1024]
    #[arg(long, value_delimiter = ',')]
    tokens: Vec<usize>,
    /// [default: 432MiB for `stack`, `formats` and `disk`, 4GiB for `llama`, 3GiB for `experts`, 2GiB for `pipeline` and `wan`]
    #[arg(long)]
    budget: Option<MemorySize>,
    /// Interleaved repeats, of which the median counts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    repeats: u8,
    /// `auto`, `burn`, `own` or `ampere`
    #[arg(long, default_value = "auto", value_parser = |it: &str| serde_json::from_value::<Kernels>(it.into()))]
    kernels: Kernels,
    /// For `llama` and `flux`: as in a config, such as `lossless` or `fp8_e4m3`
    #[arg(long, default_value = "native", value_parser = |it: &str| serde_json::from_value::<StorageFormat>(it.into()))]
    storage: StorageFormat,
    /// For `experts` and `flux`: without Fusion
    #[arg(long)]
    unfused: bool,
    /// For `kernels`: where `benches/kernels.py` has put inputs, and wants their outputs
    #[arg(long, value_name = "FOLDER")]
    cases: Option<std::path::PathBuf>,
    /// Print a line of JSON for each table
    #[arg(long)]
    json: bool,
    /// Write the last offloaded run's timeline
    #[arg(long, value_name = "FILE")]
    trace: Option<std::path::PathBuf>,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    flux: flux::Case,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// The stack under a small budget, at several lengths
    Stack,
    /// The stack under budgets from a tenth of its size to all of it
    Curve,
    /// The stack in each storage format, against native bf16
    Formats,
    /// Expanding each of GGUF's block types
    Blocks,
    /// What the decorator costs launch-bound decoding
    Overhead,
    /// Decoding with a Llama-3-8B shape, on one thread and on four
    Llama,
    /// Decoding with a mixture of experts of OLMoE's shape
    Experts,
    /// An encoder, a loop and a decoder in one budget
    Pipeline,
    /// One case of FLUX.1-dev, for `benches/flux/compare.py`
    Flux,
    /// Wan 14B, for `benches/wan.py`
    Wan,
    /// This crate's kernels alone, for `benches/kernels.py`
    Kernels,
    /// No budget, on a card that is nearly full
    Crowded,
    /// The stack from a checkpoint, with and without a host budget
    #[cfg(target_os = "linux")]
    Disk,
}

impl Args {
    fn offload(&self, budget: Option<MemorySize>) -> Result<Offload<Plain>> {
        self.offload_on(budget)
    }

    fn offload_on<B: Backend>(&self, budget: Option<MemorySize>) -> Result<Offload<B>> {
        let config = OffloadConfig::new().with_trace(self.trace.is_some());
        let offload = Offload::new(&Default::default(), config)?;
        offload.set_weight_budget(budget)?;
        Ok(offload)
    }

    fn budget_or(&self, mebibytes: u64) -> MemorySize {
        self.budget.unwrap_or(MemorySize::bytes(mebibytes << 20))
    }

    fn length(&self) -> usize {
        self.tokens.first().copied().unwrap_or(1024)
    }

    fn write_trace<B: Backend>(&self, offload: &Offload<B>) -> Result<()> {
        Ok(self.trace.iter().try_for_each(|path| offload.write_trace(path))?)
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    // This is what says so if there is no GPU.
    args.offload(None)?;
    Offloaded::set_kernels(&Default::default(), args.kernels);

    let card = Card::open()?;
    for benchmark in &args.benchmarks {
        let table = match benchmark {
            Benchmark::Stack => stack::lengths(&args, &card),
            Benchmark::Curve => stack::curve(&args, &card),
            Benchmark::Formats => formats::compare(&args, &card),
            Benchmark::Blocks => blocks::expansion(&args),
            Benchmark::Flux => flux::case(&args, &card),
            Benchmark::Wan => wan::case(&args, &card),
            Benchmark::Kernels => kernels::speeds(&args),
            Benchmark::Overhead => decode::overhead(&args),
            Benchmark::Llama => decode::llama(&args, &card),
            Benchmark::Experts => experts::decode(&args, &card),
            Benchmark::Pipeline => budgets::pipeline(&args),
            Benchmark::Crowded => budgets::crowded(&args, &card),
            #[cfg(target_os = "linux")]
            Benchmark::Disk => disk::tiers(&args),
        }?;
        let name = benchmark.to_possible_value().expect("no benchmark is hidden");
        table.print(name.get_name(), &card.name()?, args.json);
        measure::free_pool()?;
    }
    Ok(())
}
