//! The CUDA transport over a stand-in for the driver, which needs no GPU.

mod compiling;
mod decoding;
mod opening;
mod refusals;
mod toolkit;

use burn_offload_support::testing::stand_in::{Run, StandIn};
