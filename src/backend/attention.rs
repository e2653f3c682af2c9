//! Attention, by this crate's kernel where one covers it.

use burn_backend::Backend;
use burn_backend::ops::AttentionModuleOptions;
use burn_backend::tensor::BoolTensor;

use super::{Aliasing, Loan, OffloadTensor, Operand, with_kernel};
use crate::kernels::Call;

/// `operands` has the queries, keys and values.
pub(super) fn attention<B: Backend>(
    operands: [OffloadTensor<B>; 3],
    mask: Option<BoolTensor<B>>,
    bias: Option<OffloadTensor<B>>,
    options: AttentionModuleOptions,
) -> OffloadTensor<B> {
    let (device, borrowed) = (operands[0].device(), operands.each_ref());
    if let Some(call) =
        Call::attention::<B, _>(&device, borrowed, mask.as_ref(), bias.as_ref(), &options)
    {
        return with_kernel(call, operands.into_iter().chain(bias), mask);
    }
    let loan = Loan::of(operands.iter().chain(&bias).map(Operand::Float), Aliasing::Never);
    OffloadTensor::from_inner(loan.run(|loan| {
        let [query, key, value] = operands.map(|it| loan.take(it));
        B::attention(query, key, value, mask, bias.map(|it| loan.take(it)), options)
    }))
}
