//! From llama.cpp's names and rows to the model's.

use burn_offload_core::storage::{Checkpoint, Mapping};

use super::required;
use crate::architecture::{Architecture, Mixer};

const NAMES: [(&str, &str); 6] = [
    ("token_embd", "embed_tokens"),
    ("output_norm", "norm"),
    ("output", "lm_head"),
    ("per_layer_token_embd", "per_layer.embed_tokens"),
    ("per_layer_model_proj", "per_layer.projection"),
    ("per_layer_proj_norm", "per_layer.norm"),
];
/// In order.
const LAYER_NAMES: &[(&str, &str)] = &[
    ("attn_norm", "input_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("layer_output_scale.weight", "layer_scalar"),
    // Attention.
    ("attn_q", "self_attn.q_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_sinks.weight", "self_attn.sinks"),
    // A gated delta net.
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_conv1d.weight", "linear_attn.taps"),
    ("ssm_a", "linear_attn.rates"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    // Experts.
    ("ffn_gate_inp.scale", "branches.router_norm.weight"),
    ("ffn_gate_inp", "moe.gate"),
    ("ffn_gate_exps.weight", "moe.stacks.gate"),
    ("ffn_up_exps.weight", "moe.stacks.up"),
    ("ffn_gate_up_exps.weight", "moe.stacks.up"),
    ("ffn_down_exps.weight", "moe.stacks.down"),
    ("ffn_gate_exps.bias", "moe.stacks.gate_bias"),
    ("ffn_up_exps.bias", "moe.stacks.up_bias"),
    ("ffn_down_exps.bias", "moe.stacks.down_bias"),
    ("ffn_down_exps.scale", "moe.scales"),
    ("ffn_gate.*", "moe.experts.*.gate_proj"),
    ("ffn_up.*", "moe.experts.*.up_proj"),
    ("ffn_down.*", "moe.experts.*.down_proj"),
    ("ffn_gate_inp_shexp", "moe.shared_expert_gate"),
    ("ffn_gate_shexp", "moe.shared_expert.gate_proj"),
    ("ffn_up_shexp", "moe.shared_expert.up_proj"),
    ("ffn_down_shexp", "moe.shared_expert.down_proj"),
    ("post_ffw_norm_1", "branches.after_mlp"),
    ("pre_ffw_norm_2", "branches.before_experts"),
    ("post_ffw_norm_2", "branches.after_experts"),
    // A dense layer.
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    // The input from a second table.
    ("inp_gate", "per_layer.gate"),
    ("proj", "per_layer.projection"),
    ("post_norm", "per_layer.norm"),
];

/// In these architectures llama.cpp rotates neighbouring rows of queries and keys, where
/// transformers rotates a head's first half with its second.
pub fn has_interleaved_heads(file: &Checkpoint) -> bool {
    let name = required::<String>(file, "general.architecture");
    name.is_ok_and(|it| it == "llama" || it.starts_with("granite"))
}

/// For the tensors of `file`, from which `model` was read.
pub fn mapping(file: &Checkpoint, model: &Architecture) -> Mapping {
    let mut mapping = Mapping::new();
    // The converter's `--fuse-qkv` joins queries, keys and values. Their sizes may differ from layer
    // to layer, and a recurrent layer has another tensor of the same name.
    for (index, layer) in model.layers.iter().enumerate() {
        let path = |name: &str| format!("blk.{index}.{name}");
        if let Mixer::Attention(it) = layer.mixer
            && file.shape(&path("attn_qkv.weight")).is_some()
        {
            let queries = it.heads * (1 + usize::from(it.has_gate));
            let parts = [("attn_q", queries), ("attn_k", it.kv_heads), ("attn_v", it.kv_heads)];
            mapping =
                mapping.split(path("attn_qkv"), parts.map(|(name, heads)| (path(name), heads)));
        }
    }
    with_names(mapping, model, has_interleaved_heads(file))
}

/// For an adapter that has llama.cpp's names.
pub fn adapter_mapping(model: &Architecture, is_interleaved: bool) -> Mapping {
    with_names(Mapping::new(), model, is_interleaved)
}

fn with_names(mut mapping: Mapping, model: &Architecture, is_interleaved: bool) -> Mapping {
    if let Some(head) = model.attentions().next().map(|it| it.head_size).filter(|_| is_interleaved)
    {
        let halves = move |rows: usize| {
            let source =
                |row: usize| row - row % head + row % (head / 2) * 2 + row % head / (head / 2);
            (0..rows).map(source).collect()
        };
        mapping = mapping.reorder("blk.*.attn_q", halves).reorder("blk.*.attn_k", halves);
    }
    if let Some(delta) = model.delta() {
        let parts = [("blk.*.attn_qkv", delta.channels()), ("blk.*.attn_gate", delta.values())];
        mapping = mapping
            .split("blk.*.attn_qkv_gate", parts)
            .split("blk.*.ssm_beta_alpha", [("blk.*.ssm_beta", 1), ("blk.*.ssm_alpha", 1)]);
    }
    let before_feed_forward = match model.layers.iter().any(|it| it.has_output_norms) {
        true => ("ffn_norm", "pre_feedforward_layernorm"),
        false => ("ffn_norm", "post_attention_layernorm"),
    };
    let mapping = NAMES.iter().fold(mapping, |mapping, &(from, to)| mapping.rename(from, to));
    let mapping =
        LAYER_NAMES.iter().chain([&before_feed_forward]).fold(mapping, |it, (from, to)| {
            it.rename(format!("blk.*.{from}"), format!("layers.*.{to}"))
        });
    mapping.rename("blk.*", "layers.*")
}
