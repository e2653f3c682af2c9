//! Fills `burn_dino`'s model from transformers' checkpoint, which has other names and keeps the
//! queries, keys and values apart.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::{
    ModuleSnapshot, ModuleStore, PyTorchToBurnAdapter, SafetensorsStore, TensorSnapshot,
};

/// From the names in the checkpoint to the model's paths.
const RENAMINGS: [(&str, &str); 10] = [
    (r"^embeddings\.", ""),
    (r"^position_embeddings", "pos_embed"),
    (r"^patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.attention", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layer_scale(\d)\.lambda1", "ls$1.gamma"),
    (r"^layernorm", "norm"),
    (r"(norm\d?)\.weight", "$1.gamma"),
    (r"(norm\d?)\.bias", "$1.beta"),
];
const JOINED: [&str; 3] = [".query.", ".key.", ".value."];

pub fn fill<B: Backend, M: Module<B>>(mut model: M, path: &Path, dtype: DType) -> Result<M> {
    let store = SafetensorsStore::from_file(path);
    let mut store = RENAMINGS.iter().fold(store, |it, &(from, to)| it.with_key_remapping(from, to));
    let stored =
        store.get_all_snapshots().map_err(|cause| anyhow!("{}: {cause}", path.display()))?;
    let read = |name: &str| {
        let tensor = stored.get(name).with_context(|| format!("the checkpoint lacks `{name}`"))?;
        anyhow::Ok(
            tensor.to_data().map_err(|cause| anyhow!("`{name}`: {cause}"))?.convert_dtype(dtype),
        )
    };

    let mut unused = Vec::new();
    for name in stored.keys().filter(|name| !JOINED[1..].iter().any(|it| name.contains(it))) {
        let mut data = read(name)?;
        for other in JOINED[1..].iter().filter(|_| name.contains(JOINED[0])) {
            data = stacked(data, read(&name.replace(JOINED[0], other))?);
        }
        let path = name.replace(JOINED[0], ".qkv.").split('.').map(str::to_owned).collect();
        let tensor = TensorSnapshot::from_data(data, path, Vec::new(), Default::default());
        let result = model.apply(vec![tensor], None, Some(Box::new(PyTorchToBurnAdapter)), false);
        if let Some(error) = result.errors.first() {
            bail!("this is not a small DINOv2: {error}");
        }
        unused.extend(result.applied.is_empty().then_some(&**name));
    }
    if !unused.is_empty() {
        let (count, names) = (unused.len(), unused.join("`, `"));
        eprintln!("warning: the model does not use {count} of its checkpoint's tensors: `{names}`");
    }
    Ok(model)
}

/// Along the first axis.
fn stacked(first: TensorData, second: TensorData) -> TensorData {
    let mut shape = first.shape.clone();
    shape[0] += second.shape[0];
    TensorData::from_bytes_vec([first.as_bytes(), second.as_bytes()].concat(), shape, first.dtype)
}
