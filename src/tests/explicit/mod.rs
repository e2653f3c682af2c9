//! The explicit ops against f64, on any backend. Here Flex runs their portable forms.

pub(crate) mod experts;
pub(crate) mod kv_cache;
pub(crate) mod pair_rotation;

use burn::prelude::*;
use burn::tensor::DType;
use burn_flex::Flex;
use burn_offload_support::testing::random_bytes;

use super::Offloaded;
use crate::ops::Activation;

/// Values between −1 and 1 that are exact in every float type.
pub(crate) fn noise(seed: usize, len: usize) -> Vec<f64> {
    random_bytes(seed as u64, len).into_iter().map(|it| f64::from(it as i8) / 128.0).collect()
}

pub(crate) fn tensor<B: Backend, const D: usize>(
    values: &[f64],
    shape: [usize; D],
    dtype: DType,
) -> Tensor<B, D> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), (&Default::default(), dtype))
}

/// Each row's error must be a few roundings of `dtype`, as a share of the row's length.
#[track_caller]
pub(crate) fn assert_rows_close(found: &[f64], expected: &[Vec<f64>], dtype: DType, case: &str) {
    let allowed = match dtype {
        DType::BF16 => 2e-2,
        DType::F16 => 3e-3,
        _ => 2e-5,
    };
    assert_eq!(found.len(), expected.concat().len(), "{case}");
    for (row, (found, expected)) in found.chunks(expected[0].len()).zip(expected).enumerate() {
        let error = Vec::from_iter(found.iter().zip(expected).map(|(a, b)| a - b));
        let share = (dot(&error, &error) / dot(expected, expected)).sqrt();
        assert!(share <= allowed, "{case}: row {row} is off by {share}");
    }
}

pub(crate) fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}

pub(crate) fn sigmoid(x: f64) -> f64 {
    (1.0 + (-x).exp()).recip()
}

pub(crate) const ACTIVATIONS: [Activation; 4] = [
    Activation::Silu,
    Activation::Gelu,
    Activation::Sigmoid,
    Activation::ClampedSilu { slope: 1.75, limit: 0.5 },
];

pub(crate) fn gate_of(activation: Activation, gate: f64, up: f64) -> f64 {
    match activation {
        Activation::Silu => gate * sigmoid(gate) * up,
        Activation::Sigmoid => sigmoid(gate) * up,
        Activation::Gelu => {
            let inner = std::f64::consts::FRAC_2_PI.sqrt() * (gate + 0.044_715 * gate.powi(3));
            gate * sigmoid(2.0 * inner) * up
        }
        Activation::ClampedSilu { slope, limit } => {
            let (limit, gate) = (f64::from(limit), gate.min(limit.into()));
            gate * sigmoid(f64::from(slope) * gate) * (up.clamp(-limit, limit) + 1.0)
        }
    }
}
