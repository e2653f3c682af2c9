//! What burn-offload's examples, tests and benchmarks share, apart from models.

mod flux_names;
mod memory;
mod outputs;
pub mod routing;
pub mod testing;
pub mod timing;

pub use burn_offload_text::{Files, exit_with, progress_bar, read_json};
pub use flux_names::flux_mapping;
pub use memory::{anonymous_memory, resident_memory};
pub use outputs::Inputs;
