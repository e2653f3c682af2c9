//! Convolutions and layer norms, with the signatures of Burn's.

use burn::tensor::ops::ConvOptions;
use burn::tensor::{Tensor, module};
use burn_offload_kernels::{ConvOp, LayerNormOp, Op};

use super::launcher::{Call, optional_spec, spec, unwrap, wrap};

/// Burn's `conv2d`. Where a kernel covers it, it needs no tuning and no workspace.
pub fn conv2d(
    x: Tensor<4>,
    weight: Tensor<4>,
    bias: Option<Tensor<1>>,
    options: ConvOptions<2>,
) -> Tensor<4> {
    match conv(&x, &weight, &bias, &options) {
        Some(call) => run(call, x, weight, bias),
        None => module::conv2d(x, weight, bias, options),
    }
}

/// The same for Burn's `conv3d`.
pub fn conv3d(
    x: Tensor<5>,
    weight: Tensor<5>,
    bias: Option<Tensor<1>>,
    options: ConvOptions<3>,
) -> Tensor<5> {
    match conv(&x, &weight, &bias, &options) {
        Some(call) => run(call, x, weight, bias),
        None => module::conv3d(x, weight, bias, options),
    }
}

/// Burn's `layer_norm`, in one launch where a kernel covers it.
pub fn layer_norm<const D: usize>(
    x: Tensor<D>,
    gain: Tensor<1>,
    bias: Option<Tensor<1>>,
    epsilon: f64,
) -> Tensor<D> {
    let op = || {
        let (input, gain, bias) = (spec(&x)?, spec(&gain)?, optional_spec(&bias)?);
        Some(Op::LayerNorm(LayerNormOp { input, gain, bias, epsilon }))
    };
    match Call::of(&x.device(), op) {
        Some(call) => run(call, x, gain, bias),
        None => module::layer_norm(x, gain, bias, epsilon),
    }
}

fn conv<const D: usize, const AXES: usize>(
    x: &Tensor<D>,
    weight: &Tensor<D>,
    bias: &Option<Tensor<1>>,
    options: &ConvOptions<AXES>,
) -> Option<Call> {
    Call::of(&x.device(), || {
        let symmetric = |&(before, after)| (before == after).then_some(before);
        Some(Op::Conv(ConvOp {
            input: spec(x)?,
            weight: spec(weight)?,
            bias: optional_spec(bias)?,
            stride: options.stride.into(),
            padding: options.padding.iter().map(symmetric).collect::<Option<_>>()?,
            dilation: options.dilation.into(),
            groups: options.groups,
        }))
    })
}

fn run<const D: usize, const R: usize>(
    call: Call,
    x: Tensor<D>,
    weight: Tensor<R>,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    let [output] =
        call.run([unwrap(x), unwrap(weight)].into_iter().chain(bias.map(unwrap)).collect());
    wrap(output)
}
