//! The ops of transformers that no backend could recognise in plain tensor code.
//!
//! Each has a portable form in Burn's own ops, which runs on any backend and is its reference. On
//! `OffloadBackend` with CUDA, it runs in a few launches of burn-offload's kernels instead.

#![deny(missing_docs)]

mod experts;
mod kv_cache;
#[doc(hidden)]
pub mod launcher;
mod layers;
mod pair_rotation;
mod rotation;

pub use experts::{Experts, Routing, routed_experts};
pub use kv_cache::{Heads, KvCache};
pub use layers::{add_rms_norm, linear, rms_norm, swiglu};
pub use pair_rotation::PairRotation;
pub use rotation::Rotation;
