//! burn-offload's kernels: CUDA C for the ops in [`Op`], and a product of a few rows for the CPU.
//!
//! This package knows no tensor library. A front end describes an [`Op`], asks [`choose`] for a
//! [`Kernel`], and launches it on device memory that it wraps in a [`cuda::Buffer`].

pub mod bank;
mod choice;
pub mod cpu;
pub mod cuda;
mod op;
pub mod routing;
mod settings;
#[cfg(test)]
mod tests;
mod weight;

pub use choice::{Card, Kernel, choose};
pub use op::{
    Activation, AttentionOp, BankLayout, CachedAttentionOp, ConvOp, ExpertsOp, ExpertsStep,
    GatedDeltaOp, LayerNormOp, LinearOp, LoraFactors, Norm, Op, Projection, RmsNormOp,
    RotatePairsOp, Spec, VisibleKeys,
};
pub use settings::{Devices, Kernels, Setting};
pub use weight::WeightLayout;
