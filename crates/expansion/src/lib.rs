//! The kernel that turns a packed weight into an ordinary tensor. Its one source is compiled for
//! the CubeCL of each Burn, and tested by each of the two front ends.

#![cfg(any(feature = "cubecl10", feature = "cubecl11"))]
#![deny(clippy::undocumented_unsafe_blocks)]
#![allow(clippy::duplicate_mod)]

mod launch;
mod recipe;
#[cfg(feature = "cubecl10")]
pub mod v10;
#[cfg(feature = "cubecl11")]
pub mod v11;

pub use recipe::output_bytes;
