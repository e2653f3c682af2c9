#![doc = include_str!("../README.md")]
#![deny(missing_docs)]
#![deny(clippy::undocumented_unsafe_blocks)]

mod backend;
mod convert;
mod device;
mod kernels;
mod model;
mod offload;
mod runtime;
#[cfg(test)]
mod tests;

pub use backend::{Aliasing, OffloadBackend, OffloadQuantizedTensor, OffloadTensor};
pub use burn_offload_core::device::TransportKind;
pub use burn_offload_core::dry_run::{DryRun, ModuleSize, Placement, WeightPlan};
pub use burn_offload_core::grouping::Grouping;
pub use burn_offload_core::model::{LoadProgress, Refused};
pub use burn_offload_core::storage::{Adapter, Checkpoint, Mapping};
pub use burn_offload_core::{Error, MemorySize, ModelReport, OffloadConfig, Report};
pub use burn_offload_kernels::Kernels;
#[doc(inline)]
pub use burn_offload_ops as ops;
pub use model::{AdapterHandle, Loader, StorageFormat, WeightSource};
pub use offload::Offload;

/// How one model is offloaded. Pass them to [`Offload::with_options`].
pub type ModelOptions = burn_offload_core::model::ModelOptions<StorageFormat>;
