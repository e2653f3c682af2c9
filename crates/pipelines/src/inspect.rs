//! Describes a model from the headers of its files.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use burn_offload::Checkpoint;
use burn_offload_core::storage::Catalog;
use burn_offload_hub::{Fetch, Files, Location, consistently, read_json};
use serde::Serialize;
use serde_json::Value;

use crate::error::caught;
use crate::events::OnLoadEvent;
use crate::hardware::Hardware;
use crate::model_index::ModelIndex;
use crate::{Error, RunOptions, diffusion, text};

/// What [`inspect`] finds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The model's own name for its architecture or its pipeline, if it has one.
    pub architecture: Option<String>,
    /// Whether a pipeline here can run it.
    pub supported: bool,
    /// If none can, why not.
    pub unsupported_because: Option<String>,
    /// The values in all its tensors.
    pub parameters: u64,
    /// The size of those tensors in their files.
    pub file_bytes: u64,
    /// The types that they are stored in, with the most bytes first.
    pub types: Vec<TensorType>,
    /// The size of its weights in the type that it would compute in. `None` if it cannot be loaded.
    pub model_bytes: Option<u64>,
    /// Their size as they would be held, which is less if they are packed.
    pub stored_bytes: Option<u64>,
    /// The smallest budget that it runs in.
    pub smallest_budget_bytes: Option<u64>,
}

/// A model's tensors of one type.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct TensorType {
    /// As the file format calls it, such as `BF16` or `Q4_K`.
    pub name: String,
    /// How many there are.
    pub tensors: u64,
    /// The values in them.
    pub parameters: u64,
    /// Their size in the files.
    pub bytes: u64,
}

/// What a load would come to.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub model_bytes: u64,
    pub stored_bytes: u64,
    pub smallest_budget_bytes: u64,
}

/// Describes a language model, a diffusers pipeline or one file of weights, named as for a
/// pipeline. It downloads no weights. A model that is not supported is no error, but one that is
/// damaged is.
pub fn inspect(model: impl AsRef<Path>, options: &RunOptions) -> Result<Inspection, Error> {
    caught(|| {
        let hardware = Hardware::choose(options)?;
        consistently(|| describe(model.as_ref(), options, hardware))
    })
}

fn describe(model: &Path, options: &RunOptions, hardware: Hardware) -> Result<Inspection> {
    let silent: OnLoadEvent = Arc::new(|_| ());
    let open = |files: &Files, stem: &str| {
        anyhow::Ok(Checkpoint::open(files.checkpoint(stem, Fetch::Headers)?)?)
    };
    let of_text = |source| text::measure(model, source, options, hardware);
    let of_diffusion = |sizes: Result<Sizes>| (sizes.as_ref().ok().copied(), sizes.map(drop));

    let (architecture, weights, (sizes, support)) =
        match Location::of(model, &options.hub(&silent))?.or_default_gguf()? {
            Location::File(file) => {
                let weights = Checkpoint::open(file.fetch(Fetch::Headers)?)?;
                let architecture = weights.metadata::<String>("general.architecture")?;
                let measured = match architecture {
                    _ if diffusion::Kind::of_file(&weights).is_some() => of_diffusion(
                        diffusion::measure(None, Some(weights.clone()), options, hardware),
                    ),
                    Some(_) => of_text(text::Source::of_gguf(file, weights.clone())),
                    None => (
                        None,
                        Err(anyhow!("a file of weights alone has no config; name its folder")),
                    ),
                };
                (architecture, vec![weights], measured)
            }
            Location::Folder(files) => match ModelIndex::read(&files)? {
                Some(index) => {
                    let weights = index
                        .weight_stems()
                        .map(|stem| open(&files, &stem))
                        .collect::<Result<_>>()?;
                    let sizes = diffusion::measure(Some(files), None, options, hardware);
                    (index.class().map(str::to_owned), weights, of_diffusion(sizes))
                }
                None => {
                    let config: Value = read_json(&files.path("config.json")?)?;
                    let name = config["model_type"].as_str().or(config["_class_name"].as_str());
                    let weights = vec![open(&files, "model")?];
                    (name.map(str::to_owned), weights, of_text(text::Source::Files(files)))
                }
            },
        };
    let types = types_in(&weights);
    Ok(Inspection {
        architecture,
        supported: support.is_ok(),
        unsupported_because: support.err().map(|error| format!("{error:#}")),
        parameters: types.iter().map(|it| it.parameters).sum(),
        file_bytes: types.iter().map(|it| it.bytes).sum(),
        types,
        model_bytes: sizes.map(|it| it.model_bytes),
        stored_bytes: sizes.map(|it| it.stored_bytes),
        smallest_budget_bytes: sizes.map(|it| it.smallest_budget_bytes),
    })
}

fn types_in(weights: &[Checkpoint]) -> Vec<TensorType> {
    let mut types = BTreeMap::new();
    for tensor in weights.iter().flat_map(|it| Catalog::of(it).tensors.values()) {
        let name = tensor.element.clone().map_or_else(|unusable| unusable, |it| it.name());
        let entry =
            types.entry(name.clone()).or_insert(TensorType { name, ..TensorType::default() });
        entry.tensors += 1;
        entry.parameters += tensor.shape.num_elements() as u64;
        entry.bytes += tensor.file_bytes();
    }
    let mut types = Vec::from_iter(types.into_values());
    types.sort_by_key(|it| std::cmp::Reverse(it.bytes));
    types
}
