//! Compares images with DINOv2. The model is the `burn_dino` crate's, unchanged.

mod pixels;
#[path = "../shared/mod.rs"]
mod shared;
mod weights;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::linalg::vector_normalize;
use burn::tensor::{DType, IntDType, set_default_dtypes};
use burn_dino::model::dino::DinoVisionTransformerConfig;
use burn_offload::{MemorySize, ModelOptions, Offload, OffloadBackend, OffloadConfig};
use burn_offload_support::Files;
use clap::Parser;
use serde_json::json;

use shared::{Compute, Task};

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
    #[command(flatten)]
    compute: Compute,
    /// Print one JSON object with the embeddings and the report
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    burn_offload_support::exit_with(|| {
        let args = Args::parse();
        shared::run(&args, shared::picks_gpu(args.compute.backend)?)
    })
}

impl Task for Args {
    fn run<B: Backend>(&self, device: &B::Device) -> Result<()> {
        let images: Vec<_> =
            self.images.iter().map(|it| pixels::read(it)).collect::<Result<_>>()?;
        set_default_dtypes::<B>(device, DType::from(self.compute.dtype), IntDType::I32)?;
        OffloadBackend::<B>::set_kernels(device, self.compute.kernels.into());
        let offload =
            Offload::<B>::new(device, OffloadConfig::new().with_weight_budget(self.budget))?;
        let options =
            ModelOptions::new().with_name(&self.model).with_storage(self.compute.storage.into());

        let mut config = DinoVisionTransformerConfig::vits(None, None);
        // As transformers resizes the position table.
        config.positional_encoding_interpolate.align_corners = false;
        let files = Files::open(&self.model)?;
        let path = files.consistently(|| files.path("model.safetensors"))?;
        let model = shared::with_progress_bar(offload.with_options(options))?
            .load_with(config.init::<OffloadBackend<B>>(device), |model| {
                weights::fill(model, &path, self.compute.dtype.into())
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
