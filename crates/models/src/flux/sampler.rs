//! Flow matching by Euler's method.

use burn::prelude::*;
use serde::Deserialize;

use super::{Flux, Prompt};
use crate::layers::wide;

/// The fields of a `FlowMatchEulerDiscreteScheduler`'s config that FLUX uses. The default is
/// FLUX.1-dev's.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct Schedule {
    /// Whether the shift grows with the image. Otherwise it is `shift`.
    pub use_dynamic_shifting: bool,
    pub shift: f64,
    pub base_shift: f64,
    pub max_shift: f64,
    pub base_image_seq_len: f64,
    pub max_image_seq_len: f64,
}

impl Default for Schedule {
    fn default() -> Self {
        Self {
            use_dynamic_shifting: true,
            shift: 1.0,
            base_shift: 0.5,
            max_shift: 1.15,
            base_image_seq_len: 256.0,
            max_image_seq_len: 4096.0,
        }
    }
}

impl Schedule {
    /// The noise level before and after each step, from 1 down to 0.
    pub fn levels(&self, steps: usize, image_tokens: usize) -> Vec<[f32; 2]> {
        let along = (image_tokens as f64 - self.base_image_seq_len)
            / (self.max_image_seq_len - self.base_image_seq_len);
        let dynamic = (self.base_shift + along * (self.max_shift - self.base_shift)).exp();
        let shift = if self.use_dynamic_shifting { dynamic } else { self.shift };
        let level = |step: usize| {
            let even = 1.0 - step as f64 / steps as f64;
            (shift * even / (1.0 + (shift - 1.0) * even)) as f32
        };
        (0..steps).map(|step| [level(step), level(step + 1)]).collect()
    }
}

impl<B: Backend> Flux<B> {
    /// Takes `latents` from one noise level to the next.
    pub fn step(
        &self,
        latents: Tensor<B, 2>,
        [from, to]: [f32; 2],
        prompt: &Prompt<B>,
    ) -> Tensor<B, 2> {
        let velocity = self.forward(latents.clone(), from, prompt);
        let change = wide(velocity) * (to - from);
        (wide(latents.clone()) + change).cast(latents.dtype())
    }
}

/// From a token for each 2 × 2 patch to the decoder's `[1, channels, height, width]`.
pub fn unpack_latents<B: Backend>(
    latents: Tensor<B, 2>,
    [rows, columns]: [usize; 2],
) -> Tensor<B, 4> {
    let channels = latents.dims()[1] / 4;
    let patches = latents.reshape([rows, columns, channels, 2, 2]);
    patches.permute([2, 0, 3, 1, 4]).reshape([1, channels, 2 * rows, 2 * columns])
}
