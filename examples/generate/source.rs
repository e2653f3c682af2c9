//! Where a model comes from, and its parts from there.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use burn_offload::{Checkpoint, Mapping};
use burn_offload_text::config::DecoderConfig;
use burn_offload_text::{Files, Vocabulary, chat};

use crate::checkpoint::Weights;
use crate::{gguf, names};

pub enum Source {
    Files(Files),
    Gguf(PathBuf, Box<Checkpoint>),
}

impl Source {
    pub fn open(model: &str) -> Result<Self> {
        let path = Path::new(model);
        let has_ending = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf"));
        Ok(match path.is_file() || (has_ending && !path.is_dir()) {
            true => Self::Gguf(path.to_owned(), Box::new(Checkpoint::open(path)?)),
            false => Self::Files(Files::open(model)?),
        })
    }

    /// As [`Files::consistently`].
    pub fn consistently(&self, read: impl Fn() -> Result<()>) -> Result<()> {
        match self {
            Self::Files(files) => files.consistently(read),
            Self::Gguf(..) => read(),
        }
    }

    pub fn config(&self) -> Result<DecoderConfig> {
        match self {
            Self::Files(files) => DecoderConfig::read(files),
            Self::Gguf(path, file) => gguf::config(file).with_context(|| as_gguf(path)),
        }
    }

    pub fn vocabulary(&self) -> Result<Vocabulary> {
        match self {
            Self::Files(files) => Vocabulary::open(files),
            Self::Gguf(path, file) => gguf::vocabulary(file).with_context(|| as_gguf(path)),
        }
    }

    pub fn chat_template(&self, vocabulary: &Vocabulary) -> Result<Option<String>> {
        match self {
            Self::Files(files) => chat::template(files, &vocabulary.settings),
            Self::Gguf(..) => Ok(vocabulary.settings["chat_template"].as_str().map(str::to_owned)),
        }
    }

    /// For adapters, which may have transformers' names or llama.cpp's, whatever the model has.
    pub fn adapter_mapping(&self, config: &DecoderConfig) -> Mapping {
        let is_interleaved = match self {
            // llama.cpp interleaves all families but Qwen's.
            Self::Files(_) => !(config.qkv_bias || config.qk_norm),
            Self::Gguf(_, file) => gguf::has_interleaved_heads(file),
        };
        names::with_renamings(gguf::mapping(config, is_interleaved), config)
    }

    pub fn has_local_weights(&self) -> bool {
        match self {
            Self::Files(files) => files.has_local_checkpoint("model"),
            Self::Gguf(..) => true,
        }
    }

    pub fn weights(&self, config: &DecoderConfig) -> Result<Weights> {
        match self {
            Self::Files(files) => Weights::fetch(files, config),
            Self::Gguf(_, file) => Weights::of_gguf((**file).clone(), config),
        }
    }
}

fn as_gguf(path: &Path) -> String {
    format!("cannot run {} as a GGUF model", path.display())
}
