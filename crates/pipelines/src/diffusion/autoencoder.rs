//! The decoder of an `AutoencoderKL`, which FLUX.1 and Z-Image share.

use anyhow::Result;
use burn::prelude::*;
use burn_offload::OffloadBackend;
use burn_offload_models::vae::{VaeConfig, VaeDecoder};

use super::components::{Component, Components, VAE};
use super::configs::{Reader, must_match};
use super::stages::Run;
use super::tensors::{check_finite, read_in_f32};
use super::{DiffusionSettings, Latents, Picture};

#[derive(Clone)]
pub(super) struct AutoencoderConfig {
    config: VaeConfig,
    /// Whether the run decodes.
    is_needed: bool,
}

impl AutoencoderConfig {
    /// For a transformer whose latents have so many `channels`.
    pub fn read(reader: &Reader, channels: usize) -> Result<Self> {
        let (config, is_needed) = (reader.vae(VaeConfig::check)?, reader.options.decoder);
        if is_needed {
            must_match("vae", "latent_channels", config.latent_channels, channels)?;
        }
        Ok(Self { config, is_needed })
    }

    /// The picture's rows and columns of tokens, each of which is 2 × 2 latents.
    pub fn patches(&self, settings: &DiffusionSettings) -> Result<[usize; 2]> {
        settings.in_squares([self.config.latent_pixels().saturating_mul(2); 2])
    }

    pub fn component(&self) -> Option<Component> {
        self.is_needed.then(Component::vae)
    }

    pub fn load<B: Backend>(
        &self,
        parts: &Components<B>,
    ) -> Result<Autoencoder<OffloadBackend<B>>> {
        let decoder = parts.load(VAE, |it| self.config.init(it))?;
        Ok(Autoencoder { config: self.config.clone(), decoder })
    }
}

pub(super) struct Autoencoder<B: Backend> {
    config: VaeConfig,
    decoder: Option<VaeDecoder<B>>,
}

impl<B: Backend> Autoencoder<B> {
    /// From what the last step gave, in f32.
    pub fn latents(&self, denoised: Tensor<B, 4>) -> Result<Latents> {
        let VaeConfig { scaling_factor, shift_factor, .. } = self.config;
        let latents =
            Latents(read_in_f32(denoised / scaling_factor + shift_factor.unwrap_or(0.0))?);
        check_finite("latents have", latents.values())?;
        Ok(latents)
    }

    pub fn decode(&self, latents: &Latents, run: &mut Run<B>) -> Result<Picture> {
        let (decoder, config) = (self.decoder.as_ref().expect("it was loaded"), &self.config);
        let [_, _, rows, columns] = latents.dims(config.latent_channels)?;
        let tile_values = config.tile_values(rows * columns * config.latent_pixels().pow(2));
        run.stage(VAE, |run| {
            let tiles = decoder.forward(run.upload(latents.0.clone()), tile_values);
            Picture::of(tiles.into_iter().map(read_in_f32).collect::<Result<Vec<_>>>()?)
        })
    }
}
