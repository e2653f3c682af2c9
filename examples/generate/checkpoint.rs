//! The weights of a Hugging Face checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_offload::Checkpoint;
use burn_store::{ModuleSnapshot, ModuleStore, SafetensorsStore, TensorSnapshot};
use serde::Deserialize;

use crate::files::Files;
use crate::shared::read_json;

const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// From the names in a checkpoint to the model's paths.
const RENAMINGS: [(&str, &str); 2] = [(r"^model\.", ""), (r"norm\.weight$", "norm.gamma")];

/// A checkpoint's files, all on this machine.
pub struct Weights {
    /// The one file, or the index.
    main: PathBuf,
    shards: Vec<PathBuf>,
}

impl Weights {
    pub fn fetch(files: &Files) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        let found = files.first_of(&[SINGLE_FILE, INDEX])?;
        let (name, main) = found.with_context(|| files.lacks(SINGLE_FILE))?;
        if name == SINGLE_FILE {
            return Ok(Self { shards: vec![main.clone()], main });
        }
        let names: BTreeSet<_> = read_json::<Index>(&main)?.weight_map.into_values().collect();
        let fetch = |name: &String| {
            let is_plain = Path::new(name).file_name().is_some_and(|last| last == name.as_str());
            ensure!(is_plain, "{INDEX} names `{name}`, which is outside its folder");
            files.path(name)
        };
        Ok(Self { shards: names.iter().map(fetch).collect::<Result<_>>()?, main })
    }

    /// For streaming straight from the files.
    pub fn in_place(&self) -> Result<Checkpoint> {
        let (from, to) = RENAMINGS[0];
        Ok(Checkpoint::open(&self.main)?.with_key_remapping(from, to)?.with_pytorch_layout())
    }

    /// Loads the whole model through Burn's own store, converting it to `dtype`.
    pub fn fill<B: Backend, M: Module<B>>(&self, mut model: M, dtype: DType) -> Result<M> {
        let mut tensors = Vec::new();
        for path in &self.shards {
            let store = SafetensorsStore::from_file(path);
            let mut store =
                RENAMINGS.iter().fold(store, |it, &(from, to)| it.with_key_remapping(from, to));
            let found = store.get_all_snapshots().map_err(|error| {
                anyhow!(
                    "Burn's store cannot read {} ({error}). Fetch it again if it is damaged, or \
                     drop `--no-offload` if it holds fp8",
                    path.display()
                )
            })?;
            for (name, tensor) in found {
                ensure!(tensor.dtype.is_float(), "`{name}` is {:?}, not a float", tensor.dtype);
                tensors.push(converted(tensor, dtype));
            }
        }
        let result = model.apply(tensors, None, None, false);
        if let Some(error) = result.errors.first() {
            bail!("the weights do not match config.json: {error}");
        }
        if let [(first, _), others @ ..] = &result.missing[..] {
            bail!(
                "the checkpoint lacks `{first}` and {} more of config.json's weights",
                others.len()
            );
        }
        Ok(model)
    }
}

fn converted(tensor: &TensorSnapshot, dtype: DType) -> TensorSnapshot {
    let read = tensor.clone_data_fn();
    TensorSnapshot::from_closure(
        Rc::new(move || Ok(read()?.convert_dtype(dtype))),
        dtype,
        tensor.shape.clone(),
        tensor.path_stack.clone().unwrap_or_default(),
        tensor.container_stack.clone().unwrap_or_default(),
        tensor.tensor_id.unwrap_or_default(),
    )
}
