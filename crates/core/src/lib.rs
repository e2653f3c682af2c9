//! The parts of `burn-offload` that know nothing of Burn.
//!
//! Use `burn-offload` or `burn-offload-22`. Only the types that they re-export from here are
//! stable.

#![deny(clippy::undocumented_unsafe_blocks)]

#[deny(missing_docs)]
mod config;
pub mod device;
#[deny(missing_docs)]
pub mod dry_run;
mod engine;
#[deny(missing_docs)]
pub mod error;
pub mod grouping;
pub mod model;
#[deny(missing_docs)]
mod report;
pub mod runtime;
#[deny(missing_docs)]
pub mod size;
pub mod storage;
pub mod tensor;
mod text;

pub use config::OffloadConfig;
pub use error::Error;
pub use report::{ModelReport, Report};
pub use size::MemorySize;
