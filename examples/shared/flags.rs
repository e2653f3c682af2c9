//! The values of flags that the examples have in common.

use std::path::{Path, PathBuf};

use burn::tensor::DType;
use burn::tensor::quantization::{QuantLevel, QuantScheme, QuantValue};
use burn_offload::{Kernels, ModelOptions, StorageFormat};
use clap::{Args, ValueEnum};

#[derive(Args)]
#[allow(dead_code, reason = "`denoise` picks its type by the backend, and so has its own")]
pub struct Compute {
    /// Where to compute
    #[arg(long, value_enum, default_value_t = Processor::Auto)]
    pub backend: Processor,
    /// The type of weights and activations
    #[arg(long, value_enum, default_value_t = Precision::F32)]
    pub dtype: Precision,
    /// The format that weights rest and travel in
    #[arg(long, value_enum, default_value_t = Storage::Native)]
    pub storage: Storage,
    /// Whose CUDA kernels run attention, products, convolutions and layer norms in bf16 and f16
    #[arg(long, value_enum, default_value_t = KernelChoice::Auto)]
    pub kernels: KernelChoice,
}

#[derive(Args)]
#[allow(dead_code, reason = "`embed` loads with code of its own")]
pub struct AllowUnused {
    /// Let the checkpoint's tensors that match go unused, such as a bias that the config leaves out
    #[arg(long = "allow-unused", value_name = "PATTERN")]
    pub patterns: Vec<String>,
}

impl AllowUnused {
    #[allow(dead_code, reason = "only `generate` has a single model and its checkpoint")]
    pub fn options(&self) -> ModelOptions {
        self.patterns.iter().fold(ModelOptions::new(), ModelOptions::allow_unused)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Processor {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Precision {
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
pub enum Storage {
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

#[derive(Clone, Copy, ValueEnum)]
pub enum KernelChoice {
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

#[derive(Args)]
#[allow(dead_code, reason = "`embed` takes no adapters")]
pub struct Loras {
    /// A LoRA file or folder, with a strength that is 1 by default. May be given more than once
    #[arg(long = "lora", value_name = "PATH[:STRENGTH]", value_parser = lora)]
    pub loras: Vec<(PathBuf, f64)>,
}

/// A path may have colons of its own.
fn lora(text: &str) -> Result<(PathBuf, f64), String> {
    let Some((path, strength)) = text.rsplit_once(':').filter(|_| !Path::new(text).exists()) else {
        return Ok((text.into(), 1.0));
    };
    let strength = strength.parse().ok().filter(|it: &f64| it.is_finite());
    let unreadable = "there is no such file, and what follows its last colon is no finite number";
    Ok((path.into(), strength.ok_or(unreadable)?))
}
