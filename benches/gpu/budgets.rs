//! Several stacks that share one budget, named or automatic.

use std::time::Instant;

use anyhow::Result;
use burn::prelude::TensorData;
use burn_offload_support::timing::{interleaved, per_step};
use serde_json::json;

use crate::measure::{Card, difference, free_pool};
use crate::stack::{WARM_UP_STEPS, input, offloaded, resident, step};
use crate::table::{Table, millis};
use crate::{Args, Offloaded};

const LOOP_STEPS: usize = 20;

pub fn pipeline(args: &Args) -> Result<Table> {
    const STEPS_TO_SETTLE: usize = 2;
    let budget = Some(args.budget_or(2048));
    let (shared, private) = (args.offload(budget)?, args.offload(budget)?);
    let (encoder, denoiser) = (offloaded(12, &shared)?, offloaded(24, &shared)?);
    let (decoder, alone) = (offloaded(8, &shared)?, offloaded(24, &private)?);
    let prompt = input::<Offloaded>(args.length());
    per_step(WARM_UP_STEPS, || step(&alone, &prompt).map(drop))?;

    let mut loops = Vec::new();
    let mut time_pipeline = || {
        let mut latents = step(&encoder, &prompt)?;
        let mut times = Vec::new();
        for _ in 0..LOOP_STEPS {
            let start = Instant::now();
            latents = step(&denoiser, &latents)?;
            times.push(start.elapsed().as_secs_f64());
        }
        step(&decoder, &latents)?;
        let settled = times.split_off(STEPS_TO_SETTLE);
        let mean = settled.iter().sum::<f64>() / settled.len() as f64;
        loops.push((mean, settled));
        Ok(mean)
    };
    let mut time_alone = || per_step(LOOP_STEPS, || step(&alone, &prompt).map(drop));
    let [in_pipeline, alone] = interleaved(args.repeats, [&mut time_pipeline, &mut time_alone])?;
    args.write_trace(&shared)?;

    let (first_mean, first_times) = &loops[0];
    let report = shared.report();
    Ok(Table(vec![vec![
        ("alone_ms", millis(alone)),
        ("in_pipeline_ms", millis(in_pipeline)),
        ("ratio", json!(in_pipeline / alone)),
        ("first_run_ratio", json!(first_mean / alone)),
        ("first_run_third_step", json!(first_times[0] / alone)),
        ("first_run_slowest_step", json!(first_times.iter().copied().fold(0.0, f64::max) / alone)),
        ("budget_bytes", json!(report.budget_bytes)),
        ("peak_weight_bytes", json!(report.peak_weight_bytes)),
        ("plans", json!(report.plans)),
    ]]))
}

pub fn crowded(args: &Args, card: &Card) -> Result<Table> {
    const LEFT_FREE: usize = 2560 << 20;
    const LOOP_BLOCKS: usize = 72;
    const DECODER_BLOCKS: usize = 2;
    const DECODER_GROWTH: usize = 16;
    let lengths = [args.length(), DECODER_GROWTH * args.length()];
    let resident_output = |blocks, tokens| -> Result<TensorData> {
        Ok(step(&resident(blocks)?, &input(tokens))?.into_data())
    };
    let expected_looped = resident_output(LOOP_BLOCKS, lengths[0])?;
    let expected_decoded = resident_output(DECODER_BLOCKS, lengths[1])?;
    free_pool()?;

    let _taken = card.crowd(LEFT_FREE)?;
    let free_bytes = card.free()?;
    let offload = args.offload(None)?;
    let looping = offloaded(LOOP_BLOCKS, &offload)?;
    let decoder = offloaded(DECODER_BLOCKS, &offload)?;
    let mut rows = Vec::new();
    for run in 1..=2 {
        let latents = input::<Offloaded>(lengths[0]);
        per_step(WARM_UP_STEPS, || step(&looping, &latents).map(drop))?;
        let seconds = per_step(4, || step(&looping, &latents).map(drop))?;
        let looped = step(&looping, &latents)?.into_data();
        let in_loop = offload.report();
        let decoded = step(&decoder, &input(lengths[1]))?.into_data();
        rows.push(vec![
            ("run", json!(run)),
            ("free_bytes", json!(free_bytes)),
            ("model_bytes", json!(in_loop.model_bytes)),
            ("step_ms", millis(seconds)),
            ("budget_in_loop_bytes", json!(in_loop.budget_bytes)),
            ("budget_in_decoder_bytes", json!(offload.report().budget_bytes)),
            ("identical", json!(looped == expected_looped && decoded == expected_decoded)),
            (
                "difference",
                json!(
                    difference(&looped, &expected_looped)
                        .max(difference(&decoded, &expected_decoded))
                ),
            ),
        ]);
    }
    args.write_trace(&offload)?;
    Ok(Table(rows))
}
