//! A decoder as llama.cpp stores it: its config in the metadata, and its tensors under other names.

mod config;
mod generation;
mod special_tokens;
mod vocabulary;

use anyhow::{Context, Result};
use burn_offload_core::storage::{Checkpoint, Mapping};
use serde::de::DeserializeOwned;

use crate::config::DecoderConfig;

pub use config::config;
pub use vocabulary::vocabulary;

/// Llama 3's rotary scaling, which the config takes and the model does not.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";
const LAYER_NAMES: [(&str, &str); 18] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate_inp", "moe.gate"),
    ("ffn_gate_exps.weight", "moe.stacks.gate"),
    ("ffn_up_exps.weight", "moe.stacks.up"),
    ("ffn_down_exps.weight", "moe.stacks.down"),
    ("ffn_gate.*", "moe.experts.*.gate_proj"),
    ("ffn_up.*", "moe.experts.*.up_proj"),
    ("ffn_down.*", "moe.experts.*.down_proj"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

fn required<T: DeserializeOwned>(file: &Checkpoint, key: &str) -> Result<T> {
    file.metadata(key)?.with_context(|| format!("its metadata has no `{key}`"))
}

/// Except in a Qwen, llama.cpp rotates neighbouring rows of queries and keys, where transformers
/// rotates a head's first half with its second.
pub fn has_interleaved_heads(file: &Checkpoint) -> bool {
    !required::<String>(file, "general.architecture").is_ok_and(|it| it.starts_with("qwen"))
}

/// From llama.cpp's names and rows to the model's.
pub fn mapping(config: &DecoderConfig, is_interleaved: bool) -> Mapping {
    let (mut mapping, head) = (Mapping::new(), config.head_size());
    if is_interleaved {
        let halves = move |rows: usize| {
            let source =
                |row: usize| row - row % head + row % (head / 2) * 2 + row % head / (head / 2);
            (0..rows).map(source).collect()
        };
        mapping = mapping.reorder("blk.*.attn_q", halves).reorder("blk.*.attn_k", halves);
    }
    let mapping = mapping
        .rename("token_embd", "embed_tokens")
        .rename("output_norm", "norm")
        .rename("output", "lm_head");
    LAYER_NAMES.iter().fold(mapping, |mapping, (from, to)| {
        mapping.rename(format!("blk.*.{from}"), format!("layers.*.{to}"))
    })
}
