//! How set-up grows with the number of tensors. It runs on the CPU: `cargo bench --bench set_up`.

use std::time::Instant;

use anyhow::Result;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn_flex::{Flex, FlexDevice};
use burn_offload::{Checkpoint, MemorySize, Offload, OffloadBackend, OffloadConfig};
use burn_offload_support::resident_memory;
use burn_store::{ModuleSnapshot, SafetensorsStore};

const WIDTH: usize = 32;

fn model<B: Backend>(tensors: usize) -> Vec<Linear<B>> {
    let linear = |_| LinearConfig::new(WIDTH, WIDTH).with_bias(false).init(&Default::default());
    (0..tensors).map(linear).collect()
}

/// Runs in a process of its own, so that no freed memory is there to be reused.
fn measure(path: &str, tensors: usize) -> Result<()> {
    let budget = MemorySize::bytes((tensors * WIDTH * WIDTH) as u64);
    let (memory, start) = (resident_memory()?, Instant::now());
    let offload =
        Offload::<Flex>::new(&FlexDevice, OffloadConfig::new().with_weight_budget(budget))?;
    let model = offload.load(model::<OffloadBackend<Flex>>(tensors), Checkpoint::open(path)?)?;
    let (loaded, grown) = (start.elapsed(), resident_memory()?.saturating_sub(memory));
    for _ in 0..3 {
        let input = Tensor::ones([1, WIDTH], &FlexDevice);
        let _ = model.iter().fold(input, |x: Tensor<_, 2>, layer| layer.forward(x).tanh());
    }
    let stepped = start.elapsed() - loaded;
    drop(model);
    let dropped = start.elapsed() - loaded - stepped;
    let [loaded, stepped, dropped] = [loaded, stepped, dropped].map(|it| it.as_millis());
    println!("{tensors:>7} {loaded:>9} {:>9} {stepped:>14} {dropped:>7}", grown >> 10);
    Ok(())
}

fn main() -> Result<()> {
    if let [_, flag, path, tensors] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == "--measure"
    {
        return measure(path, tensors.parse()?);
    }
    let folder = tempfile::tempdir()?;
    println!("tensors set_up_ms growth_kb three_steps_ms drop_ms");
    for tensors in [2500, 5000, 10_000, 20_000] {
        let path = folder.path().join(format!("{tensors}.safetensors"));
        model::<Flex>(tensors).save_into(&mut SafetensorsStore::from_file(&path))?;
        let mut child = std::process::Command::new(std::env::current_exe()?);
        let status = child.arg("--measure").arg(path).arg(tensors.to_string()).status()?;
        anyhow::ensure!(status.success(), "the measurement failed");
    }
    Ok(())
}
