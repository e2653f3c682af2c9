//! The families of models. Each reads its settings as transformers and llama.cpp do, and describes
//! its layers.

mod gemma;
mod gpt_oss;
mod json;
mod llama;
mod qwen3_5;

use anyhow::{Context, Result, anyhow};
use burn_offload_core::storage::Checkpoint;
use burn_offload_hub::{Files, read_json};

use super::gguf::Metadata;
use crate::architecture::Architecture;
use crate::config::DecoderConfig;
use json::Json;

const FAMILIES: [Family; 5] =
    [llama::FAMILY, qwen3_5::FAMILY, gemma::GEMMA_3, gemma::GEMMA_4, gpt_oss::FAMILY];

struct Family {
    /// Its names in `config.json`, and in GGUF.
    model_types: &'static [&'static str],
    architectures: &'static [&'static str],
    from_json: fn(&mut Json) -> Result<Architecture, String>,
    from_gguf: fn(&mut Metadata) -> Result<Architecture>,
}

impl Architecture {
    /// From a `config.json`.
    pub fn read(files: &Files) -> Result<Self> {
        read_config(files, &FAMILIES, |family, json| (family.from_json)(json))
    }

    /// Without `has_values` only the file's header is read, and the result serves only to describe it.
    pub fn of_gguf(file: &Checkpoint, has_values: bool) -> Result<Self> {
        let mut metadata = Metadata::new(file, has_values)?;
        let name = &*metadata.architecture;
        let family =
            FAMILIES.iter().find(|it| it.architectures.contains(&name)).with_context(|| {
                let known = FAMILIES.map(|it| it.architectures).concat().join(", ");
                format!("its architecture is `{name}`, and only {known} are supported")
            })?;
        let architecture = (family.from_gguf)(&mut metadata)?;
        metadata.finish(architecture)
    }
}

impl DecoderConfig {
    /// From the `config.json` of a Llama or a near relative.
    pub fn read(files: &Files) -> Result<Self> {
        read_config(files, &[llama::FAMILY], |_, json| llama::settings(json))
    }
}

fn read_config<T>(
    files: &Files,
    families: &[Family],
    read: impl FnOnce(&Family, &mut Json) -> Result<T, String>,
) -> Result<T> {
    let path = files.path("config.json")?;
    let (mut json, refuse) =
        (Json::new(read_json(&path)?), |it| anyhow!("{}: {it}", path.display()));
    let name = &*json.model_type;
    let family = families.iter().find(|it| it.model_types.contains(&name)).ok_or_else(|| {
        let known = Vec::from_iter(families.iter().map(|it| it.model_types)).concat().join(", ");
        refuse(format!("`model_type` is `{name}`, and only {known} are supported"))
    })?;
    let settings = read(family, &mut json).map_err(refuse)?;
    let unread = json.finish().map_err(refuse)?;
    if !unread.is_empty() {
        tracing::warn!(
            "{} sets `{}`, which its `model_type` does not have, so that has no effect",
            path.display(),
            unread.join("`, `")
        );
    }
    Ok(settings)
}

/// Refuses a size of zero, or one so large that the config must be damaged.
fn check_size(name: &str, size: usize, max: usize) -> Result<usize, String> {
    let unfit = || format!("`{name}` is {size}, and must be from 1 to {max}");
    (1..=max).contains(&size).then_some(size).ok_or_else(unfit)
}
