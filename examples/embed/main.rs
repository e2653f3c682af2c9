//! Compares images with DINOv2. The model is the `burn_dino` crate's, unchanged.

mod pixels;
mod weights;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::linalg::vector_normalize;
use burn::tensor::quantization::{QuantLevel, QuantScheme, QuantValue};
use burn::tensor::{DType, IntDType, set_default_dtypes};
use burn_dino::model::dino::DinoVisionTransformerConfig;
use burn_offload::{
    Kernels, MemorySize, ModelOptions, Offload, OffloadBackend, OffloadConfig, StorageFormat,
};
use burn_offload_hub::{Files, consistently};
use clap::Parser;
use serde_json::json;

/// Embeds images with DINOv2, whose weights stream through a budget, and says how alike they are.
#[derive(Parser)]
struct Args {
    /// PNG or JPEG files
    #[arg(required = true)]
    images: Vec<PathBuf>,
    /// A small DINOv2 in transformers' layout: its id on the Hugging Face hub, or a folder
    #[arg(long, default_value = "facebook/dinov2-small")]
    model: String,
    /// Device memory for weights, which are 84 MiB in f32
    #[arg(long, value_name = "SIZE", default_value = "12MiB")]
    budget: MemorySize,
    /// Where to compute
    #[arg(long, default_value = "auto", value_parser = ["auto", "cpu", "cuda"])]
    backend: String,
    /// The type of weights and activations
    #[arg(long, default_value = "f32", value_parser = ["f32", "bf16", "f16"])]
    dtype: String,
    /// native, lossless, fp8-e4m3, fp8-e5m2, fp8-scaled, int8 or int4
    #[arg(long, default_value = "native", value_parser = storage)]
    storage: StorageFormat,
    /// auto, burn, own or ampere
    #[arg(long, default_value = "auto", value_parser = |it: &str| serde_json::from_value::<Kernels>(it.into()))]
    kernels: Kernels,
    /// Print one JSON object with the embeddings and the report
    #[arg(long)]
    json: bool,
}

fn storage(name: &str) -> serde_json::Result<StorageFormat> {
    let quantized = |value, block| {
        let scheme = QuantScheme::default().with_value(value);
        Ok(StorageFormat::Quantized(scheme.with_level(QuantLevel::block([block]))))
    };
    match name {
        "int8" => quantized(QuantValue::Q8S, 64),
        "int4" => quantized(QuantValue::Q4S, 32),
        _ => serde_json::from_value(name.replace('-', "_").into()),
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    #[cfg(feature = "cuda")]
    if args.backend != "cpu" {
        // Without a driver or a card this is an error, where the backend itself would panic.
        match Offload::<burn_cuda::Cuda>::new(&Default::default(), OffloadConfig::new()) {
            Ok(_) => return args.run::<burn_cuda::Cuda>(&Default::default()),
            Err(cause) => eprintln!("No usable GPU: {cause}"),
        }
    }
    anyhow::ensure!(args.backend != "cuda", "there is no GPU to run on; pass `--backend cpu`");
    args.run::<burn_flex::Flex>(&Default::default())
}

impl Args {
    fn run<B: Backend>(&self, device: &B::Device) -> Result<()> {
        let images: Vec<_> =
            self.images.iter().map(|it| pixels::read(it)).collect::<Result<_>>()?;
        let dtype = match &*self.dtype {
            "bf16" => DType::BF16,
            "f16" => DType::F16,
            _ => DType::F32,
        };
        set_default_dtypes::<B>(device, dtype, IntDType::I32)?;
        OffloadBackend::<B>::set_kernels(device, self.kernels);
        let offload =
            Offload::<B>::new(device, OffloadConfig::new().with_weight_budget(self.budget))?;
        let options = ModelOptions::new().with_name(&self.model).with_storage(self.storage);

        let mut config = DinoVisionTransformerConfig::vits(None, None);
        // As transformers resizes the position table.
        config.positional_encoding_interpolate.align_corners = false;
        let files = Files::open(&self.model, &Default::default())?;
        let path = consistently(|| files.path("model.safetensors"))?;
        let model = offload
            .with_options(options)
            .load_with(config.init::<OffloadBackend<B>>(device), |model| {
                weights::fill(model, &path, dtype)
            })?;

        let embed = |image| model.forward(Tensor::from_data(image, device), None).x_norm_clstoken;
        let embeddings = Tensor::cat(images.into_iter().map(embed).collect(), 0).cast(DType::F32);
        let is_finite = embeddings.clone().try_into_data()?.iter::<f32>().all(f32::is_finite);
        anyhow::ensure!(
            is_finite,
            "the embeddings are not finite. Check the weights, and if `--dtype` is f16, use bf16"
        );
        let mut out = io::stdout();
        if self.json {
            let embeddings = rows(embeddings);
            return Ok(writeln!(
                out,
                "{}",
                json!({ "embeddings": embeddings, "report": offload.report() })
            )?);
        }
        let units = vector_normalize(embeddings, 2, 1, 1e-12);
        let cosines = (units.clone().unsqueeze_dim::<3>(1) * units.unsqueeze()).sum_dim(2);
        for (row, path) in rows(cosines.squeeze_dim(2)).iter().zip(&self.images) {
            let cells: Vec<_> = row.iter().map(|cosine| format!("{cosine:6.3}")).collect();
            writeln!(out, "{}  {}", cells.join(" "), path.display())?;
        }
        Ok(writeln!(out, "\n{}", offload.report())?)
    }
}

fn rows<B: Backend>(matrix: Tensor<B, 2>) -> Vec<Vec<f32>> {
    let ([_, width], values) = (matrix.dims(), Vec::from_iter(matrix.into_data().iter()));
    values.chunks(width).map(<[f32]>::to_vec).collect()
}
