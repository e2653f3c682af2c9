//! The stack of residual blocks, against its floor.

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::activation::gelu;
use burn_offload::{MemorySize, Offload, Report};
use serde_json::json;

use crate::measure::{Card, difference, seeded, sync};
use crate::models::{Stack, StackConfig};
use crate::table::{Row, Table, millis};
use crate::timing::{interleaved, per_step};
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

pub fn resident(blocks: usize) -> Result<Stack<Plain>> {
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

/// On Hopper the library keeps large products unfused, which changes the kernels. This makes a
/// resident model do the same.
pub fn step_cut_alike(model: &Stack<Plain>, input: &Tensor<Plain, 2>) -> Result<Tensor<Plain, 2>> {
    let output = model.blocks.iter().fold(input.clone(), |x, block| {
        let hidden = drained(block.up.forward(block.norm.forward(x.clone())));
        x + drained(block.down.forward(gelu(hidden)))
    });
    sync().map(|()| output)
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
    plain: f64,
    drained: f64,
    alike: f64,
    offloaded: f64,
    is_identical: bool,
    is_identical_alike: bool,
    /// Between the two resident outputs.
    cut_difference: f32,
    report: Report,
}

fn compare(
    args: &Args,
    card: &Card,
    tokens: usize,
    reference: &Stack<Plain>,
    model: &Stack<Offloaded>,
    offload: &Offload<Plain>,
) -> Result<Comparison> {
    let (plain_input, input) = (input::<Plain>(tokens), input::<Offloaded>(tokens));
    let expected = step(reference, &plain_input)?.into_data();
    let steps = (TOKENS_TIMED / tokens).clamp(2, 8);
    per_step(WARM_UP_STEPS, || step(model, &input).map(drop))?;

    // Streaming drains Fusion's queue as it goes, so the resident model may do that too.
    let drained_step = || {
        let blocks = reference.blocks.iter();
        let output = blocks.fold(plain_input.clone(), |x, block| drained(block.forward(x)));
        sync().map(|()| drop(output))
    };
    let expected_alike = step_cut_alike(reference, &plain_input)?.into_data();

    let (mut is_identical, mut is_identical_alike) = (true, true);
    let mut report = offload.report();
    let mut time_offloaded = || {
        let mut outputs = Vec::new();
        let seconds = per_step(steps, || step(model, &input).map(|output| outputs.push(output)))?;
        report = offload.report();
        for output in outputs.into_iter().map(Tensor::into_data) {
            is_identical &= output == expected;
            is_identical_alike &= output == expected_alike;
        }
        Ok(seconds)
    };
    let [seconds_per_byte, plain, drained, alike, offloaded] = interleaved(
        args.repeats,
        [
            &mut card.link()?,
            &mut || per_step(steps, || step(reference, &plain_input).map(drop)),
            &mut || per_step(steps, drained_step),
            &mut || per_step(steps, || step_cut_alike(reference, &plain_input).map(drop)),
            &mut time_offloaded,
        ],
    )?;
    let cut_difference = difference(&expected_alike, &expected);
    Ok(Comparison {
        seconds_per_byte,
        plain,
        drained,
        alike,
        offloaded,
        is_identical,
        is_identical_alike,
        cut_difference,
        report,
    })
}

/// Sends off the ops that Fusion has queued, without waiting for the device.
fn drained(x: Tensor<Plain, 2>) -> Tensor<Plain, 2> {
    #[cfg(feature = "fusion")]
    x.clone().into_primitive().tensor().client.sync(|| ());
    x
}

impl Comparison {
    fn figures(&self) -> Row {
        let Report { model_bytes, budget_bytes, peak_weight_bytes, .. } = self.report;
        let resident = self.plain.min(self.drained);
        let copy_once = model_bytes as f64 * self.seconds_per_byte;
        let least_copying = model_bytes.saturating_sub(budget_bytes) as f64 * self.seconds_per_byte;
        let floor = resident.max(least_copying);
        vec![
            ("link_gb_per_s", json!(1e-9 / self.seconds_per_byte)),
            ("resident_ms", millis(self.plain)),
            ("resident_drained_ms", millis(self.drained)),
            ("resident_cut_alike_ms", millis(self.alike)),
            ("copy_once_ms", millis(copy_once)),
            ("floor_ms", millis(floor)),
            ("step_ms", millis(self.offloaded)),
            ("predicted_ms", json!(self.report.predicted_step_seconds.map(millis))),
            ("ratio_to_floor", json!(self.offloaded / floor)),
            ("ratio_to_copy_once_floor", json!(self.offloaded / resident.max(copy_once))),
            ("identical", json!(self.is_identical)),
            ("identical_to_cut_alike", json!(self.is_identical_alike)),
            ("cut_difference", json!(self.cut_difference)),
            ("achieved_gb_per_s", json!(self.report.link_bytes_per_second.map(|it| it / 1e9))),
            ("budget_bytes", json!(budget_bytes)),
            ("window_bytes", json!(self.report.window_bytes)),
            ("peak_weight_bytes", json!(peak_weight_bytes)),
        ]
    }
}
