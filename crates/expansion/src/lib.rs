//! CubeCL kernels that read packed weights: one expands a weight, and one multiplies a few rows by it.
//! The feature `wgpu` adds a norm and attention. Their source is compiled for the CubeCL of each Burn,
//! and tested by each of the two front ends.

#![cfg(any(feature = "cubecl10", feature = "cubecl11"))]
#![deny(clippy::undocumented_unsafe_blocks)]
#![allow(clippy::duplicate_mod)]

mod launch;
mod product;
mod recipe;
#[cfg(feature = "cubecl10")]
pub mod v10;
#[cfg(feature = "cubecl11")]
pub mod v11;

pub use product::MAX_ROWS;
pub use recipe::output_bytes;
