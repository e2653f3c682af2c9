//! CUDA kernels for attention, matmuls, convolutions and layer norms in bf16 and f16.
//!
//! This package knows no tensor library. A front end describes an [`Op`], asks [`choose`] for a
//! [`Kernel`], and launches it on device memory that it wraps in a [`cuda::Buffer`].

mod choice;
pub mod cuda;
mod op;
#[cfg(test)]
mod tests;

pub use choice::{Card, Kernel, choose};
pub use op::{AttentionOp, ConvOp, LayerNormOp, LinearOp, LoraFactors, Op, Spec};
