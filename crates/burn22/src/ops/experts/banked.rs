//! Runs routed experts over a bank, so that the router's choice stays on the device.

use burn::module::Param;
use burn::tensor::{StreamId, Tensor};
use burn_offload_core::device::Stream;
use burn_offload_core::tensor::Axes;
use burn_offload_kernels::routing::{self, Routing};
use burn_offload_kernels::{ExpertsOp, ExpertsStep, Op};

use super::{ExpertLayer, Experts};
use crate::ops::launcher::{Call, spec, unwrap, wrap};
use crate::ops::matrix::offloaded;
use crate::weight::{Weight, fail};

/// Returns `None` if each expert must be leased instead.
pub(super) fn run(
    [x, scores]: [&Tensor<2>; 2],
    layer: &ExpertLayer,
    hidden: usize,
    routing: Routing,
) -> Option<Tensor<2>> {
    let (device, dtype, [tokens, width]) = (x.device(), spec(x)?.dtype, x.dims());
    let mut matrices = layer.biases.iter().flatten().chain([scores]);
    let are_alike = matrices.all(|it| spec(it).is_some_and(|it| it.dtype == dtype))
        && layer.scales.iter().all(|it| spec(it).is_some_and(|it| it.dtype == dtype));
    let experts = scores.dims()[1];
    let (per_token, is_normalized) = routing::settings(routing, experts);
    let op = ExpertsOp {
        dtype,
        tokens,
        width,
        hidden,
        experts,
        per_token,
        is_normalized,
        activation: layer.activation,
        is_interleaved: matches!(layer.experts, Experts::Interleaved(_)),
        has_biases: layer.biases.is_some(),
        has_scales: layer.scales.is_some(),
    };
    let copy = Call::of(&device, || are_alike.then_some(Op::Experts(op, ExpertsStep::CopyExtras)))?;

    let of_stacks = |stacks: &[_]| stacks.iter().map(|&it| Some(vec![member(it, x)?])).collect();
    let parts: Option<Vec<Vec<_>>> = match &layer.experts {
        Experts::Stacked(stacks) => of_stacks(stacks),
        Experts::Fused(stacks) | Experts::Interleaved(stacks) => of_stacks(stacks),
        Experts::Separate(all) => {
            (0..3).map(|at| all.iter().map(|it| member(it[at], x)).collect()).collect()
        }
    };
    let parts = parts?;
    let Weight { whole: first, bank, .. } = parts[0][0].weight;
    if parts.iter().flatten().any(|it| it.has_adapter) {
        bank.dissolve();
        return None;
    }
    let parts = parts.iter().map(|it| it.iter().map(|it| (&*it.weight.whole, it.axes)).collect());
    let bank = bank.bank(&op, &Vec::from_iter(parts)).unwrap_or_else(|error| fail(first, error))?;

    let mut operands = vec![unwrap(x.clone()), unwrap(scores.clone())];
    let biases = layer.biases.iter().flatten().cloned().map(unwrap);
    let extras = Vec::from_iter(biases.chain(layer.scales.clone().map(unwrap)));
    if !extras.is_empty() {
        operands.extend(copy.run_over(extras, None));
    }
    let input_bytes = (tokens * width * dtype.size()) as u64;
    let leased = bank.lease(&op, Stream(StreamId::current().value), input_bytes);
    let (lease, op) = leased.unwrap_or_else(|fault| fail(first, fault))?;
    let call = Call::of(&device, || Some(op))?;
    Some(wrap(call.run_over(operands, Some((lease.memory(), None))).remove(0)))
}

struct Member<'a> {
    weight: &'a Weight,
    axes: &'a Axes,
    has_adapter: bool,
}

/// Returns `None` unless it is offloaded, and has the type and the device of `x`.
fn member<'a, const D: usize>(param: &'a Param<Tensor<D>>, x: &Tensor<2>) -> Option<Member<'a>> {
    let (it, terms) =
        offloaded(param, &x.device()).filter(|_| param.base().dtype() == x.dtype())?;
    Some(Member { weight: &it.weight, axes: &it.value.axes, has_adapter: !terms.is_empty() })
}
