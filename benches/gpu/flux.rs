//! One case of FLUX.1-dev against its resident twin. `benches/flux/compare.py` runs them all.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use burn::prelude::*;
use burn_offload::{
    Adapter, Checkpoint, MemorySize, ModelOptions, Offload, OffloadBackend, OffloadConfig,
    StorageFormat,
};
use burn_offload_models::flux::flux_mapping;
use burn_offload_models::flux::{Flux, FluxConfig, Positions, Prompt};
use burn_offload_models::sampling::Schedule;
use burn_offload_support::timing::{interleaved, per_step};
use burn_store::{ModuleStore, SafetensorsStore};
use serde_json::json;

use crate::measure::{Card, difference};
use crate::schedule::{measured_uses, min_step};
use crate::table::{Table, millis};
use crate::twin::resident_twin;
use crate::{Args, Plain, Unfused};

/// After the first, so that the plan has settled.
const WARM_UP_STEPS: usize = 5;
const TIMED_STEPS: usize = 2;
/// These two are exact in bf16, which diffusers rounds them to.
const SIGMA: f32 = 0.5;
const GUIDANCE: f32 = 4.0;
const COLUMNS: usize = 64;

#[derive(clap::Args)]
#[command(next_help_heading = "For `flux` and `wan`")]
pub struct Case {
    /// What `benches/flux/make_checkpoint.py` or `benches/wan.py` wrote
    #[arg(long, value_name = "FOLDER")]
    checkpoint: Option<PathBuf>,
    /// The image is 1024 pixels wide
    #[arg(long, default_value_t = 576)]
    height: usize,
    #[arg(long)]
    host_budget: Option<MemorySize>,
    /// Leave only this much of the card to the process
    #[arg(long)]
    card: Option<MemorySize>,
    /// A file in the checkpoint's folder that has the transformer, under its original names
    #[arg(long, value_name = "NAME")]
    gguf: Option<String>,
    /// A file in the checkpoint's folder. The step is timed again with it
    #[arg(long, value_name = "NAME")]
    lora: Option<String>,
}

pub fn case(args: &Args, card: &Card) -> Result<Table> {
    match args.unfused {
        true => measure::<Unfused>(args, card),
        false => measure::<Plain>(args, card),
    }
}

/// A model with its inputs.
struct Run<B: Backend> {
    model: Flux<B>,
    noise: Tensor<B, 2>,
    prompt: Prompt<B>,
}

impl<B: Backend> Run<B> {
    fn new(model: Flux<B>, config: &FluxConfig, case: &Case) -> Result<Self> {
        let (device, rows) = (Default::default(), case.height / 16);
        let read = |name| case.tensor(name).map(|data| Tensor::<B, 2>::from_data(data, &device));
        let (text, pooled) = (read("prompt_embeds")?, read("pooled_prompt_embeds")?);
        let positions = Positions::new(config, text.dims()[0], [rows, COLUMNS], &device);
        let noise = read("latents")?.narrow(0, 0, rows * COLUMNS);
        Ok(Self { model, noise, prompt: Prompt { text, pooled, guidance: GUIDANCE, positions } })
    }

    fn velocity(&self) -> Result<Tensor<B, 2>> {
        let velocity = self.model.forward(self.noise.clone(), SIGMA, &self.prompt);
        B::sync(&Default::default())?;
        Ok(velocity)
    }

    fn time(&self) -> Result<f64> {
        per_step(TIMED_STEPS, || self.velocity().map(drop))
    }

    fn denoise(&self) -> TensorData {
        let levels = Schedule::default().levels(WARM_UP_STEPS, self.noise.dims()[0]).into_iter();
        levels
            .fold(self.noise.clone(), |it, levels| self.model.step(it, levels, &self.prompt))
            .into_data()
    }
}

impl Case {
    pub fn path(&self, name: &str) -> Result<PathBuf> {
        Ok(self.checkpoint.as_ref().context("this needs `--checkpoint`")?.join(name))
    }

    pub fn tensor(&self, name: &str) -> Result<TensorData> {
        let mut store = SafetensorsStore::from_file(self.path("tensors.safetensors")?);
        let found = store.get_snapshot(name)?.with_context(|| format!("there is no `{name}`"))?;
        found.to_data().map_err(|cause| anyhow!("{cause}"))
    }

    fn load<B: Backend>(
        &self,
        offload: &Offload<B>,
        config: &FluxConfig,
        storage: StorageFormat,
    ) -> Result<Flux<OffloadBackend<B>>> {
        let checkpoint =
            Checkpoint::open(self.path(self.gguf.as_deref().unwrap_or("transformer"))?)?;
        let checkpoint = checkpoint.with_mapping(&flux_mapping())?.with_pytorch_layout();
        let loader = offload.with_options(ModelOptions::new().with_storage(storage));
        Ok(loader.load(config.init(&Default::default()), checkpoint)?)
    }

