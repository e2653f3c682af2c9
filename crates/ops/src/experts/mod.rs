//! A mixture of gated feed-forward layers.

mod weights;

use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use burn::tensor::ops::FloatTensor;
use burn_offload_kernels::routing::{self, Assignment};
use burn_offload_kernels::{ExpertsOp, ExpertsStep, Op, Projection};

pub use routing::Routing;
pub use weights::{ExpertLayer, Experts};

use crate::launcher::{self, Call, float_type, unwrap, wrap};

/// Sends each row of `x`, `[tokens, width]`, through the experts that its row of `scores` chooses,
/// and adds up their results by their shares.
///
/// # Panics
///
/// If the shapes disagree, or the routing takes no expert or more than there are.
pub fn routed_experts<B: Backend>(
    x: Tensor<B, 2>,
    scores: Tensor<B, 2>,
    experts: impl Into<ExpertLayer<B>>,
    routing: Routing,
) -> Tensor<B, 2> {
    let ([tokens, width], count, layer) = (x.dims(), scores.dims()[1], experts.into());
    let hidden = layer.hidden_size(count, width).filter(|_| scores.dims()[0] == tokens);
    let hidden = hidden.unwrap_or_else(|| {
        let (x, scores) = (x.dims(), scores.dims());
        panic!("the experts' shapes do not fit an input of {x:?} and scores of {scores:?}")
    });
    let (per_token, is_normalized) = routing::settings(routing, count);

    let op = float_type(x.dtype()).filter(|_| scores.dtype() == x.dtype()).map(|dtype| ExpertsOp {
        dtype,
        tokens,
        width,
        hidden,
        experts: count,
        per_token,
        is_normalized,
        activation: layer.activation,
        is_interleaved: matches!(layer.experts, Experts::Interleaved(_)),
        has_biases: layer.biases.is_some(),
        has_scales: layer.scales.is_some(),
    });
    let fast = launcher::of::<B>(&x.device()).zip(op).and_then(|(launcher, op)| {
        launcher.choose(&x.device(), &Op::Experts(op, ExpertsStep::Route))?;
        Some((launcher, op, layer.experts.parts(launcher, x.dtype())?, layer.extras(x.dtype())?))
    });
    let Some((launcher, op, parts, extras)) = fast else {
        return portable(x, scores, &layer, routing);
    };
    let (device, mut operands) = (x.device(), vec![unwrap(x), unwrap(scores)]);
    if !extras.is_empty() {
        operands.extend(step_of::<B>(op, ExpertsStep::CopyExtras, &device).run_for_all(extras));
    }
    let output = launcher.run_banked(&op, operands, &parts);
    wrap(output.unwrap_or_else(|operands| one_by_one(op, &operands, &layer.experts)))
}

fn step_of<B: Backend>(op: ExpertsOp, step: ExpertsStep, device: &B::Device) -> Call<B> {
    let call = Call::of(device, || Some(Op::Experts(op, step)));
    call.expect("the kernels were changed in the middle of an op")
}

/// The same kernels as over a bank, for experts that must each be leased, as those on disk must.
fn one_by_one<B: Backend>(
    op: ExpertsOp,
    operands: &[FloatTensor<B>],
    experts: &Experts<B>,
) -> FloatTensor<B> {
    let [x, scores, extras @ ..] = operands else { unreachable!("there are two or more") };
    let (biases, scales) = extras.split_at(extras.len() - usize::from(op.has_scales));
    let device = B::float_device(x);
    let call = |step| step_of::<B>(op, step, &device);
    let [plan, mut hidden, mut results, loads] = call(ExpertsStep::Route).run(vec![scores.clone()]);
    let loads = wrap::<B, 1>(loads).into_data();
    let tiles = op.tiles_of(loads.iter::<f32>().map(|load| load as usize));
    for (expert, tiles) in tiles.into_iter().enumerate().filter(|(_, tiles)| !tiles.is_empty()) {
        let project = |projection, input, output| {
            let (step, matrix) = (
                ExpertsStep::Project { projection, tiles: tiles.clone() },
                unwrap(experts.matrix(expert, projection)),
            );
            let mut operands = vec![input, matrix, plan.clone(), output];
            operands.extend(biases.get(projection as usize).cloned());
            let [output] = call(step).run(operands);
            output
        };
        hidden = project(Projection::Gate, x.clone(), hidden);
        hidden = project(Projection::Up, x.clone(), hidden);
        results = project(Projection::Down, hidden.clone(), results);
    }
    let [output] = call(ExpertsStep::Mix).run([&[results, plan], scales].concat());
    output
}

fn portable<B: Backend>(
    x: Tensor<B, 2>,
    scores: Tensor<B, 2>,
    experts: &ExpertLayer<B>,
    routing: Routing,
) -> Tensor<B, 2> {
    let (mut mixed, device) = (x.zeros_like(), x.device());
    let (count, scores) = (scores.dims()[1], Vec::from_iter(scores.into_data().iter::<f32>()));
    let assignments = routing::assign(&scores, count, routing);
    for (expert, Assignment { tokens, shares }) in assignments.into_iter().enumerate() {
        mixed = match shares[..] {
            [] => continue,
            [share] if x.dims()[0] == 1 => mixed + experts.run(expert, x.clone()) * share,
            _ => {
                let tokens = Tensor::<B, 1, Int>::from_data(&tokens[..], &device);
                let shares = Tensor::<B, 1>::from_data(&shares[..], (&device, x.dtype()));
                let own = experts.run(expert, x.clone().select(0, tokens.clone()));
                mixed.select_assign(0, tokens, own * shares.unsqueeze_dim(1), IndexingUpdateOp::Add)
            }
        };
    }
    mixed
}
