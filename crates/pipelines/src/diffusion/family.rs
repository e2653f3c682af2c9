//! The families of pipelines, and what each must tell the code that they share.

use anyhow::{Result, anyhow};
use burn::prelude::Backend;
use burn_offload::{Checkpoint, Mapping, OffloadBackend};
use burn_offload_hub::Files;
use burn_offload_models::flux::flux_mapping;
use burn_offload_models::wan::wan_mapping;
use burn_offload_models::z_image::z_image_mapping;

use super::components::{Component, Components};
use super::configs::Reader;
use super::stages::Models;
use super::tensors::Embedding;
use super::{DiffusionSettings, flux, wan, z_image};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Flux,
    ZImage,
    Wan,
}

impl Kind {
    const ALL: [Self; 3] = [Self::Flux, Self::ZImage, Self::Wan];

    /// diffusers' names for the pipeline and for its transformer.
    pub(super) fn classes(self) -> [&'static str; 2] {
        match self {
            Self::Flux => ["FluxPipeline", "FluxTransformer2DModel"],
            Self::ZImage => ["ZImagePipeline", "ZImageTransformer2DModel"],
            Self::Wan => ["WanPipeline", "WanTransformer3DModel"],
        }
    }

    pub fn of_class(class: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|it| it.classes().contains(&class)).ok_or_else(|| {
            let known = Self::ALL.map(|it| it.classes()[0]).join("`, `");
            anyhow!(
                "the pipeline `{class}` is not supported. Pictures and videos come from `{known}`"
            )
        })
    }

    /// By the names of a transformer's tensors, in either spelling.
    pub fn of_file(file: &Checkpoint) -> Option<Self> {
        let marks = |kind: &Self| match kind {
            Self::Flux => ["single_blocks.", "single_transformer_blocks."],
            Self::ZImage => ["x_pad_token", "cap_pad_token"],
            Self::Wan => ["time_projection.", "condition_embedder.time_proj."],
        };
        let has = |mark: &&str| file.keys().any(|key| key.contains(mark));
        Self::ALL.into_iter().find(|kind| marks(kind).iter().any(has))
    }

    /// To the names of its transformer here, for checkpoints and adapters.
    pub(super) fn mapping(self) -> Mapping {
        match self {
            Self::Flux => flux_mapping(),
            Self::ZImage => z_image_mapping(),
            Self::Wan => wan_mapping(),
        }
    }
}

/// What is known of a pipeline from its configs, before any weights are fetched.
pub(super) trait Family {
    fn defaults(&self) -> DiffusionSettings;

    /// Whether a step has a second pass, with the negative prompt.
    fn is_guided(&self, settings: &DiffusionSettings) -> bool;

    /// As diffusers takes the noise, without the axis of the batch. Fails if the size is not possible.
    fn noise_shape(&self, settings: &DiffusionSettings) -> Result<Vec<usize>>;

    /// What the text encoders give the transformer.
    fn embeddings(&self, settings: &DiffusionSettings) -> Vec<Embedding>;

    /// The tokens for each of the embeddings. `prompts` has the negative one if that is used.
    fn tokens(&self, files: &Files, prompts: &[&str], length: usize) -> Result<Vec<Vec<u32>>>;

    /// Those that the run needs, with the smallest first, so that a fault shows before the long
    /// downloads.
    fn components(&self) -> Vec<Component>;
}

pub(super) enum Configs {
    Flux(Box<flux::Configs>),
    ZImage(Box<z_image::Configs>),
    Wan(Box<wan::Configs>),
}

impl Configs {
    pub fn read(kind: Kind, reader: &Reader) -> Result<Self> {
        Ok(match kind {
            Kind::Flux => Self::Flux(flux::Configs::read(reader)?.into()),
            Kind::ZImage => Self::ZImage(z_image::Configs::read(reader)?.into()),
            Kind::Wan => Self::Wan(wan::Configs::read(reader)?.into()),
        })
    }

    pub fn family(&self) -> &dyn Family {
        match self {
            Self::Flux(it) => &**it,
            Self::ZImage(it) => &**it,
            Self::Wan(it) => &**it,
        }
    }

    pub fn load<B: Backend>(
        &self,
        components: &Components<B>,
    ) -> Result<Box<dyn Models<OffloadBackend<B>>>> {
        Ok(match self {
            Self::Flux(it) => Box::new(it.load(components)?),
            Self::ZImage(it) => Box::new(it.load(components)?),
            Self::Wan(it) => Box::new(it.load(components)?),
        })
    }
}
