//! Ops that take a parameter itself, where Burn's take its `val()`.
//!
//! They read an offloaded weight where it lies, and move only what they need of it. With any other
//! parameter, or under autodiff, they are Burn's ops.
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

mod embedding;
mod experts;
mod linear;
mod matrix;
mod product;

pub use burn_offload_kernels::routing::Routing;
pub use embedding::embedding;
pub use experts::{Experts, routed_experts};
pub use linear::linear;
pub use matrix::Matrix;
