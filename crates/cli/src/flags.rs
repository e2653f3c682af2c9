//! The flags that the commands have in common.

use std::path::{Path, PathBuf};

use burn_offload_pipelines::{
    Kernels, Lora, MemorySize, Precision, Processor, RunOptions, StorageFormat,
};
use burn_std::quantization::{QuantLevel, QuantScheme, QuantValue};
use clap::{Args, ValueEnum};

/// Those that bear on a model's size, and so on `inspect` too.
#[derive(Args)]
pub struct ModelFlags {
    /// The model's branch, tag or commit on the hub [default: main]
    #[arg(long)]
    pub revision: Option<String>,
    /// Where to compute
    #[arg(long, value_enum, default_value_t = Backend::Auto)]
    backend: Backend,
    /// The type of weights and activations [default: bf16 on CUDA, f16 on an older card, otherwise f32]
    #[arg(long, value_enum)]
    dtype: Option<Dtype>,
    /// Let the checkpoint's tensors that match go unused, such as a bias that the config leaves out
    #[arg(long, value_name = "PATTERN")]
    allow_unused: Vec<String>,
}

#[derive(Args)]
pub struct RunFlags {
    /// A LoRA file or folder, with a strength that is 1 by default. May be given more than once
    #[arg(long = "lora", value_name = "PATH[:STRENGTH]", value_parser = lora)]
    pub loras: Vec<Lora>,
    #[command(flatten, next_help_heading = "Hardware and files")]
    pub of_model: ModelFlags,
    /// Device memory for weights, such as 200MiB, 4g or 50% [default: what activations leave on a
    /// GPU, and what RAM allows on the CPU]
    #[arg(long, value_name = "SIZE", help_heading = "Hardware and files")]
    budget: Option<MemorySize>,
    /// Host memory for weights; the rest is read from disk [default: by what is available]
    #[arg(long, value_name = "SIZE", help_heading = "Hardware and files")]
    host_budget: Option<MemorySize>,
    /// The format that the largest model's weights rest and travel in
    #[arg(long, value_enum, default_value_t = Storage::Native, help_heading = "Hardware and files")]
    pub storage: Storage,
    /// Whose kernels run: this program's where it has one, or Burn's
    #[arg(long, value_enum, default_value_t = KernelChoice::Auto, help_heading = "Hardware and files")]
    kernels: KernelChoice,
    /// Print the result as one JSON object, with the report
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Also say on stderr where the weights were, what moved, and what limits the speed
    #[arg(long, help_heading = "Output")]
    pub report: bool,
    /// Write a timeline of copies, compute and stalls, which Perfetto opens
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub trace: Option<PathBuf>,
}

impl ModelFlags {
    pub fn options(&self) -> RunOptions {
        let mut options = RunOptions::default();
        options.processor = match self.backend {
            Backend::Auto => Processor::Auto,
            Backend::Cpu => Processor::Cpu,
            Backend::Cuda => Processor::Cuda,
            Backend::Wgpu => Processor::Wgpu,
        };
        options.precision = self.dtype.map(|dtype| match dtype {
            Dtype::F32 => Precision::F32,
            Dtype::Bf16 => Precision::Bf16,
            Dtype::F16 => Precision::F16,
        });
        (options.revision, options.allow_unused) =
            (self.revision.clone(), self.allow_unused.clone());
        options
    }
}

impl RunFlags {
    pub fn options(&self) -> RunOptions {
        let mut options = self.of_model.options();
        (options.budget, options.host_budget) = (self.budget, self.host_budget);
        (options.storage, options.kernels) = (self.storage.into(), self.kernels.into());
        (options.loras, options.trace) = (self.loras.clone(), self.trace.is_some());
        options
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Auto,
    Cpu,
    Cuda,
    Wgpu,
}

#[derive(Clone, Copy, ValueEnum)]
enum Dtype {
    F32,
    Bf16,
    F16,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Storage {
    Native,
    Lossless,
    Bf16,
    F16,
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
            Storage::Bf16 => Self::Bf16,
            Storage::F16 => Self::F16,
            Storage::Fp8E4m3 => Self::Fp8E4m3,
            Storage::Fp8E5m2 => Self::Fp8E5m2,
            Storage::Fp8Scaled => Self::Fp8Scaled,
            Storage::Int8 => quantized(QuantValue::Q8S, 64),
            Storage::Int4 => quantized(QuantValue::Q4S, 32),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum KernelChoice {
    Auto,
    Burn,
    Own,
    Ampere,
}

impl From<KernelChoice> for Kernels {
    fn from(choice: KernelChoice) -> Self {
        match choice {
            KernelChoice::Auto => Self::Auto,
            KernelChoice::Burn => Self::Burn,
            KernelChoice::Own => Self::Own,
            KernelChoice::Ampere => Self::Ampere,
        }
    }
}

/// A path may have colons of its own.
pub fn lora(text: &str) -> Result<Lora, String> {
    let Some((path, strength)) = text.rsplit_once(':').filter(|_| !Path::new(text).exists()) else {
        return Ok(Lora { path: text.into(), strength: 1.0 });
    };
    let strength = strength.parse().ok().filter(|it: &f64| it.is_finite());
    let unreadable = "there is no such file, and what follows its last colon is no finite number";
    Ok(Lora { path: path.into(), strength: strength.ok_or(unreadable)? })
}
