//! From the names in a Hugging Face checkpoint or adapter to the decoder's paths.

use burn_offload::Mapping;
use burn_offload_models::decoder::DecoderConfig;

/// Within a layer, and in order. Each family has its own, and transformers 5 can save them stacked.
const EXPERTS: [(&str, &str); 12] = [
    ("block_sparse_moe", "moe"),
    ("mlp.gate", "moe.gate"),
    ("mlp.experts", "moe.experts"),
    ("moe.router.layer", "moe.gate"),
    ("moe.router", "moe.gate"),
    ("moe.experts.*.w1", "moe.experts.*.gate_proj"),
    ("moe.experts.*.w2", "moe.experts.*.down_proj"),
    ("moe.experts.*.w3", "moe.experts.*.up_proj"),
    ("moe.experts.gate_up_proj", "moe.stacks.up"),
    ("moe.experts.down_proj", "moe.stacks.down"),
    ("moe.input_linear.weight", "moe.stacks.up"),
    ("moe.output_linear.weight", "moe.stacks.down"),
];

/// `*` stands for a number.
fn of_experts(config: &DecoderConfig) -> impl Iterator<Item = [String; 2]> {
    let rules = EXPERTS.into_iter().filter(|_| config.has_experts());
    rules.map(|(from, to)| [from, to].map(|path| format!("layers.*.{path}")))
}

/// Adds these names to a mapping.
pub fn with_renamings(mapping: Mapping, config: &DecoderConfig) -> Mapping {
    of_experts(config).fold(mapping.rename("model", ""), |it, [from, to]| it.rename(from, to))
}

/// The same as regular expressions and their replacements, which Burn's own store takes too. A base
/// model that was saved without its head has no prefix.
pub fn patterns(config: &DecoderConfig) -> Vec<[String; 2]> {
    let pattern = |[from, to]: [String; 2]| {
        let from = from.replace('.', r"\.").replace('*', r"(\d+)");
        let to = to.replacen('*', "${1}", 1).replacen('*', "${2}", 1);
        [format!(r"^{from}\b"), to]
    };
    [[r"^model\.", ""].map(str::to_owned)]
        .into_iter()
        .chain(of_experts(config).map(pattern))
        .collect()
}
