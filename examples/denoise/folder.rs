//! What a diffusers pipeline's folder says about its parts.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use burn_offload::Checkpoint;
use burn_offload_models::flux::{FluxConfig, Schedule};
use burn_offload_support::read_json;
use serde::Deserialize;
use serde::de::DeserializeOwned;

#[derive(Default)]
pub struct Pipeline {
    pub config: FluxConfig,
    /// Absent for random weights.
    pub checkpoint: Option<Checkpoint>,
    pub schedule: Schedule,
    pub decoder: Decoder,
}

/// The decoder takes latents divided by the one and plus the other. The default is FLUX.1's.
#[derive(Deserialize)]
#[serde(default)]
pub struct Decoder {
    pub scaling_factor: f32,
    pub shift_factor: Option<f32>,
}

impl Default for Decoder {
    fn default() -> Self {
        Self { scaling_factor: 0.3611, shift_factor: Some(0.1159) }
    }
}

impl Pipeline {
    pub fn open(folder: &Path) -> Result<Self> {
        ensure!(
            folder.is_dir(),
            "{} is not a folder; download the model in diffusers' layout",
            folder.display()
        );
        let (root, transformer) = match folder.join("transformer") {
            inner if inner.is_dir() => (folder.to_owned(), inner),
            _ => (folder.join(".."), folder.to_owned()),
        };
        let path = transformer.join("config.json");
        let config: FluxConfig = read_json(&path)?;
        config.check().map_err(|cause| anyhow!("{}: {cause}", path.display()))?;
        // A model without guidance is FLUX.1-schnell, whose schedule has no shift.
        let usual =
            Schedule { use_dynamic_shifting: config.guidance_embeds, ..Schedule::default() };
        Ok(Self {
            checkpoint: Some(Checkpoint::open(transformer)?.with_pytorch_layout()),
            schedule: if_present(&root.join("scheduler/scheduler_config.json"))?.unwrap_or(usual),
            decoder: if_present(&root.join("vae/config.json"))?.unwrap_or_default(),
            config,
        })
    }

    /// FLUX.1-dev's shape, or one that is small enough for a CPU.
    pub fn random(is_full_size: bool) -> Self {
        let small = FluxConfig {
            num_layers: 2,
            num_single_layers: 4,
            num_attention_heads: 1,
            ..FluxConfig::dev()
        };
        Self { config: if is_full_size { FluxConfig::dev() } else { small }, ..Self::default() }
    }
}

fn if_present<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    path.exists().then(|| read_json(path)).transpose()
}
