//! The example's inputs and its output, as safetensors.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use burn::module::Param;
use burn::prelude::*;
use burn::tensor::{DType, Distribution};
use burn_offload_models::flux::FluxConfig;
use burn_store::{ModuleSnapshot, ModuleStore, SafetensorsStore};

const RANDOM_TEXT_TOKENS: usize = 512;

/// What `FluxPipeline` takes under the same names, for one image.
pub struct Inputs<B: Backend> {
    pub text: Tensor<B, 2>,
    pub pooled: Tensor<B, 2>,
    pub noise: Tensor<B, 2>,
}

impl<B: Backend> Inputs<B> {
    /// Without a file all are random, and the noise is if the file has no `latents`.
    pub fn new(
        path: Option<&Path>,
        config: &FluxConfig,
        image_tokens: usize,
        device: &B::Device,
    ) -> Result<Self> {
        let random =
            |shape: [usize; 2]| Tensor::random(shape, Distribution::Normal(0.0, 1.0), device);
        let noise = random([image_tokens, config.in_channels]);
        let Some(path) = path else {
            let text = random([RANDOM_TEXT_TOKENS, config.joint_attention_dim]);
            return Ok(Self { text, pooled: random([1, config.pooled_projection_dim]), noise });
        };

        let mut store = SafetensorsStore::from_file(path);
        let found = store
            .get_all_snapshots()
            .map_err(|cause| anyhow!("cannot read {}: {cause}", path.display()))?;
        let read = |name: &str, rows: Option<usize>, width: usize| {
            let stored =
                found.get(name).with_context(|| format!("{} has no `{name}`", path.display()))?;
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
            let data =
                stored.to_data().map_err(|cause| anyhow!("cannot read `{name}`: {cause}"))?;
            Ok(Tensor::from_data(TensorData { shape: [height, width].into(), ..data }, device))
        };
        Ok(Self {
            text: read("prompt_embeds", None, config.joint_attention_dim)?,
            pooled: read("pooled_prompt_embeds", Some(1), config.pooled_projection_dim)?,
            noise: match found.contains_key("latents") {
                true => read("latents", Some(image_tokens), config.in_channels)?,
                false => noise,
            },
        })
    }
}

pub fn write_latents<B: Backend>(latents: Tensor<B, 4>, path: &Path) -> Result<()> {
    #[derive(Module, Debug)]
    struct Output<B: Backend> {
        latents: Param<Tensor<B, 4>>,
    }

    let output = Output { latents: Param::from_tensor(latents.cast(DType::F32)) };
    let mut store = SafetensorsStore::from_file(path).overwrite(true);
    output
        .save_into(&mut store)
        .map_err(|cause| anyhow!("cannot write {}: {cause}", path.display()))
}
