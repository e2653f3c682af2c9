//! Inputs and latents as safetensors.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::{ModuleStore, SafetensorsStore};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::family::Family;
use super::{DiffusionPrompt, DiffusionRequest, DiffusionSettings};
use crate::Error;
use crate::error::caught;

pub(super) const LATENTS: &str = "latents";

/// One of the matrices that the text encoders give the transformer.
#[derive(Clone, Copy)]
pub(super) struct Embedding {
    /// As diffusers' pipeline calls its argument.
    pub name: &'static str,
    /// `None` if it has a row for each token.
    pub rows: Option<usize>,
    pub width: usize,
}

impl Embedding {
    /// Those of the prompt, and of the negative one if it is used.
    pub fn of_prompts(is_guided: bool, width: usize) -> Vec<Self> {
        let names = ["prompt_embeds", "negative_prompt_embeds"].into_iter();
        names
            .take(1 + usize::from(is_guided))
            .map(|name| Self { name, rows: None, width })
            .collect()
    }
}

/// Where each of the embeddings comes from.
pub(super) enum Conditioning {
    Tokens(Vec<Vec<u32>>),
    Embeddings(Vec<TensorData>),
    /// Noise of these shapes.
    Random(Vec<[usize; 2]>),
}

/// A request that has been checked, with its files read.
pub(super) struct Inputs {
    pub settings: DiffusionSettings,
    pub noise_shape: Vec<usize>,
    /// The starting noise, if a file gives it.
    pub noise: Option<TensorData>,
    pub conditioning: Conditioning,
}

impl Inputs {
    /// A prompt of text is left for the caller to turn into tokens.
    pub fn read(request: &DiffusionRequest, family: &dyn Family) -> Result<Self> {
        let settings = request.settings(family.defaults())?;
        let (noise_shape, wanted) = (family.noise_shape(&settings)?, family.embeddings(&settings));
        let mut noise = request.noise.as_deref().map(|path| required(path, LATENTS)).transpose()?;
        let shape = |it: &Embedding| [it.rows.unwrap_or(settings.text_tokens), it.width];
        let mut conditioning = Conditioning::Random(wanted.iter().map(shape).collect());
        if let DiffusionPrompt::Embeddings(path) = &request.prompt {
            let matrix = |&Embedding { name, rows, width }| {
                let data = required(path, name)?;
                let own_rows = data.shape.iter().nth_back(1).map_or(1, |&it| it.max(1));
                shaped(data, name, &[rows.unwrap_or(own_rows), width])
            };
            conditioning =
                Conditioning::Embeddings(wanted.iter().map(matrix).collect::<Result<_>>()?);
            noise = noise.map_or_else(|| read(path, LATENTS), |it| Ok(Some(it)))?;
        }
        let noise = noise.map(|data| shaped(data, LATENTS, &noise_shape)).transpose()?;
        Ok(Self { settings, noise_shape, noise, conditioning })
    }
}

/// In f32. Returns `None` if the file has no such tensor.
pub(super) fn read(path: &Path, name: &str) -> Result<Option<TensorData>> {
    let mut store = SafetensorsStore::from_file(path);
    let found = store.get_snapshot(name);
    let found = found.map_err(|cause| anyhow!("cannot read {}: {cause}", path.display()))?;
    let Some(stored) = found else { return Ok(None) };
    ensure!(stored.dtype.is_float(), "`{name}` is {:?}, but should be floats", stored.dtype);
    let data = stored.to_data().map_err(|cause| anyhow!("cannot read `{name}`: {cause}"))?;
    Ok(Some(data.convert_dtype(DType::F32)))
}

fn required(path: &Path, name: &str) -> Result<TensorData> {
    read(path, name)?.with_context(|| format!("{} has no `{name}`", path.display()))
}

/// Outer axes of length one, such as a batch's, may come and go.
fn shaped(data: TensorData, name: &str, shape: &[usize]) -> Result<TensorData> {
    let inner = |shape: &[usize]| Vec::from_iter(shape.iter().copied().skip_while(|&it| it == 1));
    ensure!(
        inner(&data.shape) == inner(shape),
        "`{name}` has shape {}, but should be {shape:?}, alone or as a batch of one",
        data.shape
    );
    Ok(TensorData { shape: shape.to_vec().into(), ..data })
}

pub(super) fn read_in_f32<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> Result<TensorData> {
    Ok(tensor.cast(DType::F32).try_into_data()?)
}

/// `subject` is for the error, as in "picture has".
pub(super) fn check_finite(subject: &str, values: &[f32]) -> Result<()> {
    ensure!(
        values.iter().fold(true, |all, value| all & value.is_finite()),
        "the {subject} values that are not finite. Check the weights and the inputs, and if \
         `RunOptions::precision` is f16, use bf16 or f32"
    );
    Ok(())
}

/// A picture or a video before its decoding, scaled and shifted as the VAE's decoder takes it.
#[derive(Clone, Debug)]
pub struct Latents(pub(super) TensorData);

impl Latents {
    /// Reads what [`to_safetensors`](Self::to_safetensors) gave.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        caught(|| required(path.as_ref(), LATENTS).map(Self))
    }

    /// `[1, channels, rows, columns]`, or for a video `[1, channels, frames, rows, columns]`.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// In row-major order.
    pub fn values(&self) -> &[f32] {
        self.0.as_slice().expect("they were read as f32")
    }

    /// Fails unless they have so many axes and channels.
    pub(super) fn dims<const D: usize>(&self, channels: usize) -> Result<[usize; D]> {
        let dims = <[usize; D]>::try_from(self.shape()).ok();
        dims.filter(|it| it[..2] == [1, channels] && !it.contains(&0)).with_context(|| {
            let shape = self.shape();
            format!("latents of {shape:?} do not fit this decoder, which takes {D} axes that begin with [1, {channels}]")
        })
    }

    /// A safetensors file that has them as `latents`.
    pub fn to_safetensors(&self) -> Vec<u8> {
        let data = TensorView::new(Dtype::F32, self.shape().to_vec(), self.0.as_bytes());
        let file = data.and_then(|data| safetensors::serialize([(LATENTS, data)], None));
        file.expect("the shape is that of the values")
    }
}
