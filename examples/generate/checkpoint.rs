//! The weights of a Hugging Face checkpoint.

use std::rc::Rc;

use anyhow::{Result, anyhow, bail, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_offload::Checkpoint;
use burn_offload_models::{Llama, LlamaConfig};
use burn_offload_support::Files;
use burn_store::{ModuleSnapshot, ModuleStore, SafetensorsStore, TensorSnapshot};
use regex::{Regex, RegexSet};

const TABLE: &str = "embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
/// From the names in a checkpoint to the model's paths. A base model that was saved without its
/// head has no prefix, and transformers 5 can save Granite's experts under names of its own.
const RENAMINGS: [(&str, &str); 4] = [
    (r"^model\.", ""),
    (r"moe\.experts\.gate_up_proj$", "moe.input_linear.weight"),
    (r"moe\.experts\.down_proj$", "moe.output_linear.weight"),
    (r"moe\.router\.weight$", "moe.router.layer.weight"),
];
/// `with_pytorch_layout` does this for a checkpoint that is streamed.
const GAINS: (&str, &str) = (r"norm\.weight$", "norm.gamma");

/// A checkpoint whose files are all on this machine.
pub struct Weights(Checkpoint);

impl Weights {
    pub fn fetch(files: &Files) -> Result<Self> {
        let mut checkpoint = Checkpoint::open(files.checkpoint("model")?)?;
        for (from, to) in RENAMINGS {
            let pattern = Regex::new(from)?;
            if checkpoint.keys().any(|key| pattern.is_match(key)) {
                checkpoint = checkpoint.with_key_remapping(from, to)?;
            }
        }
        Ok(Self(checkpoint.with_pytorch_layout()))
    }

    /// The model for these weights. As in transformers, a head that the checkpoint holds is used
    /// even if the config ties it to the table, and either one can stand for both.
    pub fn model<B: Backend>(&self, config: &LlamaConfig, device: &B::Device) -> Result<Llama<B>> {
        let [has_table, has_head] = [TABLE, HEAD].map(|name| self.0.keys().any(|it| it == name));
        ensure!(
            has_head || !has_table || config.tie_word_embeddings,
            "the checkpoint lacks `{HEAD}`, and config.json does not tie it to `{TABLE}`; set \
             `tie_word_embeddings` there if it should"
        );
        Ok(match has_head && config.tie_word_embeddings {
            true => config.init_with_tied_head(device),
            false => config.init(device),
        })
    }

    /// For streaming straight from the files.
    pub fn in_place(&self) -> &Checkpoint {
        &self.0
    }

    /// Loads the whole model through Burn's own store, converting it to `dtype`.
    pub fn fill<B: Backend, M: Module<B>>(
        &self,
        mut model: M,
        dtype: DType,
        is_tied: bool,
        allow_unused: &[String],
    ) -> Result<M> {
        let mut tensors = Vec::new();
        for path in self.0.files() {
            let store = SafetensorsStore::from_file(path);
            let mut store = RENAMINGS
                .iter()
                .chain([&GAINS])
                .fold(store, |it, &(from, to)| it.with_key_remapping(from, to));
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
        if !tensors.iter().any(|it| it.full_path() == TABLE) {
            let head = tensors.iter().find(|it| it.full_path() == HEAD).cloned();
            let path_stack = Some(TABLE.split('.').map(str::to_owned).collect());
            tensors.extend(head.filter(|_| is_tied).map(|mut table| {
                table.path_stack = path_stack;
                table
            }));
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
        let allowed = RegexSet::new(allow_unused)?;
        let is_allowed =
            |it: &str| allowed.is_match(it) || allowed.is_match(&format!("model.{it}"));
        let mut unused = result.unused;
        unused.retain(|name| !name.ends_with("rotary_emb.inv_freq") && !is_allowed(name));
        if !unused.is_empty() {
            tracing::warn!(
                "the model does not use {} of its checkpoint's tensors, so its results may be \
                 wrong: `{}`. Check config.json, or name them with --allow-unused",
                unused.len(),
                unused.join("`, `")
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
