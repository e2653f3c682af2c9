//! Attention and rotary embeddings, as the transformers here share them.

use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use burn_offload_ops::PairRotation;

use crate::layers::{joined, wide};
use crate::matmul::matmul;

pub(crate) const ROTARY_BASE: f64 = 10_000.0;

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

/// The same for several sequences that lie one after another, and do not see each other. Each has a
/// number of queries and a number of keys.
pub(crate) fn attend_apart<B: Backend>(
    operands: [Tensor<B, 3>; 3],
    lengths: &[[usize; 2]],
) -> Tensor<B, 2> {
    if lengths.len() == 1 {
        return attend(operands);
    }
    let mut starts = [0; 3];
    let of_one = |&[queries, keys]: &[usize; 2]| {
        attend(std::array::from_fn(|it| {
            let length = [queries, keys, keys][it];
            starts[it] += length;
            operands[it].clone().narrow(0, starts[it] - length, length)
        }))
    };
    joined(lengths.iter().map(of_one))
}

/// One head of any size, with each operand as `[tokens, head]`. No flash kernel has a head so large,
/// so the scores are written out, at most `max_scores` at a time.
pub(crate) fn attend_in_one_head<B: Backend>(
    [queries, keys, values]: [Tensor<B, 2>; 3],
    max_scores: usize,
) -> Tensor<B, 2> {
    let ([tokens, head], dtype) = (keys.dims(), keys.dtype());
    let mix = |queries: Tensor<B, 2>| {
        let scores = matmul(queries / (head as f64).sqrt(), keys.clone().transpose());
        matmul(softmax(wide(scores), 1).cast(dtype), values.clone())
    };
    joined(queries.split((max_scores / tokens).max(1), 0).into_iter().map(mix))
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
    base: f64,
    device: &B::Device,
) -> PairRotation<B> {
    let frequencies = parts.map(|size| {
        Vec::from_iter((0..size).step_by(2).map(|it| base.powf(-(it as f64) / size as f64)))
    });
    let axes = places.flat_map(|it| it.into_iter().zip(&frequencies));
    let angles = axes.flat_map(|(place, own)| own.iter().map(move |it| place as f64 * it));
    PairRotation::new(angles, parts.iter().sum(), device)
}
