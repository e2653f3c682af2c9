//! What a picture is to show, and how it is drawn.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::tensors;
use crate::error::caught;
use crate::{Cancel, Error};

const MAX_SIDE: usize = 16_384;
const MAX_STEPS: usize = u16::MAX as usize;
const MAX_TEXT_TOKENS: usize = 512;

/// A request for one picture.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImageRequest {
    /// What to draw.
    pub prompt: ImagePrompt,
    /// The length that T5's prompt is padded or cut to. The default is 512, which is also the most.
    pub text_tokens: usize,
    /// In pixels, up to 16,384. For FLUX.1 it must be a multiple of 16. The default is 576.
    pub height: usize,
    /// The same. The default is 1024.
    pub width: usize,
    /// Steps of Euler's method. The default is 28, and FLUX.1-schnell needs only 4.
    pub steps: usize,
    /// How closely to follow the prompt. The default is 3.5, and FLUX.1-schnell ignores it.
    pub guidance: f32,
    /// For the starting noise. The default is 0.
    pub seed: u64,
    /// A safetensors file with the starting noise, packed, as `latents`, in place of the seed's.
    pub noise: Option<PathBuf>,
    /// Stops the work after its present step, with [`Error::Cancelled`].
    pub cancel: Cancel,
}

/// What a picture is to show.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ImagePrompt {
    /// A description, for the text encoders.
    Text(String),
    /// A safetensors file with `prompt_embeds` and `pooled_prompt_embeds`. If it has `latents` too,
    /// they are the starting noise.
    Embeddings(PathBuf),
    /// Embeddings that are noise from the seed, for measurements.
    Random,
}

impl ImageRequest {
    /// The defaults, for this description.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self {
            prompt: ImagePrompt::Text(prompt.into()),
            text_tokens: MAX_TEXT_TOKENS,
            height: 576,
            width: 1024,
            steps: 28,
            guidance: 3.5,
            seed: 0,
            noise: None,
            cancel: Cancel::default(),
        }
    }

    /// Whether a file gives the starting noise, so that the seed has no effect on it.
    pub fn has_noise_from_a_file(&self) -> Result<bool, Error> {
        match &self.prompt {
            ImagePrompt::Embeddings(path) if self.noise.is_none() => {
                caught(|| tensors::has_latents(path))
            }
            _ => Ok(self.noise.is_some()),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let is_in_range = |side| (1..=MAX_SIDE).contains(side);
        ensure!(
            [self.height, self.width].iter().all(is_in_range),
            "the height and the width must be from 1 to {MAX_SIDE}"
        );
        ensure!((1..=MAX_STEPS).contains(&self.steps), "there must be from 1 to {MAX_STEPS} steps");
        ensure!(
            (2..=MAX_TEXT_TOKENS).contains(&self.text_tokens),
            "there must be from 2 to {MAX_TEXT_TOKENS} text tokens"
        );
        ensure!(self.guidance.is_finite(), "the guidance must be a finite number");
        Ok(())
    }
}
