//! FLUX's tensors as Black Forest Labs and ComfyUI name them.

use burn_offload_core::storage::Mapping;

const EMBEDDERS: [(&str, &str); 3] =
    [("time_in", "timestep"), ("vector_in", "text"), ("guidance_in", "guidance")];
const ENDS: [(&str, &str); 4] = [
    ("img_in", "x_embedder"),
    ("txt_in", "context_embedder"),
    ("final_layer.linear", "proj_out"),
    ("final_layer.adaLN_modulation.1", "norm_out.linear"),
];
/// What follows `img_` or `txt_` in a double block, and its names for the image and the text.
const DOUBLE: [(&str, [&str; 2]); 6] = [
    ("mod.lin", ["norm1.linear", "norm1_context.linear"]),
    ("attn.norm.query_norm", ["attn.norm_q", "attn.norm_added_q"]),
    ("attn.norm.key_norm", ["attn.norm_k", "attn.norm_added_k"]),
    ("attn.proj", ["attn.to_out.0", "attn.to_add_out"]),
    ("mlp.0", ["ff.net.0.proj", "ff_context.net.0.proj"]),
    ("mlp.2", ["ff.net.2", "ff_context.net.2"]),
];
const SINGLE: [(&str, &str); 4] = [
    ("modulation.lin", "norm.linear"),
    ("norm.query_norm", "attn.norm_q"),
    ("norm.key_norm", "attn.norm_k"),
    ("linear2", "proj_out"),
];
const PROJECTIONS: [[&str; 3]; 2] = [
    ["attn.to_q", "attn.to_k", "attn.to_v"],
    ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
];

/// To diffusers' names and rows, which it leaves as they are.
pub fn flux_mapping() -> Mapping {
    // The original has the last shift before its scale.
    let mut mapping = (Mapping::new().rename("model.diffusion_model", ""))
        .reorder("final_layer.adaLN_modulation.1", |rows| {
            (rows / 2..rows).chain(0..rows / 2).collect()
        });
    let mut names = Vec::from(ENDS.map(|(from, to)| (from.to_owned(), to.to_owned())));
    for (from, to) in EMBEDDERS {
        for (layer, number) in [("in_layer", 1), ("out_layer", 2)] {
            names.push((
                format!("{from}.{layer}"),
                format!("time_text_embed.{to}_embedder.linear_{number}"),
            ));
        }
    }
    let double = |name| format!("transformer_blocks.*.{name}");
    for (index, stream) in ["double_blocks.*.img", "double_blocks.*.txt"].into_iter().enumerate() {
        names.extend(DOUBLE.map(|(from, to)| (format!("{stream}_{from}"), double(to[index]))));
        mapping = mapping
            .split(format!("{stream}_attn.qkv"), PROJECTIONS[index].map(|it| (double(it), 1)));
    }
    let single = |name| format!("single_transformer_blocks.*.{name}");
    names.extend(SINGLE.map(|(from, to)| (format!("single_blocks.*.{from}"), single(to))));
    let parts =
        PROJECTIONS[0].map(|it| (single(it), 1)).into_iter().chain([(single("proj_mlp"), 4)]);
    mapping = mapping.split("single_blocks.*.linear1", parts);

    // Adapters from XLabs name their layers after the attention's processor.
    for (index, projections) in PROJECTIONS.into_iter().enumerate() {
        let layer = |kind| format!("double_blocks.*.processor.{kind}_lora{}", index + 1);
        mapping = mapping.split(layer("qkv"), projections.map(|it| (double(it), 1)));
        names.push((layer("proj"), double(["attn.to_out.0", "attn.to_add_out"][index])));
    }
    let layer = |kind| format!("single_blocks.*.processor.{kind}_lora");
    mapping = mapping.split(layer("qkv"), PROJECTIONS[0].map(|it| (single(it), 1)));
    names.push((layer("proj"), single("proj_out")));

    names.into_iter().fold(mapping, |mapping, (from, to)| match from.ends_with("_norm") {
        true => mapping.rename(format!("{from}.scale"), format!("{to}.weight")).rename(from, to),
        false => mapping.rename(from, to),
    })
}
