//! Tells which of diffusers' pipelines a folder holds.

use anyhow::Result;
use burn_offload_hub::{Files, read_json};
use serde_json::{Map, Value};

/// `model_index.json`.
pub(crate) struct ModelIndex(Map<String, Value>);

impl ModelIndex {
    pub fn read(files: &Files) -> Result<Option<Self>> {
        files.optional("model_index.json")?.map(|path| read_json(&path).map(Self)).transpose()
    }

    pub fn class(&self) -> Option<&str> {
        self.setting("_class_name")?.as_str()
    }

    /// Returns `None` for a null too.
    pub fn setting(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|it| !it.is_null())
    }

    /// What the names of each model's weights begin with, such as `vae/diffusion_pytorch_model`.
    pub fn weight_stems(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|(folder, entry)| {
            let (library, class) = (entry[0].as_str()?, entry[1].as_str()?);
            let has_weights = !["Tokenizer", "Scheduler", "Processor", "Extractor"]
                .iter()
                .any(|it| class.contains(it));
            let is_plain = folder.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
            let stem = if library == "diffusers" { "diffusion_pytorch_model" } else { "model" };
            (has_weights && is_plain).then(|| format!("{folder}/{stem}"))
        })
    }
}
