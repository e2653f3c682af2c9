//! Decoding with a mixture of experts, whose routing is skewed as a real router's is.

use anyhow::Result;
use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::tensor::{DType, Distribution};
use burn_offload::OffloadBackend;
use burn_offload_models::{ExpertForm, Mixture, MixtureConfig};
use burn_offload_support::routing::{Routing, ideal_misses, skewed};
use burn_offload_support::timing::{interleaved, per_step};
use serde_json::json;

use crate::measure::{Card, difference, free_pool, seeded};
use crate::table::{Row, Table, millis};
use crate::{Args, Plain, Unfused};

const LAYERS: usize = 16;
const EXPERTS: usize = 64;
const CHOSEN: usize = 8;
const WIDTH: usize = 2048;
const HIDDEN: usize = 1024;
const EXPERT_BYTES: usize = 3 * 2 * WIDTH * HIDDEN;
const SKEW: f64 = 1.15;
const WARM_UP_TOKENS: usize = 32;
const TOKENS_IN_A_REPEAT: usize = 8;

pub fn decode(args: &Args, card: &Card) -> Result<Table> {
    let case = if args.unfused { case::<Unfused> } else { case::<Plain> };
    let rows = [ExpertForm::Modules, ExpertForm::Narrowed].map(|form| case(args, card, form));
    Ok(Table(rows.into_iter().collect::<Result<_>>()?))
}

fn case<B: Backend>(args: &Args, card: &Card, form: ExpertForm) -> Result<Row> {
    free_pool()?;
    let config =
        MixtureConfig { form, layers: LAYERS, experts: EXPERTS, width: WIDTH, hidden: HIDDEN };
    let (offload, device) = (args.offload_on::<B>(Some(args.budget_or(3072)))?, Default::default());
    let resident = seeded(config.init::<OffloadBackend<B>>(&device), Ok)?;
    let model = offload.apply(resident.clone())?;
    let input = Tensor::random([1, WIDTH], Distribution::Normal(0.0, 1.0), &device);
    let run = |model: &Mixture<OffloadBackend<B>>, routing: &Routing| {
        model.forward(input.clone(), routing).try_into_data()
    };

    // A prompt uses every expert, which also pins them all.
    run(&model, &vec![Vec::from_iter(0..EXPERTS); LAYERS])?;
    let timed = usize::from(args.repeats) * (TOKENS_IN_A_REPEAT + 1);
    let tokens =
        Vec::from_iter(skewed([LAYERS, EXPERTS, CHOSEN], SKEW, 0).take(WARM_UP_TOKENS + timed));
    let warm_up = &tokens[..WARM_UP_TOKENS];
    let outputs_of = |model| warm_up.iter().map(|it| run(model, it)).collect::<Result<Vec<_>, _>>();
    let (found, of_resident) = (outputs_of(&model)?, outputs_of(&resident)?);

    let timer = |model| {
        let mut tokens = tokens[WARM_UP_TOKENS..].iter();
        move || {
            per_step(TOKENS_IN_A_REPEAT, || {
                Ok(run(model, tokens.next().expect("each repeat has its own")).map(drop)?)
            })
        }
    };
    let before = offload.report();
    let [offloaded, alone, per_byte] =
        interleaved(args.repeats, [&mut timer(&model), &mut timer(&resident), &mut card.link()?])?;
    let report = offload.report();
    args.write_trace(&offload)?;

    let exact = in_f32(&resident, &input, warm_up)?;
    let misses = ideal_misses(&tokens, report.budget_bytes as usize / EXPERT_BYTES);
    let ideal_bytes =
        (misses[WARM_UP_TOKENS..].iter().sum::<usize>() * EXPERT_BYTES / timed) as f64;
    Ok(vec![
        ("form", json!(format!("{form:?}"))),
        ("token_ms", millis(offloaded)),
        ("resident_ms", millis(alone)),
        ("ideal_misses_ms", millis(ideal_bytes * per_byte)),
        ("ratio", json!(offloaded / (alone + ideal_bytes * per_byte))),
        (
            "moved_mb",
            json!((report.streamed_bytes - before.streamed_bytes) as f64 / timed as f64 / 1e6),
        ),
        ("ideal_mb", json!(ideal_bytes / 1e6)),
        ("stall_ms", millis((report.stall_seconds - before.stall_seconds) / timed as f64)),
        ("link_gb_per_second", json!(1e-9 / per_byte)),
        ("difference", json!(largest_difference(&found, &of_resident))),
        ("off_f32", json!(largest_difference(&found, &exact))),
        ("resident_off_f32", json!(largest_difference(&of_resident, &exact))),
    ])
}

fn largest_difference(found: &[TensorData], expected: &[TensorData]) -> f32 {
    found.iter().zip(expected).map(|(found, it)| difference(found, it)).fold(0.0, f32::max)
}

/// Each token's output with the same weights in f32. Only one layer is that large at a time.
fn in_f32<B: Backend>(
    model: &Mixture<B>,
    input: &Tensor<B, 2>,
    tokens: &[Routing],
) -> Result<Vec<TensorData>> {
    struct Widen;

    impl<B: Backend> ModuleMapper<B> for Widen {
        fn map_float<const D: usize>(&mut self, it: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
            it.map(|tensor| tensor.cast(DType::F32))
        }
    }

    let mut values = vec![input.clone().cast(DType::F32); tokens.len()];
    for (index, layer) in model.layers().map(|it| it.map(&mut Widen)).enumerate() {
        let step = |(x, routing): (_, &Routing)| layer.forward(x, &routing[index..]);
        values = values.into_iter().zip(tokens).map(step).collect();
    }
    Ok(values.into_iter().map(Tensor::try_into_data).collect::<Result<_, _>>()?)
}
