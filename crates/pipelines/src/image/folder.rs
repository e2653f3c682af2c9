//! The components of a diffusers pipeline that a run needs, from its folder or from the hub.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use burn_offload::Checkpoint;
use burn_offload_hub::{Fetch, Files, HubOptions, Location, read_json};
use burn_offload_models::clip::ClipConfig;
use burn_offload_models::flux::{FluxConfig, Schedule};
use burn_offload_models::t5::T5Config;
use burn_offload_models::vae::VaeConfig;
use serde_json::Value;

use super::{ImageOptions, ImageRequest, configs, single_file, tokens};
use crate::model_index::ModelIndex;

const SCHEDULE: &str = "scheduler/scheduler_config.json";
const VAE: &str = "vae/config.json";

/// All that is known before any weights are fetched.
#[derive(Clone)]
pub(super) struct Configs {
    pub flux: FluxConfig,
    pub schedule: Schedule,
    pub vae: VaeConfig,
    /// Absent without the text encoders.
    pub text: Option<(ClipConfig, T5Config)>,
}

/// A prompt, as each text encoder takes it.
#[derive(Clone, PartialEq)]
pub(super) struct Tokens {
    pub clip: Vec<u32>,
    pub t5: Vec<u32>,
}

/// Each is absent if the run does not need it, or has random weights.
#[derive(Default)]
pub(super) struct Weights {
    pub clip: Option<Checkpoint>,
    pub t5: Option<Checkpoint>,
    pub flux: Option<Checkpoint>,
    pub vae: Option<Checkpoint>,
}

pub(super) struct Source {
    files: Files,
    /// The transformer's folder, if the model's name is that and not the pipeline's.
    transformer: Option<Files>,
}

impl Source {
    pub fn open(model: &Path, hub: &HubOptions) -> Result<Self> {
        let Location::Folder(files) = Location::of(model, hub)? else {
            bail!(
                "`ImageOptions::model` takes a pipeline's folder or its id on the hub, and {} is a \
                 file. Give it as `ImageOptions::transformer`, with a `ImageOptions::model` that has \
                 the text encoders and the decoder",
                model.display()
            );
        };
        let is_pipeline =
            ["transformer", "model_index.json"].iter().any(|it| model.join(it).exists());
        Ok(match files {
            Files::Folder(_) if !is_pipeline => {
                Self { files: Files::Folder(model.join("..")), transformer: Some(files) }
            }
            _ => Self::of(files),
        })
    }

    pub fn of(files: Files) -> Self {
        Self { files, transformer: None }
    }

    /// Refuses another pipeline, or a language model, by its name.
    fn check_kind(&self) -> Result<()> {
        if let Some(index) = ModelIndex::read(&self.files)?.filter(|_| self.transformer.is_none()) {
            return index.check();
        }
        if let Some(path) =
            self.transformer.as_ref().unwrap_or(&self.files).optional("config.json")?
            && let Some(name) = read_json::<Value>(&path)?["model_type"].as_str()
        {
            bail!("this is the transformers model `{name}`, and no pipeline for pictures");
        }
        Ok(())
    }

    fn flux(&self, single: Option<&Checkpoint>) -> Result<FluxConfig> {
        let (files, name) = match &self.transformer {
            Some(folder) => (folder, "config.json"),
            None => (&self.files, "transformer/config.json"),
        };
        let Some(single) = single else { return configs::read(files, name, FluxConfig::check) };
        let own = files
            .optional(name)?
            .map(|_| configs::read(files, name, FluxConfig::check))
            .transpose()?;
        let config = single_file::config(single, own.clone().unwrap_or_default())?;
        let blocks = |it: &FluxConfig| [it.num_layers, it.num_single_layers];
        let ([double, single], usual) = (blocks(&config), own.as_ref().map(blocks));
        if let Some([own_double, own_single]) = usual.filter(|&it| it != [double, single]) {
            tracing::warn!(
                "`ImageOptions::transformer` has {double} double and {single} single blocks, where the \
                 config of `ImageOptions::model` has {own_double} and {own_single}. It runs with those that it \
                 has, which is right only if it was made so"
            );
        }
        if own.is_some_and(|own| own.guidance_embeds != config.guidance_embeds) {
            tracing::warn!(
                "only one of `ImageOptions::transformer` and `ImageOptions::model` has guidance, as FLUX.1-dev does \
                 and -schnell does not. The schedule is that of `ImageOptions::model`"
            );
        }
        Ok(config)
    }

    /// `single` stands in for the pipeline's transformer.
    pub fn configs(&self, options: &ImageOptions, single: Option<&Checkpoint>) -> Result<Configs> {
        self.check_kind()?;
        let (files, flux) = (&self.files, self.flux(single)?);
        // From embeddings to latents, the transformer alone will do.
        let is_whole = options.encoders || options.decoder;
        let schedule = match is_whole || files.optional(SCHEDULE)?.is_some() {
            true => configs::read(files, SCHEDULE, Schedule::check)?,
            false => default_schedule(&flux),
        };
        let vae = match is_whole || files.optional(VAE)?.is_some() {
            true if options.decoder => configs::read(files, VAE, VaeConfig::check)?,
            true => configs::read(files, VAE, |_| Ok(()))?,
            false => VaeConfig::default(),
        };
        if options.decoder {
            must_match("vae", "latent_channels", vae.latent_channels, flux.in_channels / 4)?;
        }
        let text = options.encoders.then(|| self.text_encoders(&flux)).transpose()?;
        Ok(Configs { flux, schedule, vae, text })
    }

