//! What a picture or a video is to show, and how it is made.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::tensors;
use crate::error::caught;
use crate::{Cancel, Error};

const MAX_SIDE: usize = 16_384;
const MAX_FRAMES: usize = 4097;
const MAX_STEPS: usize = u16::MAX as usize;
pub(super) const MAX_TEXT_TOKENS: usize = 512;

/// A request for one picture or one video. A setting that is `None` is the model's default.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DiffusionRequest {
    /// What to show.
    pub prompt: DiffusionPrompt,
    /// What to steer away from, for a model and a guidance that make a pass for it.
    pub negative_prompt: String,
    /// The most tokens of a prompt, up to 512.
    pub text_tokens: Option<usize>,
    /// In pixels, up to 16,384. The published models need a multiple of 16.
    pub height: Option<usize>,
    /// The same.
    pub width: Option<usize>,
    /// For a video, up to 4097. Wan needs one more than a multiple of 4.
    pub frames: Option<usize>,
    /// The steps from the noise to the result.
    pub steps: Option<usize>,
    /// How closely to follow the prompt, on the scale that diffusers has for this pipeline.
    pub guidance: Option<f32>,
    /// The same for the steps of Wan 2.2's second transformer. The default is the first's.
    pub guidance_2: Option<f32>,
    /// For the starting noise. The default is 0.
    pub seed: u64,
    /// A safetensors file with the starting noise as `latents`, in place of the seed's. Its shape is
    /// the one that diffusers' pipeline takes.
    pub noise: Option<PathBuf>,
    /// Stops the work after its present step, with [`Error::Cancelled`].
    pub cancel: Cancel,
}

/// What a picture or a video is to show.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum DiffusionPrompt {
    /// A description, for the text encoders.
    Text(String),
    /// A safetensors file with `prompt_embeds`, and with `pooled_prompt_embeds` or
    /// `negative_prompt_embeds` where diffusers' pipeline takes them. If it has `latents` too, they
    /// are the starting noise.
    Embeddings(PathBuf),
    /// Embeddings that are noise from the seed, for measurements.
    Random,
}

/// The settings of a [`DiffusionRequest`], with the model's defaults filled in.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct DiffusionSettings {
    /// The most tokens of a prompt.
    pub text_tokens: usize,
    /// In pixels.
    pub height: usize,
    /// In pixels.
    pub width: usize,
    /// It is 1 for a picture.
    pub frames: usize,
    /// The steps from the noise to the result.
    pub steps: usize,
    /// How closely the prompt is followed.
    pub guidance: f32,
    /// The same for the second transformer, if there is one.
    pub guidance_2: Option<f32>,
}

impl DiffusionSettings {
    pub(super) fn of_picture([height, width]: [usize; 2], steps: usize, guidance: f32) -> Self {
        let text_tokens = MAX_TEXT_TOKENS;
        Self { text_tokens, height, width, frames: 1, steps, guidance, guidance_2: None }
    }

    /// The rows and columns of squares of so many pixels.
    pub(super) fn in_squares(&self, sides: [usize; 2]) -> Result<[usize; 2]> {
        let ([rows, columns], Self { height, width, .. }) = (sides, self);
        ensure!(
            height.is_multiple_of(rows) && width.is_multiple_of(columns),
            "the height and the width must each be a multiple of {}",
            if rows == columns { rows.to_string() } else { format!("{rows} and {columns}") }
        );
        Ok([height / rows, width / columns])
    }
}

impl DiffusionRequest {
    /// The defaults, for this description.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self {
            prompt: DiffusionPrompt::Text(prompt.into()),
            negative_prompt: String::new(),
            text_tokens: None,
            height: None,
            width: None,
            frames: None,
            steps: None,
            guidance: None,
            guidance_2: None,
            seed: 0,
            noise: None,
            cancel: Cancel::default(),
        }
    }

    /// Whether a file gives the starting noise, so that the seed has no effect on it.
    pub fn has_noise_from_a_file(&self) -> Result<bool, Error> {
        match &self.prompt {
            DiffusionPrompt::Embeddings(path) if self.noise.is_none() => {
                caught(|| Ok(tensors::read(path, tensors::LATENTS)?.is_some()))
            }
            _ => Ok(self.noise.is_some()),
        }
    }

    pub(super) fn settings(&self, defaults: DiffusionSettings) -> Result<DiffusionSettings> {
        let guidance = self.guidance.unwrap_or(defaults.guidance);
        let settings = DiffusionSettings {
            text_tokens: self.text_tokens.unwrap_or(defaults.text_tokens),
            height: self.height.unwrap_or(defaults.height),
            width: self.width.unwrap_or(defaults.width),
            frames: self.frames.unwrap_or(defaults.frames),
            steps: self.steps.unwrap_or(defaults.steps),
            guidance,
            guidance_2: defaults.guidance_2.map(|_| self.guidance_2.unwrap_or(guidance)),
        };
        let DiffusionSettings { text_tokens, height, width, frames, steps, guidance_2, .. } =
            settings;
        ensure!(
            [height, width].iter().all(|side| (1..=MAX_SIDE).contains(side)),
            "the height and the width must be from 1 to {MAX_SIDE}"
        );
        ensure!(frames == 1 || defaults.frames > 1, "this pipeline draws pictures, and no frames");
        ensure!((1..=MAX_FRAMES).contains(&frames), "there must be from 1 to {MAX_FRAMES} frames");
        ensure!((1..=MAX_STEPS).contains(&steps), "there must be from 1 to {MAX_STEPS} steps");
        ensure!(
            (2..=MAX_TEXT_TOKENS).contains(&text_tokens),
            "there must be from 2 to {MAX_TEXT_TOKENS} text tokens"
        );
        ensure!(
            guidance.is_finite() && guidance_2.is_none_or(f32::is_finite),
            "the guidance must be a finite number"
        );
        ensure!(
            guidance_2.is_some() || self.guidance_2.is_none(),
            "this pipeline has one transformer; drop `DiffusionRequest::guidance_2`"
        );
        Ok(settings)
    }
}
