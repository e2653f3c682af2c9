//! A step of Wan 14B against its resident twin. `benches/wan.py` runs it beside diffusers.

use std::time::Instant;

use anyhow::{Result, anyhow};
use burn::prelude::*;
use burn_offload::{Checkpoint, Offload, OffloadConfig};
use burn_offload_models::wan::{Positions, Wan, WanConfig};
use burn_offload_support::timing::interleaved;
use serde_json::json;

use crate::measure::{Card, difference, sync};
use crate::table::{Table, millis};
use crate::twin::resident_twin;
use crate::{Args, Offloaded, Plain};

const TIMESTEP: f32 = 500.0;
/// After the first, so that the plan has settled.
const WARM_UP_STEPS: usize = 3;

pub fn case(args: &Args, card: &Card) -> Result<Table> {
    let (start, files, device) = (Instant::now(), &args.flux, Default::default());
    let config: WanConfig =
        serde_json::from_slice(&std::fs::read(files.path("transformer/config.json")?)?)?;
    config.check().map_err(|cause| anyhow!(cause))?;
    let latents = Tensor::<Offloaded, 4>::from_data(files.tensor("latents")?, &device);
    let texts = [Tensor::from_data(files.tensor("text")?, &device)];
    let [_, size @ ..] = latents.dims();
    let positions = Positions::new(&config, size, 1, &device);
    let step = |model: &Wan<Offloaded>| {
        let velocity = model.forward(latents.clone(), TIMESTEP, &texts, &positions).remove(0);
        sync().map(|()| velocity)
    };
    let time = |model| {
        let start = Instant::now();
        step(model).map(|_| start.elapsed().as_secs_f64())
    };

    let checkpoint = Checkpoint::open(files.path("transformer")?)?.with_pytorch_layout();
    let offload = args.offload(Some(args.budget_or(2048)))?;
    let model = offload.load(config.init(&device), &checkpoint)?;
    let velocity = step(&model)?.into_data();
    let set_up = start.elapsed().as_secs_f64();
    (0..WARM_UP_STEPS).try_for_each(|_| step(&model).map(drop))?;
    // From here on, other work comes between every two steps.
    let report = offload.report();
    // Whoever watches this process's memory stops here, before the twin adds to it.
    eprintln!("warm");

    // Through an `Offload` of its own, so that the timed one sees no strange order.
    let settings = OffloadConfig::new().with_weight_budget("1GiB".parse()?);
    let source = Offload::<Plain>::new(&device, settings.with_host_budget("512MiB".parse()?))?;
    let resident =
        resident_twin(&source.load(config.init(&device), &checkpoint)?, config.init(&device));
    let expected = step(&resident)?.into_data();
    // A card that has idled is faster for a while, so the link is not timed in between.
    let [resident_step, offloaded_step] =
        interleaved(args.repeats, [&mut || time(&resident), &mut || time(&model)])?;
    let [seconds_per_byte] = interleaved(args.repeats, [&mut card.link()?])?;
    args.write_trace(&offload)?;

    Ok(Table(vec![vec![
        ("step_ms", millis(offloaded_step)),
        ("resident_ms", millis(resident_step)),
        ("ratio_to_resident", json!(offloaded_step / resident_step)),
        ("predicted_ms", json!(report.predicted_step_seconds.map(millis))),
        ("link_gb_per_s", json!(1e-9 / seconds_per_byte)),
        ("set_up_s", json!(set_up)),
        ("weight_bytes", json!(report.peak_weight_bytes)),
        ("difference_from_resident", json!(difference(&velocity, &expected))),
        ("difference_from_diffusers", json!(difference(&velocity, &files.tensor("velocity")?))),
    ]]))
}
