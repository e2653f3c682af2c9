//! The ops of transformers. On CUDA they run this project's kernels, and elsewhere or under autodiff
//! they are made of Burn's ops.
//!
//! [`linear`], [`embedding`] and [`routed_experts`] take a parameter itself, where Burn's ops take its
//! `val()`. They read an offloaded weight where it lies, and move only what they need of it.
//!
//! ```
//! use burn::nn::{EmbeddingConfig, LinearConfig};
//! use burn::tensor::{Device, Tensor};
//! use burn_offload_22::ops::{Matrix, embedding, linear};
//! use burn_offload_22::{Error, Offload, OffloadConfig};
//!
//! let device = Device::flex();
//! let offload = Offload::new(&device, OffloadConfig::new().with_weight_budget("256KiB".parse()?))?;
//! // The table takes 2 MB.
//! let layers = (EmbeddingConfig::new(8000, 64).init(&device), LinearConfig::new(64, 64).init(&device));
//! let (table, layer) = offload.apply(layers)?;
//!
//! let x = embedding(&table.weight, Tensor::from_data([[5, 7999]], &device));
//! let x = linear(x, &layer.weight, layer.bias.as_ref());
//! let logits = linear(x, Matrix::from(&table.weight).transpose(), None);
//! assert!(offload.report().peak_weight_bytes <= 256 << 10);
//! # Ok::<_, Error>(())
//! ```

mod attention;
mod embedding;
mod experts;
mod launcher;
mod linear;
mod matrix;
mod modules;
mod product;

// Declares the modules that `sources.rs` of `burn-offload-ops` lists.
include!(concat!(env!("OUT_DIR"), "/shared_ops.rs"));

pub use attention::attention;
pub use burn_offload_kernels::Activation;
pub use burn_offload_kernels::routing::Routing;
pub use embedding::embedding;
pub use experts::{ExpertLayer, Experts, routed_experts};
pub use gated_delta::{DeltaInputs, DeltaNet, DeltaState};
pub use kv_cache::{Heads, KvCache};
pub use layers::{Gain, add_rms_norm, gated, rms_norm, swiglu};
pub use linear::linear;
pub use matrix::Matrix;
pub use modules::{conv2d, conv3d, layer_norm};
pub use pair_rotation::PairRotation;
pub use rotation::Rotation;
pub use shared_expert::add_shared_expert;
