//! A decoder's config from the metadata that llama.cpp writes.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use burn_offload::Checkpoint;
use burn_offload_models::decoder::{DecoderConfig, ExpertLayout, RopeConfig};
use serde::de::DeserializeOwned;

use super::{ROPE_DIVISORS, required};

/// `llama` also stands for Mistral and Mixtral.
const ARCHITECTURES: [&str; 6] = ["llama", "qwen2", "qwen3", "qwen3moe", "granite", "granitemoe"];
/// They bear on nothing here.
const HARMLESS: [&str; 2] = ["vocab_size", "rope.scaling.finetuned"];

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
}

pub fn config(file: &Checkpoint) -> Result<DecoderConfig> {
    let architecture: String = required(file, "general.architecture")?;
    ensure!(
        ARCHITECTURES.contains(&&*architecture),
        "its architecture is `{architecture}`, and only {} are supported",
        ARCHITECTURES.join(", ")
    );
    let prefix = format!("{architecture}.");
    let unread = file.metadata_keys().filter_map(|key| key.strip_prefix(&prefix));
    let unread = unread.filter(|key| !HARMLESS.contains(key)).collect();
    let settings = &mut Settings { file, prefix: prefix.clone(), unread };

    let has = |key: &str| file.shape(key).is_some();
    let table = file.shape("token_embd.weight").and_then(<[_]>::first);
    let mut config = DecoderConfig {
        vocab_size: *table.context("it has no `token_embd.weight`, so it is not a whole model")?,
        hidden_size: settings.required("embedding_length")?,
        intermediate_size: settings.required("feed_forward_length")?,
        num_hidden_layers: settings.required("block_count")?,
        num_attention_heads: settings.required("attention.head_count")?,
        num_key_value_heads: settings.optional("attention.head_count_kv")?,
        head_dim: settings.optional("attention.key_length")?,
        max_position_embeddings: settings.required("context_length")?,
        rms_norm_eps: settings.required("attention.layer_norm_rms_epsilon")?,
        tie_word_embeddings: !has("output.weight"),
        rope_parameters: rope(settings)?,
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
    if architecture == "llama" {
        config.sliding_window = settings.optional("attention.sliding_window")?.filter(|&it| it > 0);
    }
    if architecture.starts_with("granite") {
        config.embedding_multiplier = settings.optional("embedding_scale")?.unwrap_or(1.0);
        config.attention_multiplier = settings.optional("attention.scale")?;
        config.residual_multiplier = settings.optional("residual_scale")?.unwrap_or(1.0);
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

fn rope(settings: &mut Settings) -> Result<RopeConfig> {
    let usual = RopeConfig::default();
    let mut rope = RopeConfig {
        rope_theta: settings.optional("rope.freq_base")?.unwrap_or(usual.rope_theta),
        original_max_position_embeddings: settings
            .optional("rope.scaling.original_context_length")?,
        ..usual
    };
    if settings.file.shape(ROPE_DIVISORS).is_some() {
        rope.divisors = settings.file.values(ROPE_DIVISORS)?;
    }
    match settings.optional::<String>("rope.scaling.type")?.as_deref() {
        None | Some("none") => {}
        Some(kind @ ("linear" | "yarn")) => {
            (rope.rope_type, rope.factor) =
                (kind.to_owned(), settings.optional("rope.scaling.factor")?);
        }
        Some(other) => bail!("its rotary scaling is `{other}`, which is not supported"),
    }
    Ok(rope)
}
