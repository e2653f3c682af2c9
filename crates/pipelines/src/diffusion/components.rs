//! Loads a pipeline's models under one `Offload`, and divides its adapters among them.

use anyhow::{Context, Result};
use burn::prelude::*;
use burn_offload::{Adapter, Checkpoint, Error, Mapping, ModelOptions, Offload, OffloadBackend};
use regex::Regex;

use super::source::TRANSFORMERS;
use super::{DiffusionOptions, Kind};
use crate::Lora;
use crate::events::OnLoadEvent;
use crate::hardware::loader;

/// What the decoder is called in the report.
pub(super) const VAE: &str = "VAE";

/// One of a pipeline's models.
pub(super) struct Component {
    /// In the report.
    pub name: &'static str,
    pub folder: &'static str,
    /// A pattern for the parts of its checkpoint that the pipeline has no use for.
    pub spares: String,
    /// Gives its checkpoint the model's names.
    pub rename: fn(Checkpoint) -> Result<Checkpoint>,
}

impl Component {
    pub fn new(name: &'static str, folder: &'static str, spares: impl Into<String>) -> Self {
        Self { name, folder, spares: spares.into(), rename: Ok }
    }

    pub fn vae() -> Self {
        Self::new(VAE, "vae", r"^(encoder|quant_conv)\.")
    }

    pub fn t5(name: &'static str, folder: &'static str) -> Self {
        // The table is tied under two names, and either may be the one that was saved.
        let rename = |file: Checkpoint| match file.shape("shared.weight") {
            Some(_) => Ok(file),
            None => renamed(file, "encoder.embed_tokens", "shared"),
        };
        Self { rename, ..Self::new(name, folder, r"^(decoder|lm_head|encoder\.embed_tokens)\.") }
    }

    /// The first or the second. Its family's mapping gives it its names.
    pub fn transformer(name: &'static str, index: usize) -> Self {
        Self::new(name, TRANSFORMERS[index].folder, r"^(text_encoders|vae|norm_final)\.")
    }

    /// Which of the two transformers it is, if it is one.
    pub fn slot(&self) -> Option<usize> {
        TRANSFORMERS.iter().position(|it| it.folder == self.folder)
    }
}

pub(super) fn renamed(file: Checkpoint, from: &str, to: &str) -> Result<Checkpoint> {
    Ok(file.with_mapping(&Mapping::new().rename(from, to))?)
}

/// The adapters of each transformer, with their strengths. The first's serve the text encoders too.
#[derive(Default)]
pub(super) struct Adapters([Vec<(Adapter, f64)>; 2]);

impl Adapters {
    pub fn open(options: &DiffusionOptions, kind: Kind) -> Result<Self> {
        // Kohya's scripts count FLUX's T5 as the third encoder, as it is in Stable Diffusion 3.
        let mapping = (kind.mapping())
            .rename("text_encoder.text_model", "text_encoder")
            .rename("text_encoder.model", "text_encoder")
            .rename("text_encoder_3", "text_encoder_2");
        let open = |Lora { path, strength }: &Lora| {
            let mut adapter = Adapter::open(path)?.with_mapping(&mapping)?;
            // FLUX takes CLIP's output from before this projection.
            drop(adapter.take("text_encoder.text_projection"));
            Ok((adapter, *strength))
        };
        let all = |loras: &[Lora]| loras.iter().map(open).collect::<Result<_>>();
        Ok(Self([all(&options.run.loras)?, all(&options.loras_2)?]))
    }
}

/// Each component that a run needs. One without a checkpoint gets random weights.
pub(super) type Weights = Vec<(Component, Option<Checkpoint>)>;

pub(super) struct Components<'a, B: Backend> {
    pub options: &'a DiffusionOptions,
    pub weights: &'a Weights,
    pub adapters: &'a Adapters,
    pub offload: &'a Offload<B>,
    pub on_event: &'a OnLoadEvent,
}

impl<B: Backend> Components<'_, B> {
    /// Returns `None` if the run does not need the component of this name.
    pub fn load<M: Module<OffloadBackend<B>>>(
        &self,
        name: &str,
        init: impl FnOnce(&B::Device) -> M,
    ) -> Result<Option<M>> {
        let Some((component, checkpoint)) = self.weights.iter().find(|it| it.0.name == name) else {
            return Ok(None);
        };
        self.options.run.cancel.check()?;
        let options = model_options(self.options, self.weights, component, checkpoint);
        let (loader, model) =
            (loader(self.offload, options, name, self.on_event), init(&Default::default()));
        let mut model = match checkpoint {
            Some(checkpoint) => loader.load(model, checkpoint)?,
            None => loader.apply(model).map_err(Error::from)?,
        };
        for (adapter, strength) in adapters_of(self.adapters, self.weights, component) {
            let added = self.offload.add_adapter(&mut model, &adapter, strength);
            added.context(match (component.slot(), self.options.encoders) {
                (Some(1), _) => "`DiffusionOptions::loras_2` does not fit the second transformer",
                (_, true) => "`RunOptions::loras` does not fit the pipeline",
                (_, false) => {
                    "`RunOptions::loras` does not fit the transformer, and without \
                     `DiffusionOptions::encoders` no text encoder runs"
                }
            })?;
        }
        Ok(Some(model))
    }

    /// For a component that every run has.
    pub fn require<M: Module<OffloadBackend<B>>>(
        &self,
        name: &str,
        init: impl FnOnce(&B::Device) -> M,
    ) -> Result<M> {
        Ok(self.load(name, init)?.expect("its family has listed it"))
    }
}

fn model_options(
    DiffusionOptions { run, .. }: &DiffusionOptions,
    weights: &Weights,
    component: &Component,
    checkpoint: &Option<Checkpoint>,
) -> ModelOptions {
    // A pattern that matches nothing is an error, so each goes only where it matches. One that
    // matches nowhere goes to the transformer, which then reports it.
    let is_stray = |pattern: &str| !weights.iter().any(|(_, it)| has(it, pattern));
    let given = (run.allow_unused.iter())
        .filter(|it| has(checkpoint, it) || (component.slot() == Some(0) && is_stray(it)));
    let patterns = given.chain(Some(&component.spares).filter(|it| has(checkpoint, it)));
    let options = patterns.fold(ModelOptions::new(), ModelOptions::allow_unused);
    // The other models run briefly, so packing them would cost more than it saves.
    if component.slot().is_some() { options.with_storage(run.storage) } else { options }
}

/// A transformer gets all that no text encoder of the run takes, and so refuses what fits nothing.
fn adapters_of(all: &Adapters, weights: &Weights, component: &Component) -> Vec<(Adapter, f64)> {
    let is_encoder = |it: &Component| it.folder.starts_with("text_encoder");
    let own_part = |(mut adapter, strength): (Adapter, f64)| {
        if is_encoder(component) {
            return Some((adapter.take(component.folder), strength));
        }
        let encoders = weights.iter().filter(|it| is_encoder(&it.0) && component.slot() == Some(0));
        encoders.for_each(|it| drop(adapter.take(it.0.folder)));
        component.slot().map(|_| (adapter, strength))
    };
    all.0[component.slot().unwrap_or(0)].iter().cloned().filter_map(own_part).collect()
}

fn has(checkpoint: &Option<Checkpoint>, pattern: &str) -> bool {
    let mut keys = checkpoint.iter().flat_map(Checkpoint::keys);
    Regex::new(pattern).is_ok_and(|pattern| keys.any(|key| pattern.is_match(key)))
}
