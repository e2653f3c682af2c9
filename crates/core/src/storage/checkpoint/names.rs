//! What the name of a tensor says about it.

/// Buffers that a model works out for itself, and markers that hold no values.
const LEFTOVERS: [&str; 8] = [
    "inv_freq",
    "cos_cached",
    "sin_cached",
    "position_ids",
    "token_type_ids",
    "num_batches_tracked",
    "masked_bias",
    "scaled_fp8",
];
/// A single number under one of these names is for rounding activations, which stay floats here.
const FOR_ACTIVATIONS: [&str; 17] = [
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "input_quantizer._amax",
    "scale_input",
    "qscale_act",
    "act_scale",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
    "k_zero_point",
    "v_zero_point",
];
/// Endings that only one family of unsupported quantizers gives to tensors.
const SCHEMES: [(&str, &str); 10] = [
    ("qweight", "GPTQ or AWQ"),
    ("absmax", "bitsandbytes"),
    ("SCB", "bitsandbytes"),
    ("weight_packed", "compressed-tensors' packed format"),
    ("weight._data", "quanto"),
    ("W_q", "HQQ"),
    ("q_weight", "EXL2"),
    ("trellis", "EXL3"),
    ("biases", "MLX"),
    ("weight_scale_2", "NVFP4"),
];

/// What to do about a scheme that cannot be read.
pub const LOAD_INSTEAD: &str = "load the model's bf16 or fp8 checkpoint instead, which \
                                       `StorageFormat::Quantized` can shrink as it loads";

/// Whether dropping the tensor is known to change nothing.
pub fn is_harmless(name: &str, shape: &[usize], is_quantized_checkpoint: bool) -> bool {
    let is_one_number = shape.iter().all(|&len| len == 1);
    let is_causal_mask = shape.len() == 4 && ends_in(name, "attn.bias");
    is_causal_mask
        || LEFTOVERS.iter().any(|it| ends_in(name, it))
        || (is_quantized_checkpoint
            && is_one_number
            && FOR_ACTIVATIONS.iter().any(|it| ends_in(name, it)))
}

/// Says which unsupported scheme these tensors give away, if any, and what to do.
pub fn unsupported_scheme<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<String> {
    names.find_map(|name| {
        let (_, scheme) = SCHEMES.iter().find(|(ending, _)| ends_in(name, ending))?;
        Some(format!(
            "`{name}` shows that it is quantized with {scheme}, which is not supported; {LOAD_INSTEAD}"
        ))
    })
}

/// For `a.b.c`: `a.b`, `a` and the empty name of the whole model.
pub fn modules_above(name: &str) -> impl Iterator<Item = &str> {
    name.rmatch_indices('.').map(|(dot, _)| &name[..dot]).chain([""])
}

/// The module and the tensor's own name.
pub fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

fn ends_in(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
