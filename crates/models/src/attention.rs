//! Attention and rotary embeddings, as the transformers here share them.

use burn::prelude::*;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use burn_offload_ops::PairRotation;

const ROTARY_BASE: f64 = 10_000.0;

/// Passes the default scale explicitly. The plain backend then skips minutes of tuning for flash
/// kernels, which compute in f16 whatever they are given.
pub(crate) fn options(head_size: usize) -> AttentionModuleOptions {
    AttentionModuleOptions { scale: Some((head_size as f64).sqrt().recip()), ..Default::default() }
}

/// Takes queries, keys and values as `[tokens, heads, head]`, and gives `[tokens, heads × head]`.
pub(crate) fn attend<B: Backend>(operands: [Tensor<B, 3>; 3]) -> Tensor<B, 2> {
    let options = options(operands[0].dims()[2]);
    attend_with(operands, None, options)
}

/// `bias` is added to the scores, and is `[1, heads, tokens, tokens]`.
pub(crate) fn attend_with<B: Backend>(
    operands: [Tensor<B, 3>; 3],
    bias: Option<Tensor<B, 4>>,
    options: AttentionModuleOptions,
) -> Tensor<B, 2> {
    let [tokens, heads, head] = operands[0].dims();
    let [queries, keys, values] = operands.map(|it| it.unsqueeze::<4>().swap_dims(1, 2));
    let mixed = attention(queries, keys, values, None, bias, options);
    mixed.swap_dims(1, 2).reshape([tokens, heads * head])
}

/// Each token has a frame, a row and a column, which turn `parts` of a head's values each.
pub(crate) fn rotation_over<B: Backend>(
    places: impl Iterator<Item = [usize; 3]>,
    parts: [usize; 3],
    device: &B::Device,
) -> PairRotation<B> {
    let frequencies = parts.map(|size| {
        Vec::from_iter((0..size).step_by(2).map(|it| ROTARY_BASE.powf(-(it as f64) / size as f64)))
    });
    let axes = places.flat_map(|it| it.into_iter().zip(&frequencies));
    let angles = axes.flat_map(|(place, own)| own.iter().map(move |it| place as f64 * it));
    PairRotation::new(angles, parts.iter().sum(), device)
}
