//! The expert that every token of a mixture takes.

use burn::prelude::*;
use burn::tensor::activation::sigmoid;
use burn_offload_kernels::Op;

use crate::launcher::{Call, has_adapter, product, spec, unwrap, wrap};

/// `routed + sigmoid(x × gate) × shared`, which adds the result of an expert that every token
/// takes. `gate` is `[width, 1]`, and the others are `[tokens, width]`.
pub fn add_shared_expert<B: Backend>(
    routed: Tensor<B, 2>,
    shared: Tensor<B, 2>,
    x: Tensor<B, 2>,
    gate: Tensor<B, 2>,
) -> Tensor<B, 2> {
    let op = || {
        let is_covered = [&routed, &shared].iter().all(|it| it.dims() == x.dims())
            && [&routed, &shared, &gate].iter().all(|it| it.dtype() == x.dtype())
            && gate.dims() == [x.dims()[1], 1]
            && !has_adapter(&gate);
        spec(&x).filter(|_| is_covered).map(Op::SharedExpert)
    };
    match Call::<B>::of(&x.device(), op) {
        Some(call) => {
            let [sum] = call.run([routed, shared, x, gate].map(unwrap).into());
            wrap(sum)
        }
        None => routed + sigmoid(product(x, gate)) * shared,
    }
}
