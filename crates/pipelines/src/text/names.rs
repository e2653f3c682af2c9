//! From the names in a Hugging Face checkpoint or adapter to the decoder's paths.

use burn_offload::Mapping;
use burn_offload_models::decoder::Architecture;

/// In order. A multimodal model has its text model under one of two prefixes, and a base model that
/// was saved without its head has none.
const NAMES: [(&str, &str); 6] = [
    ("model", ""),
    ("language_model", ""),
    ("model", ""),
    ("embed_tokens_per_layer", "per_layer.embed_tokens"),
    ("per_layer_model_projection", "per_layer.projection"),
    ("per_layer_projection_norm", "per_layer.norm"),
];
const LAYER_NAMES: [(&str, &str); 5] = [
    ("linear_attn.conv1d.weight", "linear_attn.taps"),
    ("linear_attn.A_log", "linear_attn.rates"),
    ("per_layer_input_gate", "per_layer.gate"),
    ("per_layer_projection", "per_layer.projection"),
    ("post_per_layer_input_norm", "per_layer.norm"),
];
/// Within a layer, and in order. Each family has its own, and transformers 5 can save them stacked.
const EXPERTS: &[(&str, &str)] = &[
    ("block_sparse_moe", "moe"),
    ("mlp.gate", "moe.gate"),
    ("mlp.router", "moe.gate"),
    ("mlp.experts", "moe.experts"),
    ("mlp.shared_expert", "moe.shared_expert"),
    ("mlp.shared_expert_gate", "moe.shared_expert_gate"),
    ("experts", "moe.experts"),
    ("router.proj", "moe.gate"),
    ("router.per_expert_scale", "moe.scales"),
    ("router.scale", "branches.router_norm.weight"),
    ("post_feedforward_layernorm_1", "branches.after_mlp"),
    ("pre_feedforward_layernorm_2", "branches.before_experts"),
    ("post_feedforward_layernorm_2", "branches.after_experts"),
    ("moe.router.layer", "moe.gate"),
    ("moe.router", "moe.gate"),
    ("moe.experts.*.w1", "moe.experts.*.gate_proj"),
    ("moe.experts.*.w2", "moe.experts.*.down_proj"),
    ("moe.experts.*.w3", "moe.experts.*.up_proj"),
    ("moe.experts.gate_up_proj", "moe.stacks.up"),
    ("moe.experts.gate_up_proj_blocks", "moe.stacks.up"),
    ("moe.experts.gate_up_proj_bias", "moe.stacks.up_bias"),
    ("moe.experts.down_proj", "moe.stacks.down"),
    ("moe.experts.down_proj_blocks", "moe.stacks.down"),
    ("moe.experts.down_proj_bias", "moe.stacks.down_bias"),
    ("moe.input_linear.weight", "moe.stacks.up"),
    ("moe.output_linear.weight", "moe.stacks.down"),
];

/// `*` stands for a number.
fn renamings(model: &Architecture) -> impl Iterator<Item = [String; 2]> {
    let experts = if model.expert_count() > 0 { EXPERTS } else { &[] };
    let in_layers = LAYER_NAMES.iter().chain(experts);
    let in_layers = in_layers.map(|(from, to)| [from, to].map(|path| format!("layers.*.{path}")));
    NAMES.map(|(from, to)| [from, to].map(str::to_owned)).into_iter().chain(in_layers)
}

/// Adds these names to a mapping.
pub fn with_renamings(mapping: Mapping, model: &Architecture) -> Mapping {
    renamings(model).fold(mapping, |it, [from, to]| it.rename(from, to))
}

/// The same as regular expressions and their replacements, which also reach the tensors that an
/// index lists and no shard holds.
pub fn patterns(model: &Architecture) -> impl Iterator<Item = [String; 2]> {
    renamings(model).map(|[from, to]| {
        let from = from.replace('.', r"\.").replace('*', r"(\d+)");
        let end = if to.is_empty() { r"\." } else { r"\b" };
        [format!("^{from}{end}"), to.replacen('*', "${1}", 1).replacen('*', "${2}", 1)]
    })
}

/// Gated attention stores each head's gate after its query, in one matrix.
pub fn with_gates_apart(mapping: Mapping, model: &Architecture) -> Mapping {
    const QUERIES: &str = "layers.*.self_attn.q_proj";
    let Some(head) = model.attentions().find(|it| it.has_gate).map(|it| it.head_size) else {
        return mapping;
    };
    let queries_first = move |rows: usize| {
        let (queries, gates): (Vec<_>, Vec<_>) = (0..rows).partition(|row| row / head % 2 == 0);
        [queries, gates].concat()
    };
    mapping
        .reorder(QUERIES, queries_first)
        .split(QUERIES, [(QUERIES, 1), ("layers.*.self_attn.gate_proj", 1)])
}
