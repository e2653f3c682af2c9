//! Tells which of diffusers' pipelines a folder holds.

use anyhow::{Result, ensure};
use burn_offload_hub::{Files, read_json};
use serde_json::{Map, Value};

const SUPPORTED: [&str; 1] = ["FluxPipeline"];

/// `model_index.json`.
pub(crate) struct ModelIndex(Map<String, Value>);

impl ModelIndex {
    pub fn read(files: &Files) -> Result<Option<Self>> {
        files.optional("model_index.json")?.map(|path| read_json(&path).map(Self)).transpose()
    }

    pub fn class(&self) -> &str {
        self.0.get("_class_name").and_then(Value::as_str).unwrap_or(SUPPORTED[0])
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            SUPPORTED.contains(&self.class()),
            "the pipeline `{}` is not supported. Pictures come from `{}`",
            self.class(),
            SUPPORTED.join("`, `")
        );
        Ok(())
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
