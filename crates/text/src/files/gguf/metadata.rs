//! The settings in the metadata that llama.cpp writes, which a family takes one by one. What is left
//! over is refused.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use burn_offload_core::storage::Checkpoint;
use serde::de::DeserializeOwned;

use super::required;
use crate::architecture::{Architecture, ExpertLayout};
use crate::config::{DecoderConfig, LayerType, RopeConfig};

/// A rotary scaling, which the config takes and the model does not.
const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// In llama.cpp they change nothing for these architectures.
const HARMLESS: &str = "vocab_size pooling_type use_parallel_residual tensor_data_layout \
    attention.layer_norm_epsilon expert_gating_func expert_weights_norm expert_weights_scale \
    rope.scaling.finetuned rope.scaling.alpha rope.scaling.yarn_log_multiplier rope.scaling.yarn_ext_factor \
    rope.scaling.yarn_attn_factor rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow";
/// They do nothing at zero.
const HARMLESS_AT_ZERO: &str = "expert_shared_count expert_shared_feed_forward_length \
    expert_group_count expert_group_used_count nextn_predict_layers leading_dense_block_count";

/// More than any head has, which the check of the config then refuses.
const MAX_DIVISORS: usize = 1 << 16;

/// The keys under an architecture's name.
pub(crate) struct Metadata<'a> {
    pub architecture: String,
    file: &'a Checkpoint,
    has_values: bool,
    unread: BTreeSet<&'a str>,
    /// The sizes that differ from layer to layer, unless the family has read them so.
    uneven: BTreeSet<&'static str>,
}

impl<'a> Metadata<'a> {
    pub fn new(file: &'a Checkpoint, has_values: bool) -> Result<Self> {
        let architecture: String = required(file, "general.architecture")?;
        let prefix = format!("{architecture}.");
        let is_in = |list: &str, key: &str| list.split_whitespace().any(|it| it == key);
        let is_zero =
            |key: &str| file.metadata(&format!("{prefix}{key}")).is_ok_and(|it| it == Some(0));
        let is_harmless =
            |key: &str| is_in(HARMLESS, key) || (is_in(HARMLESS_AT_ZERO, key) && is_zero(key));
        let keys = file.metadata_keys().filter_map(|key| key.strip_prefix(&prefix));
        let unread = keys.filter(|key| !is_harmless(key)).collect();
        Ok(Self { architecture, file, has_values, unread, uneven: BTreeSet::new() })
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.file.shape(tensor).is_some()
    }

