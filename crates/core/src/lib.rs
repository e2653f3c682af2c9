//! The parts of `burn-offload` that know nothing of Burn.
//!
//! Use `burn-offload` itself. Only the types that it re-exports from here are stable.

pub mod engine;
