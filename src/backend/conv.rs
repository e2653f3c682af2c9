//! 2D convolutions, by this crate's kernel where it covers them.

use burn_backend::Backend;
use burn_backend::ops::ConvOptions;

use super::{Aliasing, LeasedOperands, OffloadTensor, Operand, with_kernel};
use crate::kernels::Call;

pub(super) fn conv2d<B: Backend>(
    x: OffloadTensor<B>,
    weight: OffloadTensor<B>,
    bias: Option<OffloadTensor<B>>,
    options: ConvOptions<2>,
) -> OffloadTensor<B> {
    if let Some(call) = Call::conv2d::<B, _>(&x.device(), [&x, &weight], bias.as_ref(), &options) {
        return with_kernel(call, [x, weight].into_iter().chain(bias), None);
    }
    let floats = [&x, &weight].into_iter().chain(&bias).map(Operand::Float);
    OffloadTensor::from_inner(LeasedOperands::of(floats, Aliasing::Never).run(|operands| {
        B::conv2d(
            operands.take(x),
            operands.take(weight),
            bias.map(|it| operands.take(it)),
            options,
        )
    }))
}
