//! A Llama as llama.cpp stores it: its config in the metadata, and its tensors under other names.

mod sentence_piece;
mod vocabulary;

use anyhow::{Context, Result, ensure};
use burn_offload::{Checkpoint, Mapping};
use burn_offload_models::LlamaConfig;
use serde::de::DeserializeOwned;

pub use sentence_piece::SentencePiece;
pub use vocabulary::vocabulary;

/// Llama 3's rotary scaling, which the config takes and the model does not.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// The settings under `llama.` that are read, or that bear on nothing without others.
const KNOWN: &str = "vocab_size context_length embedding_length block_count feed_forward_length \
    attention.head_count attention.head_count_kv attention.key_length attention.value_length \
    attention.layer_norm_rms_epsilon rope.freq_base rope.dimension_count rope.scaling.type \
    rope.scaling.original_context_length rope.scaling.finetuned expert_count expert_used_count";
const LAYER_NAMES: [(&str, &str); 9] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

pub fn config(file: &Checkpoint) -> Result<LlamaConfig> {
    let architecture: String = required(file, "general.architecture")?;
    ensure!(
        architecture == "llama",
        "its architecture is `{architecture}`, and only `llama` is supported"
    );
    let size = |key: &str| required::<usize>(file, &format!("llama.{key}"));
    let optional = |key: &str| file.metadata::<usize>(&format!("llama.{key}"));
    ensure!(
        optional("expert_count")?.unwrap_or(0) == 0,
        "it has experts, which are not supported in GGUF"
    );
    let scaling = file.metadata::<String>("llama.rope.scaling.type")?.unwrap_or("none".into());
    ensure!(scaling == "none", "its rotary scaling is `{scaling}`, which is not supported");
    let is_unknown = |key: &&str| {
        key.strip_prefix("llama.").is_some_and(|own| !KNOWN.split_whitespace().any(|it| it == own))
    };
    let unknown = Vec::from_iter(file.metadata_keys().filter(is_unknown));
    ensure!(unknown.is_empty(), "its settings `{}` are not supported", unknown.join("`, `"));

    let has = |key| file.shape(key).is_some();
    let table = file.shape("token_embd.weight").and_then(<[_]>::first);
    let config = LlamaConfig {
        vocab_size: *table.context("it has no `token_embd.weight`, so it is not a whole model")?,
        hidden_size: size("embedding_length")?,
        intermediate_size: size("feed_forward_length")?,
        num_hidden_layers: size("block_count")?,
        num_attention_heads: size("attention.head_count")?,
        num_key_value_heads: optional("attention.head_count_kv")?,
        head_dim: optional("attention.key_length")?,
        max_position_embeddings: size("context_length")?,
        rms_norm_eps: required(file, "llama.attention.layer_norm_rms_epsilon")?,
        tie_word_embeddings: !has("output.weight"),
        attention_bias: has("blk.0.attn_q.bias"),
        mlp_bias: has("blk.0.ffn_up.bias"),
        rope_theta: file.metadata("llama.rope.freq_base")?.unwrap_or(10_000.0),
        rope_divisors: if has(ROPE_DIVISORS) { file.values(ROPE_DIVISORS)? } else { Vec::new() },
        ..LlamaConfig::default()
    };
    config.check().map_err(anyhow::Error::msg)?;
    for key in ["attention.value_length", "rope.dimension_count"] {
        let is_usual = optional(key)?.is_none_or(|len| len == config.head_size());
        ensure!(is_usual, "`llama.{key}` differs from the size of a head, which is not supported");
    }
    // A count that lies must not get as far as building that many layers.
    let last = format!("blk.{}.attn_q.weight", config.num_hidden_layers.saturating_sub(1));
    ensure!(has(&last), "it lacks `{last}`, which `llama.block_count` says that it has");
    Ok(config)
}

fn required<T: DeserializeOwned>(file: &Checkpoint, key: &str) -> Result<T> {
    file.metadata(key)?.with_context(|| format!("its metadata has no `{key}`"))
}

/// From llama.cpp's names and rows to the model's.
pub fn mapping(config: &LlamaConfig) -> Mapping {
    // llama.cpp rotates neighbouring rows, and transformers a head's first half with its second.
    let head = config.head_size();
    let halves = move |rows: usize| {
        let source = |row: usize| row - row % head + row % (head / 2) * 2 + row % head / (head / 2);
        (0..rows).map(source).collect()
    };
    let mapping = Mapping::new()
        .reorder("blk.*.attn_q", halves)
        .reorder("blk.*.attn_k", halves)
        .rename("token_embd", "embed_tokens")
        .rename("output_norm", "norm")
        .rename("output", "lm_head");
    LAYER_NAMES.iter().fold(mapping, |mapping, (from, to)| {
        mapping.rename(format!("blk.*.{from}"), format!("layers.*.{to}"))
    })
}
