//! 24 residual blocks of bf16 matrices on CUDA, against the larger of their resident time and one
//! copy of them. It prints a line of JSON for each number of tokens, unchanged or with `--ops`.

use std::time::Instant;

use anyhow::Result;
use burn::module::Module;
use burn::nn::{Linear, LinearConfig, RmsNorm, RmsNormConfig};
use burn::tensor::activation::gelu;
use burn::tensor::{Device, Distribution, FloatDType, Tensor};
use burn_offload_22::{MemorySize, Offload, OffloadConfig, ops};
use clap::Parser;
use cudarc::driver::CudaContext;
use serde_json::json;

const BLOCKS: usize = 24;
const WIDTH: usize = 3072;
const HIDDEN: usize = 12_288;
const LINK_TEST_BYTES: usize = 256 << 20;

#[derive(Parser)]
struct Args {
    #[arg(long, value_delimiter = ',', default_value = "1024,16384")]
    tokens: Vec<usize>,
    #[arg(long, default_value = "432MiB")]
    budget: MemorySize,
    #[arg(long, default_value_t = 5)]
    repeats: usize,
    /// Uses the explicit `linear` in place of `Linear::forward`
    #[arg(long)]
    ops: bool,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Module, Debug)]
struct Block {
    norm: RmsNorm,
    up: Linear,
    down: Linear,
}

fn forward(blocks: &[Block], input: &Tensor<2>, is_explicit: bool) -> Tensor<2> {
    let project = |linear: &Linear, x| match is_explicit {
        true => ops::linear(x, &linear.weight, None),
        false => linear.forward(x),
    };
    blocks.iter().fold(input.clone(), |x, Block { norm, up, down }| {
        x.clone() + project(down, gelu(project(up, norm.forward(x))))
    })
}

/// The mean of four runs. One more goes first, to use up what was prefetched in the pause.
fn seconds(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    run()?;
    let start = Instant::now();
    (0..4).try_for_each(|_| run())?;
    Ok(start.elapsed().as_secs_f64() / 4.0)
}

fn main() -> Result<()> {
    let (args, mut device, card) = (Args::parse(), Device::cuda(0), CudaContext::new(0)?);
    device.configure(FloatDType::BF16)?;
    let linear = |from, to| LinearConfig::new(from, to).with_bias(false).init(&device);
    let block = |_| {
        let norm = RmsNormConfig::new(WIDTH).init(&device);
        Block { norm, up: linear(WIDTH, HIDDEN), down: linear(HIDDEN, WIDTH) }
    };
    let resident = Vec::from_iter((0..BLOCKS).map(block));
    let offload = Offload::new(&device, OffloadConfig::new().with_weight_budget(args.budget))?;
    let model = offload.apply(resident.clone())?;

    let stream = card.new_stream()?;
    // SAFETY: the memory is filled before anything reads it.
    let mut source = unsafe { card.alloc_pinned::<u8>(LINK_TEST_BYTES) }?;
    source.as_mut_slice()?.fill(0x5a);
    let mut target = stream.alloc_zeros::<u8>(LINK_TEST_BYTES)?;
    let mut copy = || {
        stream.memcpy_htod(&source, &mut target)?;
        Ok(stream.synchronize()?)
    };

    for tokens in args.tokens {
        let input = Tensor::random([tokens, WIDTH], Distribution::Normal(0.0, 1.0), &device);
        let step = |blocks| {
            let _output = forward(blocks, &input, args.ops);
            Ok(device.sync()?)
        };
        // For the kernels to be tuned and the plan to settle.
        (0..6).try_for_each(|_| step(&model))?;
        let mut rounds = Vec::new();
        for _ in 0..args.repeats {
            let link = seconds(&mut copy)? / LINK_TEST_BYTES as f64;
            rounds.push([link, seconds(|| step(&resident))?, seconds(|| step(&model))?]);
        }
        let [link, resident_time, step_time] = [0, 1, 2].map(|timer| {
            rounds.sort_by(|a, b| a[timer].total_cmp(&b[timer]));
            rounds[rounds.len() / 2][timer]
        });
        let [found, expected] =
            [&model, &resident].map(|it| forward(it, &input, args.ops).into_data());
        anyhow::ensure!(expected.iter::<f32>().take(1 << 16).all(f32::is_finite));
        let report = offload.report();
        let copy_once = report.model_bytes as f64 * link;
        let row = json!({
            "card": card.name()?,
            "tokens": tokens,
            "ops": args.ops,
            "link_gb_per_s": 1e-9 / link,
            "resident_ms": 1e3 * resident_time,
            "copy_once_ms": 1e3 * copy_once,
            "step_ms": 1e3 * step_time,
            "ratio": step_time / resident_time.max(copy_once),
            "identical": found == expected,
            "peak_weight_bytes": report.peak_weight_bytes,
            "temporary_copies": report.temporary_copies,
        });
        println!("{row}");
    }
    Ok(())
}
