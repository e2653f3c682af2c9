//! A step of Euler's method, and the latents that the last one leaves.

use burn::prelude::*;

use super::{Flux, Prompt};
use crate::layers::wide;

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
