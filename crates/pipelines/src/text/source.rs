//! Where a language model comes from, and its parts from there.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn_offload::{Adapter, Checkpoint};
use burn_offload_core::storage::Layer;
use burn_offload_hub::{Fetch, Files, HubOptions, Location, WeightsFile};
use burn_offload_text::architecture::Architecture;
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

    pub fn config(&self) -> Result<Architecture> {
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
                Architecture::read(files)
            }
            Self::Gguf(file, header) => {
                Architecture::of_gguf(header, file.is_local()).with_context(|| as_gguf(header))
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

    /// An adapter may have transformers' names or llama.cpp's, whatever the model has.
    pub fn fit_adapter(&self, adapter: Adapter, model: &Architecture) -> Result<Adapter> {
        let is_interleaved = match self {
            // llama.cpp interleaves only where neither norms nor biases of their own tell a family.
            Self::Files(_) => model
                .attentions()
                .all(|it| !(it.has_norms || it.has_sinks || it.has_biases == [true, false])),
            Self::Gguf(_, header) => gguf::has_interleaved_heads(header),
        };
        if let Some(delta) = model.delta().filter(|it| it.key_heads < it.value_heads) {
            let (path, layers) = Layer::all_of(&adapter);
            let foreign = match delta.is_as_in_gguf {
                true => &["linear_attn"][..],
                false => &[".ssm_", ".attn_qkv", ".attn_gate"],
            };
            ensure!(
                !layers.iter().any(|(key, _)| foreign.iter().any(|it| key.contains(it))),
                "{} changes recurrent layers, whose heads have another order in GGUF than in \
                 safetensors. Use an adapter and a model of the same format",
                path.display()
            );
        }
        let mapping = names::with_renamings(gguf::adapter_mapping(model, is_interleaved), model);
        Ok(adapter.with_mapping(&names::with_gates_apart(mapping, model))?)
    }

    pub fn has_local_weights(&self) -> bool {
        match self {
            Self::Files(files) => files.has_local_checkpoint("model"),
            Self::Gguf(file, _) => file.is_local(),
        }
    }

    pub(super) fn weights(&self, config: &Architecture, fetch: Fetch) -> Result<Weights> {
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
                let config =
                    Architecture::of_gguf(&whole, true).with_context(|| as_gguf(&whole))?;
                Weights::of_gguf(whole, &config)
            }
        }
    }
}

fn as_gguf(file: &Checkpoint) -> String {
    let name = file.files().next().and_then(Path::file_name).unwrap_or_default();
    format!("cannot run {} as a GGUF model", name.display())
}
