//! What the portable transport costs, on wgpu with Fusion and in f32.

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_cubecl::CubeBackend;
use burn_offload::{
    MemorySize, ModelOptions, Offload, OffloadBackend, OffloadConfig, StorageFormat,
};
use burn_offload_models::{Stack, StackConfig};
use burn_offload_support::timing::{interleaved, per_step};
use burn_store::{ModuleSnapshot, SafetensorsStore};
use clap::Parser;
use cubecl::wgpu::{AutoGraphicsApi, WgpuRuntime, init_setup};

type Plain = burn_fusion::Fusion<CubeBackend<WgpuRuntime, f32, i32, u32>>;

const CONFIG: StackConfig = StackConfig { blocks: 12, width: 1024, hidden: 4096 };
const REPEATS: usize = 3;
const TIMED_STEPS: usize = 2;

#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 256)]
    tokens: usize,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn run<B: Backend>(model: &Stack<B>, input: &TensorData) -> TensorData {
    model.forward(Tensor::from_data(input.clone(), &Default::default())).into_data()
}

fn time<B: Backend>(model: &Stack<B>, input: &TensorData) -> Result<f64> {
    per_step(TIMED_STEPS, || {
        run(model, input);
        Ok(())
    })
}

fn main() -> Result<()> {
    let (tokens, device) = (Args::parse().tokens, Default::default());
    let adapter = init_setup::<AutoGraphicsApi>(&device, Default::default()).adapter.get_info();
    let resident = CONFIG.init::<Plain>(&device);
    let mut store = SafetensorsStore::from_bytes(None);
    resident.save_into(&mut store)?;
    let (weights, bytes) = (store.get_bytes()?, 4 * resident.num_params() as u64);
    let input = Tensor::<Plain, 2>::random([tokens, CONFIG.width], Distribution::Default, &device);
    let input = input.into_data();

    println!("{} MB and {tokens} tokens, on {}\n", bytes / 1_000_000, adapter.name);
    println!("| Budget | Storage | Step | Resident | Ratio |\n|---|---|---|---|---|");
    let native = [101, 50, 25].map(|percent| (percent, StorageFormat::Native));
    for (percent, storage) in native.into_iter().chain([(25, StorageFormat::Fp8Scaled)]) {
        let budget = MemorySize::bytes(bytes * percent / 100);
        let offload =
            Offload::<Plain>::new(&device, OffloadConfig::new().with_weight_budget(budget))?;
        let model = offload.with_options(ModelOptions::new().with_storage(storage)).load(
            CONFIG.init::<OffloadBackend<Plain>>(&device),
            &mut SafetensorsStore::from_bytes(Some(weights.clone())),
        )?;
        let is_same = run(&model, &input) == run(&resident, &input);
        ensure!(is_same || storage != StorageFormat::Native, "the outputs differ");
        let [step, plain] =
            interleaved(REPEATS, [&mut || time(&model, &input), &mut || time(&resident, &input)])?;
        let (step, plain) = (step * 1e3, plain * 1e3);
        println!(
            "| {percent}% | {storage:?} | {step:.1} ms | {plain:.1} ms | {:.2} |",
            step / plain
        );
    }
    Ok(())
}
