//! A time that no schedule can beat, given each weight's size and the compute that follows it.

use std::collections::HashMap;

use anyhow::{Context, Result};
use burn::prelude::Backend;
use burn_offload::{DryRun, Offload, Placement, WeightPlan};
use burn_offload_support::timing::median;
use serde_json::Value;

#[derive(Clone, Copy)]
pub struct Use {
    copy_seconds: f64,
    compute_seconds: f64,
}

/// The uses of a step, from the timeline of a model that declares its weights in the order of use.
///
/// A span of compute is named after its first weight, and all its time goes to that one. That
/// lets the others arrive later than they really may, which can only lower the bound.
pub fn measured_uses<B: Backend>(
    offload: &Offload<B>,
    plan: &DryRun,
    seconds_per_byte: f64,
) -> Result<Vec<Use>> {
    const LATEST_STEPS: usize = 5;
    let file = tempfile::NamedTempFile::new()?;
    offload.write_trace(&file)?;
    let trace: Value = serde_json::from_slice(&std::fs::read(&file)?)?;
    let weights: Vec<_> =
        plan.weights.iter().filter(|it| it.placement != Placement::Kept).collect();
    let index_of: HashMap<_, _> = weights.iter().map(|it| &*it.path).zip(0..).collect();

    let mut steps: Vec<Vec<f64>> = Vec::new();
    let mut previous = usize::MAX;
    for span in trace["traceEvents"]
        .as_array()
        .context("no events")?
        .iter()
        .filter(|it| it["cat"] == "compute")
    {
        let index =
            *span["name"].as_str().and_then(|it| index_of.get(it)).context("an unknown group")?;
        if index < std::mem::replace(&mut previous, index) {
            steps.push(vec![0.0; weights.len()]);
        }
        steps.last_mut().context("no step")?[index] +=
            span["dur"].as_f64().context("no duration")? * 1e-6;
    }
    // The last may be incomplete.
    let steps: Vec<_> = steps.iter().rev().skip(1).take(LATEST_STEPS).collect();
    if steps.is_empty() {
        // Nothing streams, so nothing was fenced.
        return Ok(Vec::new());
    }
    let used = |(index, weight): (usize, &&WeightPlan)| Use {
        copy_seconds: weight.stored_bytes as f64 * seconds_per_byte,
        compute_seconds: median(steps.iter().map(|step| step[index]).collect()),
    };
    Ok(weights.iter().enumerate().map(used).collect())
}

/// When a run of uses begins, at most the budget of its weights is on the device. So the run takes
/// at least its compute, and at least the copying of the rest. This cuts the cycle into the runs
/// that add up to the most.
///
/// Fences inflate the measured times, so they are first scaled down to a step of
/// `resident_seconds`.
pub fn min_step(uses: &[Use], budget_copy_seconds: f64, resident_seconds: f64) -> f64 {
    let scale = (resident_seconds / uses.iter().map(|it| it.compute_seconds).sum::<f64>()).min(1.0);
    let from = |start: usize| {
        let turn: Vec<_> = uses[start..].iter().chain(&uses[..start]).collect();
        let mut longest = vec![0.0f64];
        for (last, used) in turn.iter().enumerate() {
            let (mut copying, mut best) = (-budget_copy_seconds, longest[last]);
            for first in (0..=last).rev() {
                copying += turn[first].copy_seconds;
                best = best.max(longest[first] + copying);
            }
            longest.push(best + used.compute_seconds * scale);
        }
        longest[turn.len()]
    };
    (0..uses.len()).map(from).fold(0.0, f64::max)
}