    pub fn optional<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.unread.remove(key);
        Ok(self.file.metadata(&self.full_name(key))?)
    }

    pub fn required<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.unread.remove(key);
        required(self.file, &self.full_name(key))
    }

    /// A factor, for which zero stands for none.
    pub fn factor(&mut self, key: &str) -> Result<Option<f64>> {
        Ok(self.optional(key)?.filter(|&it| it != 0.0))
    }

    /// A size that may be listed for each layer.
    pub fn for_each_layer(&mut self, key: &str, layers: usize) -> Result<Vec<usize>> {
        self.uneven.remove(key);
        self.required(key).or_else(|_| Ok(vec![self.required(key)?; layers]))
    }

    /// Which layers slide, if the file says.
    pub fn layer_types(&mut self, config: &DecoderConfig) -> Result<Option<Vec<LayerType>>> {
        const KEY: &str = "attention.sliding_window_pattern";
        let slides = match self.optional::<Vec<bool>>(KEY) {
            Ok(slides) => slides,
            Err(_) => Some(config.ends_of_periods(self.required(KEY)?).map(|it| !it).collect()),
        };
        let types = [LayerType::FullAttention, LayerType::SlidingAttention];
        Ok(slides.map(|all| all.into_iter().map(|it| types[usize::from(it)]).collect()))
    }

    pub fn must_be_head_size(&mut self, key: &str, head_size: usize) -> Result<()> {
        let is_usual = self.optional::<usize>(key)?.is_none_or(|it| it == head_size);
        let key = self.full_name(key);
        ensure!(is_usual, "`{key}` differs from the size of a head, which is not supported");
        Ok(())
    }

    /// What every family reads.
    pub fn common(&mut self) -> Result<DecoderConfig> {
        let table = self.file.shape("token_embd.weight").and_then(<[_]>::first);
        let vocab_size =
            *table.context("it has no `token_embd.weight`, so it is not a whole model")?;
        let moe_intermediate_size = self.optional("expert_feed_forward_length")?;
        let config = DecoderConfig {
            vocab_size,
            hidden_size: self.required("embedding_length")?,
            intermediate_size: (self
                .of_every_layer("feed_forward_length")?
                .or(moe_intermediate_size))
            .map_or_else(|| self.required("feed_forward_length"), Ok)?,
            num_hidden_layers: self.required("block_count")?,
            num_attention_heads: (self.of_every_layer("attention.head_count")?)
                .map_or_else(|| self.required("attention.head_count"), Ok)?,
            num_key_value_heads: self.of_every_layer("attention.head_count_kv")?,
            head_dim: self.optional("attention.key_length")?,
            max_position_embeddings: self.required("context_length")?,
            rms_norm_eps: self.required("attention.layer_norm_rms_epsilon")?,
            tie_word_embeddings: !self.has("output.weight"),
            rope_parameters: rope(self)?,
            qkv_bias: self.has_in_a_layer("attn_q.bias") || self.has_in_a_layer("attn_qkv.bias"),
            attention_bias: self.has_in_a_layer("attn_output.bias"),
            mlp_bias: self.has("blk.0.ffn_up.bias"),
            sliding_window: self.optional("attention.sliding_window")?.filter(|&it| it > 0),
            num_local_experts: self.optional("expert_count")?.unwrap_or(0),
            num_experts_per_tok: self.optional("expert_used_count")?.unwrap_or(0),
            moe_intermediate_size,
            expert_layout: match () {
                // Early files of Mixtral have a tensor for each expert.
                () if self.has("blk.0.ffn_up.0.weight") => ExpertLayout::Separate,
                () if self.has("blk.0.ffn_gate_up_exps.weight") => ExpertLayout::Fused,
                () => ExpertLayout::Stacked,
            },
            ..DecoderConfig::default()
        };
        ensure!(
            self.optional("attention.causal")?.unwrap_or(true),
            "`{}` is false, so it is no model that generates text",
            self.full_name("attention.causal")
        );
        let last = format!("blk.{}.attn_norm.weight", config.num_hidden_layers.saturating_sub(1));
        let key = self.full_name("block_count");
        ensure!(self.has(&last), "it lacks `{last}`, which `{key}` says that it has");
        Ok(config)
    }

    /// Refuses the settings that the family has not read.
    pub fn finish(mut self, mut model: Architecture) -> Result<Architecture> {
        if let Some(key) = self.uneven.first() {
            bail!("`{}` differs from layer to layer, which is not supported", self.full_name(key));
        }
        let head_size = model.attentions().map(|it| it.head_size).max();
        for key in ["attention.value_length", "rope.dimension_count"] {
            if let Some(head_size) = head_size.filter(|_| self.unread.contains(key)) {
                self.must_be_head_size(key, head_size)?;
            }
        }
        let unread =
            Vec::from_iter(self.unread.iter().map(|it| format!("`{}`", self.full_name(it))));
        ensure!(unread.is_empty(), "its settings {} are not supported", unread.join(", "));
        model.spare_tensors.push(format!("^{}$", regex::escape(ROPE_DIVISORS)));
        Ok(model)
    }

    fn full_name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn has_in_a_layer(&self, tensor: &str) -> bool {
        self.file.keys().any(|key| key.starts_with("blk.") && key.ends_with(tensor))
    }

    /// A size, or the first of a list that has one for each layer.
    fn of_every_layer(&mut self, key: &'static str) -> Result<Option<usize>> {
        let Ok(Some(sizes)) = self.optional::<Vec<usize>>(key) else { return self.optional(key) };
        if sizes.windows(2).any(|pair| pair[0] != pair[1]) {
            self.uneven.insert(key);
        }
        Ok(sizes.first().copied())
    }
}

fn rope(settings: &mut Metadata) -> Result<RopeConfig> {
    let default = RopeConfig::default();
    let mut rope = RopeConfig {
        rope_theta: settings.optional("rope.freq_base")?.unwrap_or(default.rope_theta),
        original_max_position_embeddings: settings
            .optional("rope.scaling.original_context_length")?,
        amplitude: settings.optional("rope.scaling.attn_factor")?.unwrap_or(1.0),
        ..default
    };
    if let Some(shape) = settings.file.shape(ROPE_DIVISORS) {
        rope.divisors = match settings.has_values {
            true => settings.file.values(ROPE_DIVISORS)?,
            false => vec![1.0; shape.iter().product::<usize>().min(MAX_DIVISORS)],
        };
    }
    let [factor, old_factor] =
        ["rope.scaling.factor", "rope.scale_linear"].map(|it| settings.optional(it));
    let factor = factor?.or(old_factor?).filter(|&it| it != 0.0).unwrap_or(1.0);
    match settings.optional::<String>("rope.scaling.type")?.as_deref().unwrap_or("linear") {
        "none" => {}
        kind @ ("linear" | "yarn") => {
            (rope.rope_type, rope.factor) = (kind.to_owned(), Some(factor))
        }
        other => bail!("its rotary scaling is `{other}`, which is not supported"),
    }
    Ok(rope)
}
