//! Everything about a language model but its layers: its config, its tokenizer and chat template,
//! and how its tokens are chosen. It has no Burn, and so serves either version.

pub mod architecture;
pub mod config;
pub mod decoding;
#[cfg(feature = "files")]
mod files;

#[cfg(feature = "files")]
pub use files::*;
