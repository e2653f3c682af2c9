//! The weights of a Hugging Face checkpoint or a GGUF file.

use std::path::Path;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use burn::module::ParamId;
use burn::prelude::*;
use burn::tensor::DType;
use burn_offload::{Checkpoint, DryRun, Loader, Mapping, ModelOptions};
use burn_offload_core::model::Filled;
use burn_offload_models::decoder::{Architecture, Decoder, ExpertLayout};
use burn_offload_text::gguf;
use burn_store::{ModuleSnapshot, TensorSnapshot, TensorSnapshotError};
use regex::{Regex, RegexSet};

use super::names;

const TABLE: &str = "embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
/// `with_pytorch_layout` does this for a checkpoint that is streamed.
const GAINS: (&str, &str) = (r"(norm|branches\.\w+)\.weight$", "${1}.gamma");
/// The tensors that GGUF stores without an outer axis of length one, each with its rank.
const SQUEEZED: [(&str, usize); 2] = [(".taps", 3), (".shared_expert_gate.weight", 2)];
/// They are small, and rounding them would cost much precision.
const DELICATE: &str = r"\.(taps|(gate|up|down)_bias)$";

/// A checkpoint under the decoder's names.
pub(super) struct Weights {
    pub checkpoint: Checkpoint,
    pub config: Architecture,
}

impl Weights {
    pub fn of_safetensors(path: &Path, config: &Architecture) -> Result<Self> {
        let mut checkpoint = Checkpoint::open(path)?;
        let has_blocks = checkpoint.keys().any(|key| key.ends_with("_proj_blocks"));
        for [from, to] in names::patterns(config) {
            let pattern = Regex::new(&from)?;
            if checkpoint.keys().any(|key| pattern.is_match(key)) {
                checkpoint = checkpoint.with_key_remapping(&from, &to)?;
            }
        }
        let is_stacked = checkpoint.keys().any(|key| key.contains(".moe.stacks."));
        let expert_layout = match config.expert_layout {
            ExpertLayout::InterleavedColumns if has_blocks => ExpertLayout::Interleaved,
            ExpertLayout::InterleavedColumns => ExpertLayout::InterleavedColumns,
            _ if is_stacked => ExpertLayout::Fused,
            _ => ExpertLayout::Separate,
        };
        Self::new(checkpoint, Mapping::new(), Architecture { expert_layout, ..config.clone() })
    }

    pub fn of_gguf(file: Checkpoint, config: &Architecture) -> Result<Self> {
        let mapping = gguf::mapping(&file, config);
        Self::new(file, mapping, config.clone())
    }

    /// Refuses a config with far more experts than the files have, before a model of it is built.
    fn new(checkpoint: Checkpoint, mapping: Mapping, config: Architecture) -> Result<Self> {
        let (experts, tensors) = (config.expert_count(), checkpoint.keys().count());
        ensure!(
            config.expert_layout != ExpertLayout::Separate || experts <= tensors,
            "the config has {experts} experts in all, and the checkpoint only {tensors} tensors"
        );
        let checkpoint = checkpoint.with_mapping(&names::with_gates_apart(mapping, &config))?;
        Ok(Self { checkpoint: checkpoint.with_pytorch_layout(), config })
    }

    /// Adds what these weights need to the user's options.
    pub fn options(&self, options: ModelOptions) -> ModelOptions {
        // A pattern that matches nothing would be taken for a mistake.
        let is_there = |pattern: &&str| {
            Regex::new(pattern).is_ok_and(|it| self.checkpoint.keys().any(|key| it.is_match(key)))
        };
        let spares = self.config.spare_tensors.iter().map(String::as_str).filter(is_there);
        let options = spares.fold(options, ModelOptions::allow_unused);
        [DELICATE].into_iter().filter(is_there).fold(options, ModelOptions::keep_precision)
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
            has_head || !has_table || config.is_tied,
            "the checkpoint lacks `{HEAD}`, and config.json does not tie it to `{TABLE}`; set \
             `tie_word_embeddings` there if it should"
        );
        Ok(match (has_head || has_adapters) && config.is_tied {
            true => Decoder::with_tied_head(config, device),
            false => Decoder::new(config, device),
        })
    }

    /// Loads the whole model onto the plain backend, converting it to `dtype`.
    pub fn resident<B: Backend>(
        &self,
        dtype: DType,
        allow_unused: &[String],
        device: &B::Device,
    ) -> Result<Decoder<B>> {
        let (mut model, is_tied) = (self.model(false, device)?, self.config.is_tied);
        let mut tensors = self.snapshots(dtype)?;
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
        let allowed = RegexSet::new(allow_unused.iter().chain(&self.config.spare_tensors))?;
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

    /// Each is read and expanded only when the model takes it.
    fn snapshots(&self, dtype: DType) -> Result<Vec<TensorSnapshot>> {
        let file = Rc::new(self.checkpoint.clone().with_key_remapping(GAINS.0, GAINS.1)?);
        let snapshot = |key: &str| {
            let stored = file.shape(key).expect("it was listed");
            let rank =
                SQUEEZED.iter().find(|(ending, _)| key.ends_with(ending)).map_or(1, |it| it.1);
            let shape = Shape::from([&vec![1; rank.saturating_sub(stored.len())], stored].concat());
            let (file, name, own_shape) = (file.clone(), key.to_owned(), shape.clone());
            let read = move || match file.values(&name) {
                Ok(values) => Ok(TensorData::new(values, own_shape.clone()).convert_dtype(dtype)),
                Err(error) => Err(TensorSnapshotError::DataError(error.to_string())),
            };
            let path = key.split('.').map(str::to_owned).collect();
            TensorSnapshot::from_closure(
                Rc::new(read),
                dtype,
                shape,
                path,
                Vec::new(),
                ParamId::new(),
            )
        };
        Ok(file.keys().map(snapshot).collect())
    }
}
