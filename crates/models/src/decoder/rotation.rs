//! Applies rotary embeddings, which turn a head's first half against its second.

use burn::prelude::*;
use burn_offload_text::config::Rotary;

/// For the tokens of one pass, as `[1, tokens, head_size]`.
pub(super) struct Rotation<B: Backend> {
    cosines: Tensor<B, 3>,
    sines: Tensor<B, 3>,
}

impl<B: Backend> Rotation<B> {
    pub fn new(rotary: &Rotary, positions: &[usize], device: &B::Device) -> Self {
        let [cosines, sines] = rotary.at(positions).map(|values| {
            let shape = [1, positions.len(), values.len() / positions.len()];
            Tensor::from_data(TensorData::new(values, shape), device)
        });
        Self { cosines, sines }
    }

    /// Takes and gives `[heads, tokens, head_size]`.
    pub fn apply(&self, x: Tensor<B, 3>) -> Tensor<B, 3> {
        let half = x.dims()[2] / 2;
        let halves = vec![-x.clone().narrow(2, half, half), x.clone().narrow(2, 0, half)];
        x * self.cosines.clone() + Tensor::cat(halves, 2) * self.sines.clone()
    }
}