    /// Through an `Offload` of its own, so that the timed one sees no strange order.
    fn resident<B: Backend>(
        &self,
        config: &FluxConfig,
        storage: StorageFormat,
    ) -> Result<Run<OffloadBackend<B>>> {
        if self.gguf.is_some() {
            // Its blocks stay packed on the device.
            let settings = OffloadConfig::new().with_weight_budget("16GiB".parse()?);
            return Run::new(
                self.load(&Offload::<B>::new(&Default::default(), settings)?, config, storage)?,
                config,
                self,
            );
        }
        let mut settings = OffloadConfig::new().with_weight_budget("1GiB".parse()?);
        if storage == StorageFormat::Native {
            settings = settings.with_host_budget("512MiB".parse()?);
        }
        let source =
            self.load(&Offload::<B>::new(&Default::default(), settings)?, config, storage)?;
        Run::new(resident_twin(&source, config.init(&Default::default())), config, self)
    }
}

fn measure<B: Backend>(args: &Args, card: &Card) -> Result<Table> {
    let (case, device) = (&args.flux, B::Device::default());
    let config: FluxConfig =
        serde_json::from_slice(&std::fs::read(case.path("transformer/config.json")?)?)?;
    let left = case.card.and_then(MemorySize::as_bytes).map(|bytes| bytes as usize);
    let crowd = left.map(|left| card.crowd(left.saturating_sub(card.used()?))).transpose()?;
    let taken_bytes = crowd.as_ref().map_or(0, |it| it.len());

    let start = Instant::now();
    let mut settings = OffloadConfig::new().with_trace(true);
    if let Some(budget) = case.host_budget {
        settings = settings.with_host_budget(budget);
    }
    let offload = Offload::<B>::new(&device, settings)?;
    offload.set_weight_budget(args.budget)?;
    let mut run = Run::new(case.load(&offload, &config, args.storage)?, &config, case)?;
    let velocity = run.velocity()?.into_data();
    let set_up = start.elapsed().as_secs_f64();
    let latents = run.denoise();
    let alone = run.time()?;
    // Whoever watches this process's memory stops here, before the twin adds to it.
    eprintln!("warm");

    // An automatic budget would follow the card's free memory.
    let settled = offload.report();
    if args.budget.is_none() {
        offload.set_weight_budget(MemorySize::bytes(settled.budget_bytes))?;
    }
    drop(crowd);
    let resident = case.resident::<B>(&config, args.storage)?;
    let expected = resident.denoise();
    let [seconds_per_byte, resident_step, step] = interleaved(
        args.repeats,
        [&mut card.link()?, &mut || resident.time(), &mut || run.time()],
    )?;
    args.write_trace(&offload)?;
    let report = offload.report();
    let beside_copies = card.beside_copies(|| resident.time())?;

    let budget_copy = report.budget_bytes as f64 * seconds_per_byte;
    let floor = resident_step.max(report.stored_bytes as f64 * seconds_per_byte - budget_copy);
    let loader = offload.with_options(ModelOptions::new().with_storage(args.storage));
    let uses = measured_uses(&offload, &loader.dry_run(&config.init(&device))?, seconds_per_byte)?;
    // A dry run knows nothing of a file's blocks.
    let best = case.gguf.is_none().then(|| min_step(&uses, budget_copy, resident_step).max(floor));
    let theirs = case.tensor(&format!("velocity_{}", case.height)).ok();
    let mut adapted_step = None;
    if let Some(name) = &case.lora {
        offload.add_adapter(&mut run.model, &Adapter::open(case.path(name)?)?, 1.0)?;
        run.denoise();
        adapted_step = Some(interleaved(args.repeats, [&mut || run.time()])?[0]);
    }
    Ok(Table(vec![vec![
        ("step_ms", millis(step)),
        ("step_with_lora_ms", json!(adapted_step.map(millis))),
        ("step_before_twin_ms", millis(alone)),
        ("resident_ms", millis(resident_step)),
        ("resident_beside_copies_ms", millis(beside_copies)),
        ("link_gb_per_s", json!(1e-9 / seconds_per_byte)),
        ("floor_ms", millis(floor)),
        ("ratio_to_floor", json!(step / floor)),
        ("best_schedule_ms", json!(best.map(millis))),
        ("ratio_to_best_schedule", json!(best.map(|best| step / best))),
        ("predicted_ms", json!(report.predicted_step_seconds.map(millis))),
        ("achieved_gb_per_s", json!(report.link_bytes_per_second.map(|it| it / 1e9))),
        ("set_up_s", json!(set_up)),
        ("weight_bytes", json!(settled.peak_weight_bytes)),
        ("window_bytes", json!(report.window_bytes)),
        ("plans", json!(report.plans)),
        ("taken_bytes", json!(taken_bytes)),
        ("latents_difference", json!(difference(&latents, &expected))),
        ("difference_from_diffusers", json!(theirs.map(|it| difference(&velocity, &it)))),
    ]]))
}
