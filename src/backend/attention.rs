//! Attention, by this crate's kernel where one covers it.

use burn_backend::Backend;
use burn_backend::ops::AttentionModuleOptions;
use burn_backend::tensor::BoolTensor;

use super::{Aliasing, LeasedOperands, OffloadTensor, Operand, with_kernel};
use crate::kernels::{self, describe};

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
    OffloadTensor::from_inner(operands.run(|operands| {
        let [query, key, value] = inputs.map(|it| operands.take(it));
        B::attention(query, key, value, mask, bias.map(|it| operands.take(it)), options)
    }))
}
