//! Inputs and latents as safetensors.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::{ModuleStore, SafetensorsStore};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::folder::{Configs, Tokens};
use super::{ImagePrompt, ImageRequest};

/// The tensors of a request, for one image.
pub(super) struct Inputs {
    /// The image's rows and columns of tokens.
    pub patches: [usize; 2],
    pub tokens: Option<Tokens>,
    /// `prompt_embeds` and `pooled_prompt_embeds`.
    pub embeddings: Option<[TensorData; 2]>,
    /// The starting noise, if a file gives it.
    pub latents: Option<TensorData>,
}

impl Inputs {
    /// Reads the request's files, under the names that `FluxPipeline` has for its arguments.
    pub fn read(request: &ImageRequest, configs: &Configs) -> Result<Self> {
        let (config, patches) = (&configs.flux, configs.patches(request)?);
        let required = |path: &Path, name, rows, width| {
            let found = read(path, name, rows, width)?;
            found.with_context(|| format!("{} has no `{name}`", path.display()))
        };
        let mut inputs = Self { patches, tokens: None, embeddings: None, latents: None };
        let (tokens, channels) = (Some(patches[0] * patches[1]), config.in_channels);
        if let Some(path) = &request.noise {
            inputs.latents = Some(required(path, "latents", tokens, channels)?);
        }
        if let ImagePrompt::Embeddings(path) = &request.prompt {
            inputs.embeddings = Some([
                required(path, "prompt_embeds", None, config.joint_attention_dim)?,
                required(path, "pooled_prompt_embeds", Some(1), config.pooled_projection_dim)?,
            ]);
            if inputs.latents.is_none() {
                inputs.latents = read(path, "latents", tokens, channels)?;
            }
        }
        Ok(inputs)
    }
}

pub(super) fn has_latents(path: &Path) -> Result<bool> {
    let keys = SafetensorsStore::from_file(path).keys();
    let keys = keys.map_err(|cause| anyhow!("cannot read {}: {cause}", path.display()))?;
    Ok(keys.iter().any(|key| key == "latents"))
}

/// As a matrix. Returns `None` if the file has no such tensor.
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
pub(super) fn finite<B: Backend, const D: usize>(
    subject: &str,
    tensor: Tensor<B, D>,
) -> Result<TensorData> {
    let data = tensor.cast(DType::F32).try_into_data()?;
    ensure!(
        data.iter::<f32>().all(f32::is_finite),
        "the {subject} values that are not finite. Check the weights and the inputs, and if \
         `RunOptions::precision` is f16, use bf16"
    );
    Ok(data)
}

/// A denoised image before its decoding, scaled and shifted as the VAE's decoder takes it.
#[derive(Clone, Debug)]
pub struct Latents(pub(super) TensorData);

impl Latents {
    /// `[1, channels, rows, columns]`.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// In row-major order.
    pub fn values(&self) -> &[f32] {
        self.0.as_slice().expect("they were read as f32")
    }

    /// A safetensors file that has them as `latents`.
    pub fn to_safetensors(&self) -> Vec<u8> {
        let data = TensorView::new(Dtype::F32, self.shape().to_vec(), self.0.as_bytes());
        let file = data.and_then(|data| safetensors::serialize([("latents", data)], None));
        file.expect("the shape is that of the values")
    }
}
