//! Inputs and latents as safetensors.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use burn::module::Param;
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::{ModuleSnapshot, ModuleStore, SafetensorsStore};

use crate::Args;
use crate::folder::Pipeline;

/// What `FluxPipeline` takes under these names, for one image, where a file gives it.
pub struct Inputs {
    /// `prompt_embeds` and `pooled_prompt_embeds`.
    pub embeddings: Option<[TensorData; 2]>,
    pub latents: Option<TensorData>,
}

impl Inputs {
    pub fn read(args: &Args, pipeline: &Pipeline) -> Result<Self> {
        let (config, [rows, columns]) = (&pipeline.flux, pipeline.patches(args)?);
        let required = |path: &Path, name, rows, width| {
            let found = read(path, name, rows, width)?;
            found.with_context(|| format!("{} has no `{name}`", path.display()))
        };
        let mut inputs = Self { embeddings: None, latents: None };
        let (tokens, channels) = (Some(rows * columns), config.in_channels);
        if let Some(path) = &args.latents {
            inputs.latents = Some(required(path, "latents", tokens, channels)?);
        }
        if let Some(path) = &args.embeddings {
            inputs.embeddings = Some([
                required(path, "prompt_embeds", None, config.joint_attention_dim)?,
                required(path, "pooled_prompt_embeds", Some(1), config.pooled_projection_dim)?,
            ]);
            if inputs.latents.is_none() {
                inputs.latents = read(path, "latents", tokens, channels)?;
            }
        }
        ensure!(
            args.count == 1 || inputs.latents.is_none(),
            "a file gives the starting noise, so all of --count would be alike; drop one of the two"
        );
        Ok(inputs)
    }
}

/// As a matrix. Absent if the file has no such tensor.
fn read(path: &Path, name: &str, rows: Option<usize>, width: usize) -> Result<Option<TensorData>> {
    let mut store = SafetensorsStore::from_file(path);
    let found = store.get_snapshot(name);
    let found = found.map_err(|cause| anyhow!("cannot read {}: {cause}", path.display()))?;
    let Some(stored) = found else { return Ok(None) };
    let height = stored.shape.iter().nth_back(1).copied().unwrap_or(1);
    let fits = stored.dtype.is_float()
        && stored.shape.last() == Some(&width)
        && stored.shape.num_elements() == height * width;
    ensure!(
        fits && height > 0 && rows.is_none_or(|rows| rows == height),
        "`{name}` is {:?} of shape {}, but should be floats of [{}, {width}] for one image",
        stored.dtype,
        stored.shape,
        rows.map_or("tokens".to_owned(), |rows| rows.to_string())
    );
    let data = stored.to_data().map_err(|cause| anyhow!("cannot read `{name}`: {cause}"))?;
    Ok(Some(TensorData { shape: [height, width].into(), ..data }))
}

/// Reads a result in f32. `subject` is for the error, as in "picture has".
pub fn finite<B: Backend, const D: usize>(
    subject: &str,
    tensor: Tensor<B, D>,
) -> Result<TensorData> {
    let data = tensor.cast(DType::F32).try_into_data()?;
    ensure!(
        data.iter::<f32>().all(f32::is_finite),
        "the {subject} values that are not finite. Check the weights and the inputs, and if \
         `--dtype` is f16, use bf16"
    );
    Ok(data)
}

pub fn as_safetensors<B: Backend>(latents: Tensor<B, 4>) -> Result<Vec<u8>> {
    #[derive(Module, Debug)]
    struct Output<B: Backend> {
        latents: Param<Tensor<B, 4>>,
    }

    let mut store = SafetensorsStore::from_bytes(None);
    let saved =
        Output { latents: Param::from_tensor(latents.cast(DType::F32)) }.save_into(&mut store);
    saved
        .and_then(|()| store.get_bytes())
        .map_err(|cause| anyhow!("cannot save the latents: {cause}"))
}
