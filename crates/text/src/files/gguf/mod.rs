//! A decoder as llama.cpp stores it: its config in the metadata, and its tensors under other names.

mod generation;
mod metadata;
mod names;
mod special_tokens;
mod vocabulary;

use anyhow::{Context, Result};
use burn_offload_core::storage::Checkpoint;
use serde::de::DeserializeOwned;

pub(crate) use metadata::Metadata;
pub use names::{adapter_mapping, has_interleaved_heads, mapping};
pub use vocabulary::vocabulary;

fn required<T: DeserializeOwned>(file: &Checkpoint, key: &str) -> Result<T> {
    file.metadata(key)?.with_context(|| format!("its metadata has no `{key}`"))
}
