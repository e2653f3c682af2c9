//! The weights of a Hugging Face checkpoint or a GGUF file.

use std::path::Path;
use std::rc::Rc;

use anyhow::{Result, anyhow, bail, ensure};
use burn::module::ParamId;
use burn::prelude::*;
use burn::tensor::DType;
use burn_offload::{Checkpoint, DryRun, Loader};
use burn_offload_core::model::Filled;
use burn_offload_models::decoder::{Decoder, DecoderConfig, ExpertLayout};
use burn_offload_text::gguf;
use burn_store::{ModuleSnapshot, ModuleStore, SafetensorsStore, TensorSnapshot};
use regex::{Regex, RegexSet};

use super::names;

const TABLE: &str = "embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
/// `with_pytorch_layout` does this for a checkpoint that is streamed.
const GAINS: (&str, &str) = (r"norm\.weight$", "norm.gamma");

/// A checkpoint under the decoder's names.
pub(super) struct Weights {
    pub checkpoint: Checkpoint,
    pub config: DecoderConfig,
    is_gguf: bool,
}

impl Weights {
    pub fn of_safetensors(path: &Path, config: &DecoderConfig) -> Result<Self> {
        let mut checkpoint = Checkpoint::open(path)?;
        for [from, to] in names::patterns(config) {
            let pattern = Regex::new(&from)?;
            if checkpoint.keys().any(|key| pattern.is_match(key)) {
                checkpoint = checkpoint.with_key_remapping(&from, &to)?;
            }
        }
        let is_stacked = checkpoint.keys().any(|key| key.contains(".moe.stacks."));
        let expert_layout = if is_stacked { ExpertLayout::Fused } else { ExpertLayout::Separate };
        let config = DecoderConfig { expert_layout, ..config.clone() };
        Self { checkpoint: checkpoint.with_pytorch_layout(), config, is_gguf: false }.checked()
    }

    pub fn of_gguf(file: Checkpoint, config: &DecoderConfig) -> Result<Self> {
        let mapping = gguf::mapping(config, gguf::has_interleaved_heads(&file));
        let checkpoint = file.with_mapping(&mapping)?.with_pytorch_layout();
        Self { checkpoint, config: config.clone(), is_gguf: true }.checked()
    }

    /// Refuses a config with far more experts than the files have, before a model of it is built.
    fn checked(self) -> Result<Self> {
        let Self { checkpoint, config, .. } = &self;
        let layers = (0..config.num_hidden_layers).filter(|&layer| config.is_sparse(layer)).count();
        let (experts, tensors) = (layers * config.num_local_experts, checkpoint.keys().count());
        ensure!(
            config.expert_layout != ExpertLayout::Separate || experts <= tensors,
            "the config has {experts} experts in all, and the checkpoint only {tensors} tensors"
        );
        Ok(self)
    }

    pub fn dry_run<B: Backend>(
        &self,
        loader: &Loader<B>,
        has_adapters: bool,
        device: &B::Device,
    ) -> Result<DryRun> {
        Ok(loader.dry_run_from(self.model(has_adapters, device)?, &self.checkpoint)?)
    }

    /// The model for these weights. As in transformers, a head that the checkpoint holds is used
    /// even if the config ties it to the table, and either one can stand for both. With
    /// adapters, a tied head needs a path of its own.
    pub fn model<B: Backend>(&self, has_adapters: bool, device: &B::Device) -> Result<Decoder<B>> {
        let config = &self.config;
        let [has_table, has_head] =
            [TABLE, HEAD].map(|name| self.checkpoint.keys().any(|it| it == name));
        ensure!(
            has_head || !has_table || config.tie_word_embeddings,
            "the checkpoint lacks `{HEAD}`, and config.json does not tie it to `{TABLE}`; set \
             `tie_word_embeddings` there if it should"
        );
        Ok(match (has_head || has_adapters) && config.tie_word_embeddings {
            true => Decoder::with_tied_head(config, device),
            false => Decoder::new(config, device),
        })
    }

    /// Loads the whole model through Burn's own means, converting it to `dtype`.
    pub fn resident<B: Backend>(
        &self,
        dtype: DType,
        allow_unused: &[String],
        device: &B::Device,
    ) -> Result<Decoder<B>> {
        let (mut model, is_tied) = (self.model(false, device)?, self.config.tie_word_embeddings);
        let mut tensors = if self.is_gguf { self.expanded(dtype)? } else { self.stored(dtype)? };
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
        let filled = Filled::of_paths(result.applied.iter(), Default::default(), unused, None);
        filled.refuse_dropped()?;
        let unused = filled.unused;
        if !unused.is_empty() {
            tracing::warn!(
                "the model does not use {} of its checkpoint's tensors, so its results may be \
                 wrong: `{}`. Check config.json, or name them with `RunOptions::allow_unused`",
                unused.len(),
                unused.join("`, `")
            );
        }
        Ok(model)
    }

    fn stored(&self, dtype: DType) -> Result<Vec<TensorSnapshot>> {
        let mut tensors = Vec::new();
        for path in self.checkpoint.files() {
            let store = SafetensorsStore::from_file(path);
            let mut store = (names::patterns(&self.config).into_iter())
                .fold(store, |it, [from, to]| it.with_key_remapping(from, to))
                .with_key_remapping(GAINS.0, GAINS.1);
            let found = store.get_all_snapshots().map_err(|error| {
                anyhow!(
                    "Burn's store cannot read {} ({error}). Fetch it again if it is damaged, or \
                     drop `TextOptions::resident` if it holds fp8",
                    path.display()
                )
            })?;
            for (name, tensor) in found {
                ensure!(tensor.dtype.is_float(), "`{name}` is {:?}, not a float", tensor.dtype);
                tensors.push(converted(tensor, dtype));
            }
        }
        Ok(tensors)
    }

    /// Burn has no store for GGUF.
    fn expanded(&self, dtype: DType) -> Result<Vec<TensorSnapshot>> {
        let file = self.checkpoint.clone().with_key_remapping(GAINS.0, GAINS.1)?;
        let snapshot = |key: &str| {
            let data = TensorData::new(
                file.values(key)?,
                file.shape(key).expect("it was listed").to_vec(),
            );
            let path = key.split('.').map(str::to_owned).collect();
            Ok(TensorSnapshot::from_data(
                data.convert_dtype(dtype),
                path,
                Vec::new(),
                ParamId::new(),
            ))
        };
        file.keys().filter(|&key| key != gguf::ROPE_DIVISORS).map(snapshot).collect()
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
