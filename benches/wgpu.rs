//! A streamed stack on wgpu, with Fusion and in f32, against its floor. Copies and kernels share a
//! queue there, so the floor is the resident step plus the streamed bytes at the link's speed.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_cubecl::CubeBackend;
use burn_offload::{
    MemorySize, ModelOptions, Offload, OffloadBackend, OffloadConfig, StorageFormat,
};
use burn_offload_models::{Stack, StackConfig};
use burn_offload_support::timing::{interleaved, per_step};
use burn_offload_wgpu::v29::wgpu::{self, BufferUsages};
use burn_store::{ModuleSnapshot, SafetensorsStore};
use clap::Parser;
use cubecl::future::block_on;
use cubecl::wgpu::{AutoGraphicsApi, GraphicsApi, WgpuRuntime};

type Plain = burn_fusion::Fusion<CubeBackend<WgpuRuntime, f32, i32, u32>>;

const REPEATS: usize = 3;
const LINK_TEST_BYTES: u64 = 64 << 20;
const LINK_TEST_COPIES: u64 = 8;

#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 256)]
    tokens: usize,
    /// The stack's width. Its hidden layers are four times as wide
    #[arg(long, default_value_t = 1024)]
    width: usize,
    /// Timed steps in each repeat
    #[arg(long, default_value_t = 4)]
    steps: usize,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// The adapter's name, and a timer of the seconds that a byte takes from host memory. It uses a
/// device of its own, and nothing of the library's.
fn link() -> Result<(String, impl FnMut() -> Result<f64>)> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: AutoGraphicsApi::backend().into(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let power_preference = wgpu::PowerPreference::HighPerformance;
    let wanted = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
    let adapter = block_on(instance.request_adapter(&wanted))?;
    let required_features = wgpu::Features::MAPPABLE_PRIMARY_BUFFERS;
    let wanted = wgpu::DeviceDescriptor { required_features, ..Default::default() };
    let (device, queue) = block_on(adapter.request_device(&wanted))?;
    // Buffers for reading back are the ones that lie in host memory.
    let usages = [BufferUsages::MAP_READ | BufferUsages::COPY_SRC, BufferUsages::COPY_DST];
    let [source, target] = usages.map(|usage| {
        let (size, mapped_at_creation) = (LINK_TEST_BYTES, false);
        device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation,
        })
    });
    let copy = move || {
        for _ in 0..LINK_TEST_COPIES {
            let mut encoder = device.create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(&source, 0, &target, 0, LINK_TEST_BYTES);
            queue.submit([encoder.finish()]);
        }
        device.poll(wgpu::PollType::wait_indefinitely())
    };
    let timer = move || {
        copy()?;
        let start = Instant::now();
        copy()?;
        Ok(start.elapsed().as_secs_f64() / (LINK_TEST_COPIES * LINK_TEST_BYTES) as f64)
    };
    Ok((adapter.get_info().name, timer))
}

fn run<B: Backend>(model: &Stack<B>, input: &TensorData) -> TensorData {
    model.forward(Tensor::from_data(input.clone(), &Default::default())).into_data()
}

fn time<B: Backend>(steps: usize, model: &Stack<B>, input: &TensorData) -> Result<f64> {
    per_step(steps, || {
        run(model, input);
        Ok(())
    })
}

fn main() -> Result<()> {
    let (Args { tokens, width, steps, .. }, device) = (Args::parse(), Default::default());
    // Made before the plain backend starts the device, and kept to ask the driver.
    let idle = Offload::<Plain>::new(&device, OffloadConfig::new())?;
    let used = || -> Result<_> {
        Plain::sync(&device)?;
        Plain::memory_cleanup(&device);
        Plain::sync(&device)?;
        Ok(idle.report().device_used_bytes)
    };
    let (name, mut link) = link()?;
    let config = StackConfig { blocks: 12, width, hidden: 4 * width };
    let resident = config.init::<Plain>(&device);
    let mut store = SafetensorsStore::from_bytes(None);
    resident.save_into(&mut store)?;
    let (weights, bytes) = (store.get_bytes()?, 4 * resident.num_params() as u64);
    let input = Tensor::<Plain, 2>::random([tokens, width], Distribution::Default, &device);
    let input = input.into_data();
    let expected = run(&resident, &input);

    let (megabytes, transport) = (bytes / 1_000_000, idle.report().transport);
    println!("{megabytes} MB and {tokens} tokens, on {name}, by the transport `{transport}`\n");
    println!(
        "| Budget | Storage | Step | Resident | Streamed | Link | Step ÷ floor | Driver's figure |"
    );
    println!("{}|", "|---".repeat(8));
    let native = [101, 50, 25].map(|percent| (percent, StorageFormat::Native));
    for (percent, storage) in native.into_iter().chain([(25, StorageFormat::Fp8Scaled)]) {
        let budgets = OffloadConfig::new()
            .with_weight_budget(MemorySize::bytes(bytes * percent / 100))
            .with_host_budget(MemorySize::bytes(2 * bytes + (256 << 20)));
        let (before, offload) = (used()?, Offload::<Plain>::new(&device, budgets)?);
        let model = offload.with_options(ModelOptions::new().with_storage(storage)).load(
            config.init::<OffloadBackend<Plain>>(&device),
            &mut SafetensorsStore::from_bytes(Some(weights.clone())),
        )?;
        let is_same = (0..3).map(|_| run(&model, &input)).filter(|it| *it == expected).count() == 3;
        ensure!(is_same || storage != StorageFormat::Native, "the outputs differ");
        let [step, plain, per_byte] = interleaved(
            REPEATS,
            [
                &mut || time(steps, &model, &input),
                &mut || time(steps, &resident, &input),
                &mut link,
            ],
        )?;
        let streamed = offload.report().step_streamed_bytes.context("no step has repeated")? as f64;
        let taken = used()?.zip(before).map(|(after, before)| after.saturating_sub(before));
        println!(
            "| {percent}% | {storage:?} | {:.1} ms | {:.1} ms | {:.0} MB | {:.1} GB/s | {:.2} | {} |",
            step * 1e3,
            plain * 1e3,
            streamed / 1e6,
            1e-9 / per_byte,
            step / (plain + streamed * per_byte),
            taken.map_or("Not told".to_owned(), |it| format!("{} MB", it / 1_000_000)),
        );
    }
    Ok(())
}
