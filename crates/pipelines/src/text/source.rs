//! Where a language model comes from, and its parts from there.

use std::path::Path;

use anyhow::{Context, Result, bail};
use burn_offload::{Checkpoint, Mapping};
use burn_offload_hub::{Fetch, Files, HubOptions, Location, WeightsFile};
use burn_offload_text::config::DecoderConfig;
use burn_offload_text::{Vocabulary, chat, gguf};

use super::names;
use super::weights::Weights;
use crate::model_index::ModelIndex;

pub(crate) enum Source {
    Files(Files),
    /// The checkpoint may have only the file's header, if that is still on the hub.
    Gguf(WeightsFile, Box<Checkpoint>),
}

impl Source {
    pub fn open(model: &Path, hub: &HubOptions, fetch: Fetch) -> Result<Self> {
        match Location::of(model, hub)?.or_default_gguf()? {
            Location::Folder(files) => Ok(Self::Files(files)),
            Location::File(file) => {
                let header = Checkpoint::open(file.fetch(fetch)?)?;
                Ok(Self::of_gguf(file, header))
            }
        }
    }

    pub fn of_gguf(file: WeightsFile, header: Checkpoint) -> Self {
        Self::Gguf(file, Box::new(header))
    }

    pub fn config(&self) -> Result<DecoderConfig> {
        match self {
            Self::Files(files) => {
                if files.first_of(&["config.json"])?.is_none()
                    && let Some(index) = ModelIndex::read(files)?
                {
                    bail!(
                        "this is the diffusers pipeline `{}`, and no language model",
                        index.class().unwrap_or_default()
                    );
                }
                DecoderConfig::read(files)
            }
            Self::Gguf(file, header) => {
                gguf::config(header, file.is_local()).with_context(|| as_gguf(header))
            }
        }
    }

    pub fn vocabulary(&self) -> Result<Vocabulary> {
        match self {
            Self::Files(files) => Vocabulary::open(files),
            Self::Gguf(_, header) => gguf::vocabulary(header).with_context(|| as_gguf(header)),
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
            Self::Gguf(_, header) => gguf::has_interleaved_heads(header),
        };
        names::with_renamings(gguf::mapping(config, is_interleaved), config)
    }

    pub fn has_local_weights(&self) -> bool {
        match self {
            Self::Files(files) => files.has_local_checkpoint("model"),
            Self::Gguf(file, _) => file.is_local(),
        }
    }

    pub(super) fn weights(&self, config: &DecoderConfig, fetch: Fetch) -> Result<Weights> {
        match self {
            Self::Files(files) => {
                Weights::of_safetensors(&files.checkpoint("model", fetch)?, config)
            }
            Self::Gguf(_, header) if fetch == Fetch::Headers => {
                Weights::of_gguf((**header).clone(), config)
            }
            Self::Gguf(file, _) => {
                // Some of the config is in a tensor, which a header alone does not have.
                let whole = Checkpoint::open(file.fetch(Fetch::Whole)?)?;
                let config = gguf::config(&whole, true).with_context(|| as_gguf(&whole))?;
                Weights::of_gguf(whole, &config)
            }
        }
    }
}

fn as_gguf(file: &Checkpoint) -> String {
    let name = file.files().next().and_then(Path::file_name).unwrap_or_default();
    format!("cannot run {} as a GGUF model", name.display())
}
