//! Loads the pipeline's models under one `Offload`.

use anyhow::Result;
use burn::prelude::*;
use burn_offload::{Checkpoint, Error, Loader, ModelOptions, Offload, OffloadBackend};
use burn_offload_models::clip::Clip;
use burn_offload_models::flux::Flux;
use burn_offload_models::t5::T5Encoder;
use burn_offload_models::vae::VaeDecoder;
use regex::Regex;

use super::ImageOptions;
use super::folder::{Configs, Weights};
use crate::events::OnLoadEvent;
use crate::hardware::loader;

/// Their names in the report.
pub(super) const CLIP: &str = "CLIP";
pub(super) const T5: &str = "T5";
pub(super) const FLUX: &str = "Flux";
pub(super) const VAE: &str = "VAE";

/// Parts of a checkpoint that drawing has no use for.
const CLIP_SPARES: &str = r"^text_projection\.";
const T5_SPARES: &str = r"^(decoder|lm_head|encoder\.embed_tokens)\.";
const FLUX_SPARES: &str = r"^(text_encoders|vae)\.";
const VAE_SPARES: &str = r"^(encoder|quant_conv)\.";

pub(super) struct Models<B: Backend> {
    pub text: Option<(Clip<B>, T5Encoder<B>)>,
    pub flux: Flux<B>,
    pub vae: Option<VaeDecoder<B>>,
}

impl<B: Backend> Models<OffloadBackend<B>> {
    pub fn load(
        ImageOptions { run, decoder, .. }: &ImageOptions,
        configs: &Configs,
        weights: &Weights,
        offload: &Offload<B>,
        on_event: &OnLoadEvent,
    ) -> Result<Self> {
        let device = &B::Device::default();
        let patterns = Vec::from_iter(run.allow_unused.iter().map(String::as_str));
        // A pattern that matches nothing is an error, so each goes only where it matches.
        let loader_for = |name, spares, checkpoint: &Option<Checkpoint>| {
            let matching =
                patterns.iter().copied().chain([spares]).filter(|it| has(checkpoint, it));
            loader(
                offload,
                matching.fold(ModelOptions::new(), ModelOptions::allow_unused),
                name,
                on_event,
            )
        };
        let mut text = None;
        if let Some((clip, t5)) = &configs.text {
            let clip = load(
                loader_for(CLIP, CLIP_SPARES, &weights.clip),
                clip.init(device),
                &weights.clip,
            )?;
            text = Some((
                clip,
                load(loader_for(T5, T5_SPARES, &weights.t5), t5.init(device), &weights.t5)?,
            ));
        }
        run.cancel.check()?;

        // The other models run once, so packing them would cost more than it saves.
        let packed = ModelOptions::new().with_storage(run.storage);
        let others = [&weights.clip, &weights.t5, &weights.vae];
        let for_flux = (patterns.iter().copied())
            .filter(|it| has(&weights.flux, it) || !others.iter().any(|other| has(other, it)))
            .chain([FLUX_SPARES].into_iter().filter(|it| has(&weights.flux, it)))
            .fold(packed, ModelOptions::allow_unused);
        let flux = load(
            loader(offload, for_flux, FLUX, on_event),
            configs.flux.init(device),
            &weights.flux,
        )?;

        let for_vae = loader_for(VAE, VAE_SPARES, &weights.vae);
        let vae = decoder.then(|| load(for_vae, configs.vae.init(device), &weights.vae));
        Ok(Self { text, flux, vae: vae.transpose()? })
    }
}

fn has(checkpoint: &Option<Checkpoint>, pattern: &str) -> bool {
    let mut keys = checkpoint.iter().flat_map(Checkpoint::keys);
    Regex::new(pattern).is_ok_and(|pattern| keys.any(|key| pattern.is_match(key)))
}

fn load<B: Backend, M: Module<OffloadBackend<B>>>(
    loader: Loader<B>,
    model: M,
    checkpoint: &Option<Checkpoint>,
) -> Result<M> {
    Ok(match checkpoint {
        Some(checkpoint) => loader.load(model, checkpoint)?,
        None => loader.apply(model).map_err(Error::from)?,
    })
}
