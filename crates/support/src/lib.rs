//! What burn-offload's examples, tests and benchmarks share, apart from models.

mod files;
mod flux_names;
mod hub;
mod memory;
pub mod routing;
mod terminal;
pub mod testing;
pub mod timing;

pub use files::{Files, read_json};
pub use flux_names::flux_mapping;
pub use memory::{anonymous_memory, resident_memory};
pub use terminal::{exit_with, progress_bar};
