#![doc = include_str!("../README.md")]
#![deny(missing_docs)]
#![deny(clippy::undocumented_unsafe_blocks)]

mod backend;
mod config;
mod error;
mod kernels;
mod model;
mod offload;
mod report;
mod runtime;
mod size;
mod storage;
#[cfg(test)]
mod tests;
mod text;
mod transport;

use burn_offload_core::engine;

pub use backend::{Aliasing, OffloadBackend, OffloadQuantizedTensor, OffloadTensor};
pub use config::OffloadConfig;
pub use error::Error;
pub use kernels::Kernels;
pub use model::{
    DryRun, Grouping, LoadProgress, Loader, ModelOptions, ModuleSize, Placement, Refused,
    StorageFormat, WeightPlan, WeightSource,
};
pub use offload::Offload;
pub use report::{ModelReport, Report};
pub use size::MemorySize;
pub use storage::Checkpoint;
pub use transport::TransportKind;
