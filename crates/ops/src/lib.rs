//! The ops of transformers that no backend could recognise in plain tensor code.
//!
//! Each has a portable form in Burn's own ops, which runs on any backend and is its reference. On
//! `OffloadBackend` with CUDA, it runs in a few launches of burn-offload's kernels instead.

#![deny(missing_docs)]

#[doc(hidden)]
pub mod sources;

#[cfg(feature = "burn")]
#[path = "."]
mod ops {
    mod experts;
    mod gated_delta;
    mod kv_cache;
    #[doc(hidden)]
    pub mod launcher;
    pub(crate) mod layers;
    mod linear;
    mod pair_rotation;
    mod rotation;
    mod shared_expert;

    pub use burn_offload_kernels::Activation;
    pub use experts::{ExpertLayer, Experts, Routing, routed_experts};
    pub use gated_delta::{DeltaInputs, DeltaNet, DeltaState};
    pub use kv_cache::{Heads, KvCache};
    pub use layers::{Gain, add_rms_norm, gated, rms_norm, swiglu};
    pub use linear::linear;
    pub use pair_rotation::PairRotation;
    pub use rotation::Rotation;
    pub use shared_expert::add_shared_expert;
}

#[cfg(feature = "burn")]
pub use ops::*;
