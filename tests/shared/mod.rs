//! Tests that both front ends must pass. Each compiles them over its own `crate::front`, which has
//! its version's types.

pub mod adapters;
mod cast_files;
pub mod layer;
mod shards;
mod ties;
mod unused;
