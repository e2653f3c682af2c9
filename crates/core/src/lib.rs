//! The parts of `burn-offload` that know nothing of Burn.
//!
//! Use `burn-offload` itself. Only the types that it re-exports from here are stable.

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
