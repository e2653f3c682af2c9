//! What burn-offload's tests and benchmarks share, apart from models.

mod memory;
pub mod routing;
pub mod testing;
pub mod timing;

pub use memory::{anonymous_memory, resident_memory};
