//! Rotary embeddings.

use std::cell::OnceCell;

use burn::prelude::*;
use burn::tensor::DType;

/// The rotary embedding of one pass's tokens, which turns a head's first half against its second.
///
/// If it has fewer pairs than a head, it does so with the head's first values, and leaves the rest.
#[derive(Debug)]
pub struct Rotation<B: Backend> {
    /// For each token, the cosines of a head's pairs and then their sines.
    waves: Vec<f32>,
    pairs: usize,
    /// Each form is uploaded when it is first used.
    table: OnceCell<Tensor<B, 2>>,
    factors: OnceCell<[Tensor<B, 3>; 2]>,
}

impl<B: Backend> Rotation<B> {
    /// Each pair of a head has a frequency, in radians for each position. The amplitude is 1 unless
    /// the model scales its cosines and sines, as YaRN does.
    pub fn new(frequencies: &[f32], amplitude: f32, positions: &[usize]) -> Self {
        let mut waves = Vec::with_capacity(2 * frequencies.len() * positions.len());
        for &position in positions {
            for wave in [f32::cos, f32::sin] {
                waves.extend(frequencies.iter().map(|it| amplitude * wave(position as f32 * it)));
            }
        }
        Self { waves, pairs: frequencies.len(), table: OnceCell::new(), factors: OnceCell::new() }
    }

    /// Its tokens, and how many of a head's values turn.
    pub(crate) fn dims(&self) -> [usize; 2] {
        [self.waves.len() / (2 * self.pairs).max(1), 2 * self.pairs]
    }

    pub(crate) fn table(&self, device: &B::Device) -> Tensor<B, 2> {
        let data = || TensorData::new(self.waves.clone(), self.dims());
        self.table.get_or_init(|| Tensor::from_data(data(), (device, DType::F32))).clone()
    }

    /// Takes and gives `[heads, tokens, head_size]`.
    pub(crate) fn apply(&self, x: Tensor<B, 3>) -> Tensor<B, 3> {
        let (half, [tokens, size]) = (self.pairs, self.dims());
        let rest = x.dims()[2] - size;
        if rest > 0 {
            let turned = self.apply(x.clone().narrow(2, 0, size));
            return Tensor::cat(vec![turned, x.narrow(2, size, rest)], 2);
        }
        let factor = |wave| {
            let rows = self.waves.chunks(half).skip(wave).step_by(2);
            let data =
                TensorData::new(rows.flat_map(|it| it.repeat(2)).collect(), [1, tokens, size]);
            Tensor::from_data(data, (&x.device(), x.dtype()))
        };
        let [cosines, sines] = self.factors.get_or_init(|| [0, 1].map(factor)).clone();
        let halves = vec![-x.clone().narrow(2, half, half), x.clone().narrow(2, 0, half)];
        x * cosines + Tensor::cat(halves, 2) * sines
    }
}
