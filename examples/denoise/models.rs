//! Loads the pipeline's models under one `Offload`.

use anyhow::Result;
use burn::prelude::*;
use burn_offload::{Checkpoint, Error, ModelOptions, Offload, OffloadBackend};
use burn_offload_models::clip::Clip;
use burn_offload_models::flux::Flux;
use burn_offload_models::t5::T5Encoder;
use burn_offload_models::vae::VaeDecoder;
use regex::Regex;

use crate::folder::{Pipeline, Weights};
use crate::{Args, shared};

/// Their names in the report.
pub const CLIP: &str = "CLIP";
pub const T5: &str = "T5";
pub const FLUX: &str = "Flux";
pub const VAE: &str = "VAE";

/// Parts of a checkpoint that drawing has no use for.
const CLIP_SPARES: &str = r"^text_projection\.";
const T5_SPARES: &str = r"^(decoder|lm_head|encoder\.embed_tokens)\.";
const FLUX_SPARES: &str = r"^(text_encoders|vae)\.";
const VAE_SPARES: &str = r"^(encoder|quant_conv)\.";

pub struct Models<B: Backend> {
    pub text: Option<(Clip<B>, T5Encoder<B>)>,
    pub flux: Flux<B>,
    pub vae: Option<VaeDecoder<B>>,
}

impl<B: Backend> Models<OffloadBackend<B>> {
    pub fn load(
        args: &Args,
        pipeline: &Pipeline,
        weights: &Weights,
        offload: &Offload<B>,
        device: &B::Device,
    ) -> Result<Self> {
        let patterns = Vec::from_iter(args.allow_unused.patterns.iter().map(String::as_str));
        // A pattern that matches nothing is an error, so each goes only where it matches.
        let options = |name, spares, checkpoint: &Option<Checkpoint>| {
            let matching =
                patterns.iter().copied().chain([spares]).filter(|it| has(checkpoint, it));
            matching.fold(ModelOptions::new().with_name(name), ModelOptions::allow_unused)
        };
        let mut text = None;
        if let Some(configs) = &pipeline.text {
            let for_clip = options(CLIP, CLIP_SPARES, &weights.clip);
            let clip = load(offload, for_clip, configs.clip.init(device), &weights.clip)?;
            let for_t5 = options(T5, T5_SPARES, &weights.t5);
            text = Some((clip, load(offload, for_t5, configs.t5.init(device), &weights.t5)?));
        }

        // The other models run once, so packing them would cost more than it saves.
        let packed = ModelOptions::new().with_name(FLUX).with_storage(args.storage.into());
        let others = [&weights.clip, &weights.t5, &weights.vae];
        let for_flux = (patterns.iter().copied())
            .filter(|it| has(&weights.flux, it) || !others.iter().any(|other| has(other, it)))
            .chain([FLUX_SPARES].into_iter().filter(|it| has(&weights.flux, it)))
            .fold(packed, ModelOptions::allow_unused);
        let flux = load(offload, for_flux, pipeline.flux.init(device), &weights.flux)?;

        let for_vae = options(VAE, VAE_SPARES, &weights.vae);
        let vae =
            args.draws().then(|| load(offload, for_vae, pipeline.vae.init(device), &weights.vae));
        Ok(Self { text, flux, vae: vae.transpose()? })
    }
}

fn has(checkpoint: &Option<Checkpoint>, pattern: &str) -> bool {
    let mut keys = checkpoint.iter().flat_map(Checkpoint::keys);
    Regex::new(pattern).is_ok_and(|pattern| keys.any(|key| pattern.is_match(key)))
}

fn load<B: Backend, M: Module<OffloadBackend<B>>>(
    offload: &Offload<B>,
    options: ModelOptions,
    model: M,
    checkpoint: &Option<Checkpoint>,
) -> Result<M> {
    let loader = shared::with_progress_bar(offload.with_options(options))?;
    Ok(match checkpoint {
        Some(checkpoint) => loader.load(model, checkpoint)?,
        None => loader.apply(model).map_err(Error::from)?,
    })
}
