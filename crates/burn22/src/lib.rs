//! Runs a Burn 0.22 model within a memory budget for its weights.
//!
//! ```
//! use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
//! use burn::tensor::{Device, Tensor};
//! use burn_offload_22::{Error, Offload, OffloadConfig};
//!
//! let device = Device::flex();
//! let offload = Offload::new(&device, OffloadConfig::new().with_weight_budget("1MiB".parse()?))?;
//! // For real weights: `offload.load(model, Checkpoint::open(path)?)?`.
//! let model = offload.apply(TransformerEncoderConfig::new(128, 512, 4, 4).init(&device))?;
//!
//! let output = model.forward(TransformerEncoderInput::new(Tensor::ones([1, 4, 128], &device)));
//! assert!(offload.report().peak_weight_bytes <= 1 << 20);
//! # Ok::<_, Error>(())
//! ```
//!
//! Each `Param::val()` of an offloaded parameter brings its weight in. The [`ops`] take the parameter
//! itself, and move less. Any other way to its values ends in a panic.
//!
//! Flex needs no feature. Turn on `cuda` or `wgpu` for those devices, and `cube` for any other of
//! CubeCL's.

#![deny(missing_docs)]
#![deny(clippy::undocumented_unsafe_blocks)]

mod convert;
#[cfg(feature = "cube")]
mod cube;
mod deferred;
mod device;
mod format;
mod hook;
mod kernels;
mod model;
mod offload;
pub mod ops;
mod stub;
mod term;
mod weight;

pub use burn_offload_core::device::TransportKind;
pub use burn_offload_core::dry_run::{DryRun, ModuleSize, Placement, WeightPlan};
pub use burn_offload_core::grouping::Grouping;
pub use burn_offload_core::model::{LoadProgress, Refused};
pub use burn_offload_core::storage::{Adapter, Checkpoint, Mapping};
pub use burn_offload_core::{Error, MemorySize, ModelReport, OffloadConfig, Report};
pub use burn_offload_kernels::Kernels;
pub use format::StorageFormat;
pub use kernels::set_kernels;
pub use model::{AdapterHandle, Loader, WeightSource};
pub use offload::Offload;

/// How one model is offloaded. Pass them to [`Offload::with_options`].
pub type ModelOptions = burn_offload_core::model::ModelOptions<StorageFormat>;
