//! Z-Image's tensors as diffusers names them, and as its makers and ComfyUI do.

use burn_offload_core::storage::Mapping;

/// diffusers has the first and the last layer under their patch size.
const ENDS: [(&str, &str); 3] = [
    ("model.diffusion_model", ""),
    ("all_x_embedder.2-1", "x_embedder"),
    ("all_final_layer.2-1", "final_layer"),
];
const ATTENTION: [(&str, &str); 3] =
    [("out", "to_out.0"), ("q_norm", "norm_q"), ("k_norm", "norm_k")];

/// From either to the model's own names.
pub fn z_image_mapping() -> Mapping {
    let mut mapping = ENDS.into_iter().fold(Mapping::new(), |it, (from, to)| it.rename(from, to));
    for list in ["context_refiner", "noise_refiner", "layers"] {
        let path = |name| format!("{list}.*.attention.{name}");
        mapping = mapping.split(path("qkv"), ["to_q", "to_k", "to_v"].map(|it| (path(it), 1)));
        mapping =
            ATTENTION.into_iter().fold(mapping, |it, (from, to)| it.rename(path(from), path(to)));
    }
    mapping
}
