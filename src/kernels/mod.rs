//! Hands ops to the kernels of `burn-offload-kernels`, and expands packed weights on a device.
//!
//! The decorator asks for a [`Call`] with a description of its op, and runs Burn's op if it gets
//! none.

#[cfg(not(feature = "cuda"))]
mod absent;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod describe;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) mod expansion;

use serde::{Deserialize, Serialize};

#[cfg(not(feature = "cuda"))]
pub(crate) use absent::{Call, are_burns_matmuls_faster_unfused, launches, set_choice};
#[cfg(feature = "cuda")]
pub(crate) use cuda::{Call, are_burns_matmuls_faster_unfused, launches, set_choice};

/// Whose kernels a CUDA device runs for attention, matmuls, 2D convolutions and layer norms in
/// bf16 and f16. Pass it to [`OffloadBackend::set_kernels`](crate::OffloadBackend::set_kernels).
///
/// Whatever this crate's kernels do not cover goes to Burn's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kernels {
    /// This crate's under Fusion, and Burn's without it.
    #[default]
    Auto,
    /// Burn's, for the numbers of the plain backend.
    Burn,
    /// This crate's, with Fusion or without.
    Own,
    /// This crate's as an RTX card runs them, even on a Hopper card: with no `wgmma`.
    Ampere,
}
