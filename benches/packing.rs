//! How fast weights are packed and expanded on the CPU: `cargo bench --bench packing`.

use std::time::Instant;

use anyhow::Result;
use burn::module::Param;
use burn::prelude::*;
use burn::tensor::quantization::{QuantLevel, QuantScheme, QuantValue};
use burn::tensor::{DType, Distribution, IntDType, set_default_dtypes};
use burn_flex::{Flex, FlexDevice};
use burn_offload::{
    Aliasing, Checkpoint, ModelOptions, Offload, OffloadBackend, OffloadConfig, StorageFormat,
};
use burn_store::{ModuleSnapshot, SafetensorsStore};

const SHAPE: [usize; 2] = [2048, 4096];
const TENSORS: usize = 16;
const REPEATS: usize = 5;

type Offloaded = OffloadBackend<Flex>;

/// The seconds of a load from the page cache, and of expanding every weight once.
fn measure(format: StorageFormat, checkpoint: &Checkpoint) -> Result<[f64; 2]> {
    let offload =
        Offload::new(&FlexDevice, OffloadConfig::new().with_weight_budget("1GiB".parse()?))?;
    let blank = |_| burn::module::Initializer::Zeros.init::<Offloaded, 2, _>(SHAPE, &FlexDevice);
    let start = Instant::now();
    let model = offload
        .with_options(ModelOptions::new().with_storage(format))
        .load(Vec::from_iter((0..TENSORS).map(blank)), checkpoint)?;
    let loaded = start.elapsed();
    for weight in &model {
        Offloaded::with_inner([weight.val().into_primitive().tensor()], Aliasing::Never, drop);
    }
    Ok([loaded, start.elapsed() - loaded].map(|it| it.as_secs_f64()))
}

fn main() -> Result<()> {
    set_default_dtypes::<Flex>(&FlexDevice, DType::BF16, IntDType::I32)?;
    let weight = Tensor::<Flex, 2>::random(SHAPE, Distribution::Normal(0.0, 0.02), &FlexDevice);
    let model = Vec::from_iter((0..TENSORS).map(|_| Param::from_tensor(weight.clone())));
    let folder = tempfile::tempdir()?;
    model.save_into(&mut SafetensorsStore::from_file(folder.path().join("model.safetensors")))?;
    let checkpoint = Checkpoint::open(&folder)?;

    let (gigabytes, cores) = (2e-9 * model.num_params() as f64, rayon::current_num_threads());
    let int8 =
        QuantScheme::default().with_value(QuantValue::Q8S).with_level(QuantLevel::block([64]));
    println!("GB/s of bf16 for each of {cores} cores\nformat     read_and_pack expand");
    for (name, format) in [
        ("lossless", StorageFormat::Lossless),
        ("fp8-e4m3", StorageFormat::Fp8E4m3),
        ("fp8-scaled", StorageFormat::Fp8Scaled),
        ("int8", StorageFormat::Quantized(int8)),
    ] {
        let mut runs =
            (0..REPEATS).map(|_| measure(format, &checkpoint)).collect::<Result<Vec<_>>>()?;
        let [pack, expand] = [0, 1].map(|phase| {
            runs.sort_by(|a, b| a[phase].total_cmp(&b[phase]));
            gigabytes / runs[REPEATS / 2][phase] / cores as f64
        });
        println!("{name:<10} {pack:>13.2} {expand:>6.2}");
    }
    Ok(())
}
