//! A decoder's config from the metadata that llama.cpp writes.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use burn_offload_core::storage::Checkpoint;
use serde::de::DeserializeOwned;

use super::{ROPE_DIVISORS, required};
use crate::config::{DecoderConfig, ExpertLayout, RopeConfig};

/// `llama` also stands for Mistral and Mixtral.
const ARCHITECTURES: [&str; 6] = ["llama", "qwen2", "qwen3", "qwen3moe", "granite", "granitemoe"];
/// In llama.cpp they change nothing for these architectures.
const HARMLESS: &str = "vocab_size pooling_type use_parallel_residual tensor_data_layout \
    attention.layer_norm_epsilon expert_gating_func expert_weights_norm expert_weights_scale \
    rope.scaling.alpha rope.scaling.yarn_log_multiplier rope.scaling.yarn_ext_factor \
    rope.scaling.yarn_attn_factor rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow";
/// They do nothing at zero.
const HARMLESS_AT_ZERO: &str = "expert_shared_count expert_shared_feed_forward_length \
    expert_group_count expert_group_used_count nextn_predict_layers leading_dense_block_count";

/// More than any head has, which the check of the config then refuses.
const MAX_DIVISORS: usize = 1 << 16;

/// The keys under an architecture's name.
struct Settings<'a> {
    file: &'a Checkpoint,
    prefix: String,
    unread: BTreeSet<&'a str>,
}

impl Settings<'_> {
    fn optional<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.unread.remove(key);
        Ok(self.file.metadata(&format!("{}{key}", self.prefix))?)
    }

    fn required<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.unread.remove(key);
        required(self.file, &format!("{}{key}", self.prefix))
    }

    /// A size that may be listed for each layer.
    fn of_every_layer(&mut self, key: &str) -> Result<Option<usize>> {
        let Ok(Some(sizes)) = self.optional::<Vec<usize>>(key) else { return self.optional(key) };
        let is_same = sizes.windows(2).all(|pair| pair[0] == pair[1]);
        ensure!(
            is_same,
            "`{}{key}` differs from layer to layer, which is not supported",
            self.prefix
        );
        Ok(sizes.first().copied())
    }

    /// A factor, for which zero stands for none.
    fn factor(&mut self, key: &str) -> Result<Option<f64>> {
        Ok(self.optional(key)?.filter(|&it| it != 0.0))
    }
}

/// Without `has_values` only the file's header is read, and the config serves only to describe it.
pub fn config(file: &Checkpoint, has_values: bool) -> Result<DecoderConfig> {
    let architecture: String = required(file, "general.architecture")?;
    ensure!(
        ARCHITECTURES.contains(&&*architecture),
        "its architecture is `{architecture}`, and only {} are supported",
        ARCHITECTURES.join(", ")
    );
    let prefix = format!("{architecture}.");
    let unread = file.metadata_keys().filter_map(|key| key.strip_prefix(&prefix));
    let is_in = |list: &str, key: &str| list.split_whitespace().any(|it| it == key);
    let is_zero =
        |key: &str| file.metadata(&format!("{prefix}{key}")).is_ok_and(|it| it == Some(0));
    let is_harmless =
        |key: &str| is_in(HARMLESS, key) || (is_in(HARMLESS_AT_ZERO, key) && is_zero(key));
    let unread = unread.filter(|key| !is_harmless(key)).collect();
    let settings = &mut Settings { file, prefix: prefix.clone(), unread };

    let has = |key: &str| file.shape(key).is_some();
    let table = file.shape("token_embd.weight").and_then(<[_]>::first);
    let [intermediate_size, num_attention_heads] = ["feed_forward_length", "attention.head_count"]
        .map(|key| settings.of_every_layer(key)?.map_or_else(|| settings.required(key), Ok));
    let mut config = DecoderConfig {
        vocab_size: *table.context("it has no `token_embd.weight`, so it is not a whole model")?,
        hidden_size: settings.required("embedding_length")?,
        intermediate_size: intermediate_size?,
        num_hidden_layers: settings.required("block_count")?,
        num_attention_heads: num_attention_heads?,
        num_key_value_heads: settings.of_every_layer("attention.head_count_kv")?,
        head_dim: settings.optional("attention.key_length")?,
        max_position_embeddings: settings.required("context_length")?,
        rms_norm_eps: settings.required("attention.layer_norm_rms_epsilon")?,
        tie_word_embeddings: !has("output.weight"),
        rope_parameters: rope(settings, has_values)?,
        qkv_bias: has("blk.0.attn_q.bias"),
        attention_bias: has("blk.0.attn_output.bias"),
        mlp_bias: has("blk.0.ffn_up.bias"),
        qk_norm: architecture.starts_with("qwen3"),
        num_local_experts: settings.optional("expert_count")?.unwrap_or(0),
        num_experts_per_tok: settings.optional("expert_used_count")?.unwrap_or(0),
        moe_intermediate_size: settings.optional("expert_feed_forward_length")?,
        // Early files of Mixtral have a tensor for each expert.
        expert_layout: match has("blk.0.ffn_up.0.weight") {
            true => ExpertLayout::Separate,
            false => ExpertLayout::Stacked,
        },
        ..DecoderConfig::default()
    };
    // A Qwen names a window that it does not use.
    let window = settings.optional("attention.sliding_window")?;
    config.sliding_window = window.filter(|&it| it > 0 && architecture == "llama");
    let is_causal = settings.optional("attention.causal")?.unwrap_or(true);
    ensure!(
        is_causal,
        "`{prefix}attention.causal` is false, so it is no model that generates text"
    );
    // For Granite this key is the switch for rotary embeddings.
    let rotates = settings.optional("rope.scaling.finetuned")?.unwrap_or(true);
    ensure!(
        rotates || architecture != "granite",
        "`{prefix}rope.scaling.finetuned` turns rotary embeddings off, which is not supported"
    );
    if architecture.starts_with("granite") {
        config.embedding_multiplier = settings.factor("embedding_scale")?.unwrap_or(1.0);
        config.attention_multiplier = settings.factor("attention.scale")?;
        config.residual_multiplier = settings.factor("residual_scale")?.unwrap_or(1.0);
        config.logits_scaling = settings.required("logit_scale")?;
    }
    let last = format!("blk.{}.attn_q.weight", config.num_hidden_layers.saturating_sub(1));
    ensure!(has(&last), "it lacks `{last}`, which `{prefix}block_count` says that it has");
    config.check().map_err(anyhow::Error::msg)?;
    for key in ["attention.value_length", "rope.dimension_count"] {
        let is_usual = settings.optional::<usize>(key)?.is_none_or(|len| len == config.head_size());
        ensure!(
            is_usual,
            "`{prefix}{key}` differs from the size of a head, which is not supported"
        );
    }
    let unread = Vec::from_iter(settings.unread.iter().map(|key| format!("`{prefix}{key}`")));
    ensure!(unread.is_empty(), "its settings {} are not supported", unread.join(", "));
    Ok(config)
}

fn rope(settings: &mut Settings, has_values: bool) -> Result<RopeConfig> {
    let default = RopeConfig::default();
    let mut rope = RopeConfig {
        rope_theta: settings.optional("rope.freq_base")?.unwrap_or(default.rope_theta),
        original_max_position_embeddings: settings
            .optional("rope.scaling.original_context_length")?,
        amplitude: settings.optional("rope.scaling.attn_factor")?.unwrap_or(1.0),
        ..default
    };
    if let Some(shape) = settings.file.shape(ROPE_DIVISORS) {
        rope.divisors = match has_values {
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
