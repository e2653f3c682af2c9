//! The stack in each storage format, and the speed of expansion alone.

use std::time::Instant;

use anyhow::Result;
use burn::nn::Linear;
use burn::tensor::quantization::{QuantLevel, QuantScheme, QuantValue};
use burn_offload::{Aliasing, MemorySize, ModelOptions, StorageFormat};
use burn_offload_models::Stack;
use burn_offload_support::timing::{interleaved, per_step};
use serde_json::json;

use crate::measure::{Card, free_pool, seeded, sync};
use crate::stack::{self, BLOCKS, WARM_UP_STEPS};
use crate::table::{Row, Table, millis};
use crate::{Args, Offloaded};

const STEPS: usize = 8;
/// Enough for every weight to stay on the device.
pub const AMPLE: MemorySize = MemorySize::bytes(5 << 30);

pub fn compare(args: &Args, card: &Card) -> Result<Table> {
    let int8 =
        QuantScheme::default().with_value(QuantValue::Q8S).with_level(QuantLevel::block([64]));
    let formats = [
        ("lossless", StorageFormat::Lossless),
        ("fp8-e4m3", StorageFormat::Fp8E4m3),
        ("fp8-scaled", StorageFormat::Fp8Scaled),
        ("int8", StorageFormat::Quantized(int8)),
    ];
    let offload = args.offload(Some(args.budget_or(432)))?;
    let native = stack::offloaded(BLOCKS, &offload)?;
    let rows = formats.map(|(name, format)| {
        let mut row = vec![("format", json!(name))];
        row.extend(measure(args, card, format, &native)?);
        free_pool().map(|()| row)
    });
    Ok(Table(rows.into_iter().collect::<Result<_>>()?))
}

fn measure(
    args: &Args,
    card: &Card,
    format: StorageFormat,
    native: &Stack<Offloaded>,
) -> Result<Row> {
    let offload = args.offload(Some(args.budget_or(432)))?;
    let loader = offload.with_options(ModelOptions::new().with_storage(format));
    let model =
        seeded(stack::config(BLOCKS).init(&Default::default()), |it| Ok(loader.apply(it)?))?;
    let input = stack::input::<Offloaded>(args.length());
    let time = |model, steps| per_step(steps, || stack::step(model, &input).map(drop));
    time(native, WARM_UP_STEPS)?;
    time(&model, WARM_UP_STEPS)?;
    let [seconds_per_byte, native_step, step] = interleaved(
        args.repeats,
        [&mut card.link()?, &mut || time(native, STEPS), &mut || time(&model, STEPS)],
    )?;
    let (report, output) = (offload.report(), stack::step(&model, &input)?.into_data());
    args.write_trace(&offload)?;

    // The host expands the weights of this one, so the kernel has no part in it.
    let rounded = offload.restore(model.clone())?;
    let expected = stack::step(&rounded, &input)?.into_data();
    offload.set_weight_budget(AMPLE)?;
    time(&model, WARM_UP_STEPS)?;
    let linears = || model.blocks.iter().flat_map(|block| [&block.up, &block.down]);
    let [unstreamed, expansion] =
        interleaved(args.repeats, [&mut || time(&model, STEPS), &mut || expand_all(linears())])?;
    let min_copying =
        report.stored_bytes.saturating_sub(report.budget_bytes) as f64 * seconds_per_byte;
    Ok(vec![
        ("stored_share", json!(report.stored_bytes as f64 / report.model_bytes as f64)),
        ("native_step_ms", millis(native_step)),
        ("step_ms", millis(step)),
        ("speed_up", json!(native_step / step)),
        ("ratio_to_floor", json!(step / min_copying.max(unstreamed))),
        ("wholly_resident_ms", millis(unstreamed)),
        ("expansion_gb_per_s", json!(1e-9 / expansion)),
        ("identical_to_rounded", json!(output == expected)),
        ("peak_weight_bytes", json!(report.peak_weight_bytes)),
        ("driver_bytes", json!(report.device_used_bytes)),
    ])
}

/// The seconds that a byte of output takes, launches included.
pub fn expand_all<'a>(linears: impl Iterator<Item = &'a Linear<Offloaded>>) -> Result<f64> {
    sync()?;
    let (start, mut bytes) = (Instant::now(), 0);
    for weight in linears.map(|linear| linear.weight.val()) {
        bytes += weight.shape().num_elements() * weight.dtype().size();
        Offloaded::with_inner([weight.into_primitive().tensor()], Aliasing::Never, drop);
    }
    sync()?;
    Ok(start.elapsed().as_secs_f64() / bytes as f64)
}
