//! Fills a model from a Hugging Face checkpoint through Burn's own store.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::{ModuleSnapshot, ModuleStore, SafetensorsStore, TensorSnapshot};
use serde::Deserialize;

use crate::files::{Files, read_json};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub struct Checkpoint {
    tensors: Vec<TensorSnapshot>,
}

impl Checkpoint {
    /// Reads only the headers. The tensors will be converted to `dtype` as they load.
    pub fn open(files: &Files, dtype: DType) -> Result<Self> {
        let mut tensors = Vec::new();
        for path in shards(files)? {
            let mut store = SafetensorsStore::from_file(&path)
                .with_key_remapping(r"^model\.", "")
                .with_key_remapping(r"norm\.weight$", "norm.gamma");
            let found = store.get_all_snapshots().map_err(|error| {
                anyhow!(
                    "{} is not a whole safetensors file ({error}); fetch it again",
                    path.display()
                )
            })?;
            for (name, tensor) in found {
                ensure!(tensor.dtype.is_float(), "`{name}` is {:?}, not a float", tensor.dtype);
                tensors.push(converted(tensor, dtype));
            }
        }
        Ok(Self { tensors })
    }

    pub fn fill<B: Backend, M: Module<B>>(self, mut model: M) -> Result<M> {
        let result = model.apply(self.tensors, None, None, false);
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

fn shards(files: &Files) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let found = files.first_of(&[SINGLE_FILE, INDEX])?;
    let (name, path) = found.with_context(|| files.lacks(SINGLE_FILE))?;
    if name == SINGLE_FILE {
        return Ok(vec![path]);
    }
    let names: BTreeSet<_> = read_json::<Index>(&path)?.weight_map.into_values().collect();
    let fetch = |name: &String| {
        let is_plain = Path::new(name).file_name().is_some_and(|last| last == name.as_str());
        ensure!(is_plain, "{INDEX} names `{name}`, which is outside its folder");
        files.path(name)
    };
    names.iter().map(fetch).collect()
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
