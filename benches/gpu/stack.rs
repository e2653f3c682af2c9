//! The stack of residual blocks, against its floor.

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_offload::{MemorySize, Offload, Report};
use burn_offload_models::{Stack, StackConfig};
use burn_offload_support::timing::{interleaved, per_step};
use serde_json::json;

use crate::measure::{Card, difference, seeded, sync};
use crate::table::{Row, Table, millis};
use crate::{Args, Offloaded, Plain};

pub const BLOCKS: usize = 24;
const WIDTH: usize = 3072;
const HIDDEN: usize = 12_288;
/// Enough for the kernels to be tuned and the plan to settle.
pub const WARM_UP_STEPS: usize = 8;
/// A repeat has about this many tokens in all, and at least two steps.
const TOKENS_TIMED: usize = 8192;

pub fn config(blocks: usize) -> StackConfig {
    StackConfig { blocks, width: WIDTH, hidden: HIDDEN }
}

/// On `OffloadBackend`, so that it runs the same kernels as an offloaded one.
pub fn resident(blocks: usize) -> Result<Stack<Offloaded>> {
    seeded(config(blocks).init(&Default::default()), Ok)
}

pub fn offloaded(blocks: usize, offload: &Offload<Plain>) -> Result<Stack<Offloaded>> {
    seeded(config(blocks).init(&Default::default()), |model| Ok(offload.apply(model)?))
}

pub fn input<B: Backend>(tokens: usize) -> Tensor<B, 2> {
    B::seed(&Default::default(), 11);
    Tensor::random([tokens, WIDTH], Distribution::Normal(0.0, 1.0), &Default::default())
}

pub fn step<B: Backend>(model: &Stack<B>, input: &Tensor<B, 2>) -> Result<Tensor<B, 2>> {
    let output = model.forward(input.clone());
    sync()?;
    Ok(output)
}

pub fn lengths(args: &Args, card: &Card) -> Result<Table> {
    let lengths = if args.tokens.is_empty() { &[1024, 4096, 16_384] } else { &args.tokens[..] };
    let offload = args.offload(Some(args.budget_or(432)))?;
    let model = offloaded(BLOCKS, &offload)?;
    // The driver's figure is taken before the resident model adds to it.
    let mut driver_figures = Vec::new();
    for &tokens in lengths {
        per_step(1, || step(&model, &input(tokens)).map(drop))?;
        driver_figures.push(offload.report().device_used_bytes);
    }

    let reference = resident(BLOCKS)?;
    let mut rows = Vec::new();
    for (&tokens, driver_figure) in lengths.iter().zip(driver_figures) {
        let comparison = compare(args, card, tokens, &reference, &model, &offload)?;
        let mut row = vec![("tokens", json!(tokens))];
        row.extend(comparison.figures());
        row.push(("driver_bytes", json!(driver_figure)));
        rows.push(row);
    }
    args.write_trace(&offload)?;
    Ok(Table(rows))
}

pub fn curve(args: &Args, card: &Card) -> Result<Table> {
    let offload = args.offload(None)?;
    let (model, reference) = (offloaded(BLOCKS, &offload)?, resident(BLOCKS)?);
    let mut rows = Vec::new();
    for percent in [10, 25, 50, 75, 100] {
        let budget = offload.report().model_bytes * percent / 100;
        offload.set_weight_budget(MemorySize::bytes(budget))?;
        let comparison = compare(args, card, args.length(), &reference, &model, &offload)?;
        let mut row = vec![("budget_percent", json!(percent))];
        row.extend(comparison.figures());
        rows.push(row);
    }
    args.write_trace(&offload)?;
    Ok(Table(rows))
}

struct Comparison {
    seconds_per_byte: f64,
    resident: f64,
    offloaded: f64,
    /// The largest in any step.
    difference: f32,
    report: Report,
}

fn compare(
    args: &Args,
    card: &Card,
    tokens: usize,
    reference: &Stack<Offloaded>,
    model: &Stack<Offloaded>,
    offload: &Offload<Plain>,
) -> Result<Comparison> {
    let input = input::<Offloaded>(tokens);
    let expected = step(reference, &input)?.into_data();
    let steps = (TOKENS_TIMED / tokens).clamp(2, 8);
    per_step(WARM_UP_STEPS, || step(model, &input).map(drop))?;

    let (mut largest, mut report) = (0.0, offload.report());
    let mut time_offloaded = || {
        let mut outputs = Vec::new();
        let seconds = per_step(steps, || step(model, &input).map(|output| outputs.push(output)))?;
        report = offload.report();
        let differences = outputs.into_iter().map(|it| difference(&it.into_data(), &expected));
        largest = differences.chain([largest]).max_by(f32::total_cmp).unwrap_or(largest);
        Ok(seconds)
    };
    let [seconds_per_byte, resident, offloaded] = interleaved(
        args.repeats,
        [
            &mut card.link()?,
            &mut || per_step(steps, || step(reference, &input).map(drop)),
            &mut time_offloaded,
        ],
    )?;
    Ok(Comparison { seconds_per_byte, resident, offloaded, difference: largest, report })
}

impl Comparison {
    fn figures(&self) -> Row {
        let Report { model_bytes, budget_bytes, peak_weight_bytes, .. } = self.report;
        let resident = self.resident;
        let copy_once = model_bytes as f64 * self.seconds_per_byte;
        let min_copying = model_bytes.saturating_sub(budget_bytes) as f64 * self.seconds_per_byte;
        let floor = resident.max(min_copying);
        vec![
            ("link_gb_per_s", json!(1e-9 / self.seconds_per_byte)),
            ("resident_ms", millis(resident)),
            ("copy_once_ms", millis(copy_once)),
            ("floor_ms", millis(floor)),
            ("step_ms", millis(self.offloaded)),
            ("predicted_ms", json!(self.report.predicted_step_seconds.map(millis))),
            ("ratio_to_floor", json!(self.offloaded / floor)),
            ("ratio_to_copy_once_floor", json!(self.offloaded / resident.max(copy_once))),
            ("identical", json!(self.difference == 0.0)),
            ("difference", json!(self.difference)),
            ("achieved_gb_per_s", json!(self.report.link_bytes_per_second.map(|it| it / 1e9))),
            ("budget_bytes", json!(budget_bytes)),
            ("window_bytes", json!(self.report.window_bytes)),
            ("peak_weight_bytes", json!(peak_weight_bytes)),
        ]
    }
}
