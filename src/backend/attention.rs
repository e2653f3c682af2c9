//! Attention, by this crate's kernel where one covers it.

use burn_backend::ops::AttentionModuleOptions;
use burn_backend::tensor::{BoolTensor, FloatTensor};
use burn_backend::{Backend, Slice, TensorMetadata};

use super::{Aliasing, LeasedOperands, OffloadTensor, Operand, with_kernel};
use crate::kernels::{self, describe};

/// Burn's op may write its scores out, and then has several tensors of that size at once.
const MAX_SCORE_BYTES: usize = 512 << 20;

/// `inputs` has the queries, keys and values.
pub(super) fn attention<B: Backend>(
    inputs: [OffloadTensor<B>; 3],
    mask: Option<BoolTensor<B>>,
    bias: Option<OffloadTensor<B>>,
    options: AttentionModuleOptions,
) -> OffloadTensor<B> {
    let (device, borrowed) = (inputs[0].device(), inputs.each_ref());
    let op = || describe::attention(borrowed, mask.as_ref(), bias.as_ref(), &options);
    if let Some(kernel) = kernels::instead_of_burn::<B>(&device, op, false) {
        return with_kernel(kernel, inputs.into_iter().chain(bias), mask);
    }
    let operands =
        LeasedOperands::of(inputs.iter().chain(&bias).map(Operand::Float), Aliasing::Never);
    let max_bytes =
        if kernels::may_differ_from_burn::<B>(&device) { MAX_SCORE_BYTES } else { usize::MAX };
    OffloadTensor::from_inner(operands.run(|operands| {
        let inputs = inputs.map(|it| operands.take(it));
        in_chunks::<B>(inputs, mask, bias.map(|it| operands.take(it)), options, max_bytes)
    }))
}

/// Burn's op, on so few queries at a time that their scores take at most `max_bytes`.
fn in_chunks<B: Backend>(
    [query, key, value]: [FloatTensor<B>; 3],
    mask: Option<BoolTensor<B>>,
    bias: Option<FloatTensor<B>>,
    options: AttentionModuleOptions,
    max_bytes: usize,
) -> FloatTensor<B> {
    let ([batch, heads, queries, _], keys) = (query.shape().dims(), key.shape()[2]);
    let rows = max_bytes / (batch * heads * keys * query.dtype().size()).max(1);
    // With more queries than keys, a causal chunk could be left with no key at all.
    if queries <= rows || (options.is_causal && queries > keys) {
        return B::attention(query, key, value, mask, bias, options);
    }
    // Powers of two leave autotune few shapes.
    let rows = 1 << rows.max(1).ilog2();
    let chunk = |first: usize| {
        let end = queries.min(first + rows);
        // A causal mask is aligned with the last key.
        let seen = if options.is_causal { keys - (queries - end) } else { keys };
        let tokens = |all: &FloatTensor<B>, own: Slice| {
            B::float_slice(all.clone(), &[Slice::full(), Slice::full(), own])
        };
        let scores = |shape: &[usize]| {
            let own = |axis: usize, range| Slice::from(if shape[axis] == 1 { 0..1 } else { range });
            [Slice::full(), Slice::full(), own(2, first..end), own(3, 0..seen)]
        };
        let mask = mask.as_ref().map(|it| B::bool_slice(it.clone(), &scores(&it.shape())));
        let bias = bias.as_ref().map(|it| B::float_slice(it.clone(), &scores(&it.shape())));
        let [key, value] = [&key, &value].map(|it| tokens(it, (0..seen).into()));
        B::attention(tokens(&query, (first..end).into()), key, value, mask, bias, options)
    };
    B::float_cat((0..queries).step_by(rows).map(chunk).collect(), 2)
}

#[cfg(test)]
mod tests {
    use burn::prelude::*;
    use burn::tensor::{DType, TensorPrimitive, Tolerance};
    use burn_flex::Flex;
    use burn_offload_support::testing::values;

    use super::*;

    #[test]
    fn chunks_of_queries_give_the_whole_result() {
        let random = |seed, shape: [usize; 4]| {
            Tensor::<Flex, 4>::from_data(values(seed, &shape, DType::F32), &Default::default())
        };
        for (queries, keys, is_causal) in
            [(11, 7, false), (11, 11, true), (6, 13, true), (9, 4, true)]
        {
            let inputs = [(0, queries), (1, keys), (2, keys)]
                .map(|(seed, tokens)| random(seed, [2, 3, tokens, 4]));
            let [mask, bias] = [3, 4].map(|seed| random(seed, [2, 3, queries, keys]));
            let within = |max_bytes| {
                let output = in_chunks::<Flex>(
                    inputs.clone().map(|it| it.into_primitive().tensor()),
                    Some(mask.clone().greater(bias.clone().abs()).into_primitive()),
                    Some(bias.clone().into_primitive().tensor()),
                    AttentionModuleOptions { is_causal, ..Default::default() },
                    max_bytes,
                );
                Tensor::<Flex, 4>::from_primitive(TensorPrimitive::Float(output)).into_data()
            };
            for rows in [0, 5] {
                let found = within(rows * 2 * 3 * keys * 4);
                found.assert_approx_eq::<f32>(&within(usize::MAX), Tolerance::absolute(1e-6));
            }
        }
    }
}