    fn text_encoders(&self, flux: &FluxConfig) -> Result<(ClipConfig, T5Config)> {
        let files = &self.files;
        let clip = configs::read(files, "text_encoder/config.json", ClipConfig::check)?;
        let t5 = configs::read(files, "text_encoder_2/config.json", T5Config::check)?;
        must_match("text_encoder", "hidden_size", clip.hidden_size, flux.pooled_projection_dim)?;
        must_match("text_encoder_2", "d_model", t5.d_model, flux.joint_attention_dim)?;
        Ok((clip, t5))
    }

    pub fn tokens(
        &self,
        (clip, t5): &(ClipConfig, T5Config),
        prompt: &str,
        t5_length: usize,
    ) -> Result<Tokens> {
        let clip_tokens = tokens::for_clip(&self.files, prompt, clip.max_position_embeddings)?;
        let t5_tokens = tokens::for_t5(&self.files, prompt, t5_length)?;
        for (name, tokens, known) in
            [("CLIP", &clip_tokens, clip.vocab_size), ("T5", &t5_tokens, t5.vocab_size)]
        {
            ensure!(
                tokens.iter().all(|&token| (token as usize) < known),
                "{name}'s tokenizer gives tokens beyond its model's {known}; use the model's own"
            );
        }
        Ok(Tokens { clip: clip_tokens, t5: t5_tokens })
    }

    /// The smallest come first, so that a fault shows before the long downloads.
    pub fn weights(
        &self,
        options: &ImageOptions,
        single: Option<&Checkpoint>,
        fetch: Fetch,
    ) -> Result<Weights> {
        let open = |path| anyhow::Ok(Checkpoint::open(path)?.with_pytorch_layout());
        let of_transformers =
            |name: &str| open(self.files.checkpoint(&format!("{name}/model"), fetch)?);
        // Unlike transformers, diffusers prefers an index to a single file, as a folder's listing
        // does.
        let of_diffusers = |name: &str| match &self.files {
            Files::Folder(folder) => open(folder.join(name)),
            hub => open(hub.checkpoint(&format!("{name}/diffusion_pytorch_model"), fetch)?),
        };
        let mut weights = Weights::default();
        if options.decoder {
            weights.vae = Some(of_diffusers("vae")?);
        }
        if options.encoders {
            let clip = of_transformers("text_encoder")?;
            weights.clip = Some(renamed_if_present(clip, "text_model.", "")?);
            // The table is tied under two names, and either may be the one that was saved.
            let t5 = of_transformers("text_encoder_2")?;
            let has_shared = t5.keys().any(|key| key == "shared.weight");
            weights.t5 = Some(match has_shared {
                true => t5,
                false => renamed_if_present(t5, "encoder.embed_tokens.", "shared.")?,
            });
        }
        weights.flux = Some(match (single, &self.transformer) {
            (Some(single), _) => single.clone(),
            (_, Some(Files::Folder(folder))) => open(folder.clone())?,
            _ => of_diffusers("transformer")?,
        });
        Ok(weights)
    }
}

impl Configs {
    /// FLUX.1-dev's shape, or one that is small enough for a CPU.
    pub fn random(is_full_size: bool) -> Self {
        let small = FluxConfig {
            num_layers: 2,
            num_single_layers: 4,
            num_attention_heads: 1,
            ..FluxConfig::dev()
        };
        Self::around(if is_full_size { FluxConfig::dev() } else { small })
    }

    /// From embeddings to latents.
    pub fn around(flux: FluxConfig) -> Self {
        Self { schedule: default_schedule(&flux), flux, vae: VaeConfig::default(), text: None }
    }

    /// The image's rows and columns of tokens, each of which is 2 × 2 latents.
    pub fn patches(&self, request: &ImageRequest) -> Result<[usize; 2]> {
        let (side, pixels) =
            (self.vae.latent_pixels().saturating_mul(2), [request.height, request.width]);
        ensure!(
            pixels.iter().all(|it| it.is_multiple_of(side)),
            "the height and the width must each be a multiple of {side}"
        );
        Ok(pixels.map(|it| it / side))
    }
}

/// A model without guidance is FLUX.1-schnell, whose schedule has no shift.
fn default_schedule(flux: &FluxConfig) -> Schedule {
    Schedule { use_dynamic_shifting: flux.guidance_embeds, ..Schedule::default() }
}

fn must_match(component: &str, setting: &str, found: usize, wanted: usize) -> Result<()> {
    ensure!(
        found == wanted,
        "`{setting}` of `{component}` is {found}, and the transformer needs {wanted}; take both \
         from one pipeline"
    );
    Ok(())
}

fn renamed_if_present(checkpoint: Checkpoint, prefix: &str, to: &str) -> Result<Checkpoint> {
    if !checkpoint.keys().any(|key| key.starts_with(prefix)) {
        return Ok(checkpoint);
    }
    Ok(checkpoint.with_key_remapping(&format!("^{}", regex::escape(prefix)), to)?)
}
