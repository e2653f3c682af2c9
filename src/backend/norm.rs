//! Layer norms, by this crate's kernel where it covers them.

use burn_backend::Backend;

use super::{Aliasing, LeasedOperands, OffloadTensor, Operand, with_kernel};
use crate::kernels::{self, describe};

pub(super) fn layer_norm<B: Backend>(
    x: OffloadTensor<B>,
    gain: OffloadTensor<B>,
    bias: Option<OffloadTensor<B>>,
    epsilon: f64,
) -> OffloadTensor<B> {
    if let Some(kernel) = kernels::instead_of_burn::<B>(
        &x.device(),
        || describe::layer_norm([&x, &gain], bias.as_ref(), epsilon),
        false,
    ) {
        return with_kernel(kernel, [x, gain].into_iter().chain(bias), None);
    }
    let operands = LeasedOperands::of(
        [&x, &gain].into_iter().chain(&bias).map(Operand::Float),
        Aliasing::Never,
    );
    OffloadTensor::from_inner(operands.run(|operands| {
        B::layer_norm(
            operands.take(x),
            operands.take(gain),
            bias.map(|it| operands.take(it)),
            epsilon,
        )
    }))
}
