//! Wan's tensors as its makers and ComfyUI name them.

use burn_offload_core::storage::Mapping;

const ENDS: [(&str, &str); 8] = [
    ("model.diffusion_model", ""),
    ("time_embedding.0", "condition_embedder.time_embedder.linear_1"),
    ("time_embedding.2", "condition_embedder.time_embedder.linear_2"),
    ("text_embedding.0", "condition_embedder.text_embedder.linear_1"),
    ("text_embedding.2", "condition_embedder.text_embedder.linear_2"),
    ("time_projection.1", "condition_embedder.time_proj"),
    ("head.modulation", "scale_shift_table"),
    ("head.head", "proj_out"),
];
/// Of a block's three norms only one has weights, which each side gives another number.
const BLOCK: [(&str, &str); 4] = [
    ("modulation", "scale_shift_table"),
    ("norm3", "norm2"),
    ("ffn.0", "ffn.net.0.proj"),
    ("ffn.2", "ffn.net.2"),
];
const ATTENTION: [(&str, &str); 6] = [
    ("q", "to_q"),
    ("k", "to_k"),
    ("v", "to_v"),
    ("o", "to_out.0"),
    ("norm_q", "norm_q"),
    ("norm_k", "norm_k"),
];

/// To diffusers' names, which it leaves as they are.
pub fn wan_mapping() -> Mapping {
    let mut mapping = ENDS.into_iter().fold(Mapping::new(), |it, (from, to)| it.rename(from, to));
    for (from, to) in BLOCK {
        mapping = mapping.rename(format!("blocks.*.{from}"), format!("blocks.*.{to}"));
    }
    for (theirs, ours) in [("self_attn", "attn1"), ("cross_attn", "attn2")] {
        for (from, to) in ATTENTION {
            mapping = mapping
                .rename(format!("blocks.*.{theirs}.{from}"), format!("blocks.*.{ours}.{to}"));
        }
    }
    mapping
}
