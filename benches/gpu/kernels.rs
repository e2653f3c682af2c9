//! This crate's kernels alone, at the shapes of FLUX and Wan. `benches/kernels.py` times PyTorch in
//! the same way, and checks the outputs of both.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use burn::module::Param;
use burn::nn::LayerNormConfig;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::module::{attention, conv2d, linear};
use burn::tensor::ops::{AttentionModuleOptions, ConvOptions};
use burn_offload::{Kernels, OffloadBackend};
use burn_offload_support::timing::interleaved;
use burn_store::{ModuleStore, SafetensorsStore};
use serde_json::json;

use crate::measure::sync;
use crate::table::{Row, Table, millis};
use crate::{Args, Offloaded, Unfused};

/// Rows, inputs and outputs.
const PRODUCTS: [[usize; 3]; 4] =
    [[2816, 3072, 12_288], [2816, 3072, 3072], [512, 3072, 3072], [32_760, 5120, 13_824]];
/// Channels, height and width, for filters of 3 × 3.
const CONVOLUTIONS: [[usize; 3]; 2] = [[512, 256, 256], [128, 1024, 1024]];
/// Heads and tokens.
const ATTENTIONS: [[usize; 2]; 2] = [[24, 2816], [40, 32_760]];
const HEAD: usize = 128;
/// A timing has about this many operations, in at least two launches.
const OPERATIONS_TIMED: usize = 30_000_000_000_000;

pub fn speeds(args: &Args) -> Result<Table> {
    let (mut rows, device) = (Vec::new(), Default::default());
    if let Some(folder) = &args.cases {
        write_outputs(folder, "own", |_| true)?;
        Offloaded::set_kernels(&device, Kernels::Ampere);
        write_outputs(folder, "ampere", |case| {
            case.contains("attention") || case.contains("linear")
        })?;
        return Ok(Table(rows));
    }
    // Fusion takes the host longer over an op than the smallest of these takes the device.
    Offloaded::set_kernels(
        &device,
        if args.kernels == Kernels::Auto { Kernels::Own } else { args.kernels },
    );
    for shape in PRODUCTS {
        rows.push(product::<Offloaded>(args, "linear", shape)?);
        rows.push(product::<OffloadBackend<Unfused>>(args, "linear_unfused", shape)?);
    }
    for shape @ [channels, height, width] in CONVOLUTIONS {
        let x = normal::<Offloaded, 4>([1, height, width, channels]).permute([0, 3, 1, 2]);
        let (weight, bias) = (normal([channels, channels, 3, 3]), normal([channels]));
        let options = ConvOptions::new([1; 2], [1; 2], [1; 2], 1);
        let op = || drop(conv2d(x.clone(), weight.clone(), Some(bias.clone()), options.clone()));
        rows.push(measure(args, "conv2d", &shape, 18 * channels * channels * height * width, op)?);
    }
    for (name, kernels) in [("attention", args.kernels), ("attention_ampere", Kernels::Ampere)] {
        Offloaded::set_kernels(&device, kernels);
        for shape @ [heads, tokens] in ATTENTIONS {
            let [query, key, value] =
                [(); 3].map(|()| normal::<Offloaded, 4>([1, heads, tokens, HEAD]));
            let op = || {
                drop(attention(
                    query.clone(),
                    key.clone(),
                    value.clone(),
                    None,
                    None,
                    Default::default(),
                ))
            };
            rows.push(measure(args, name, &shape, 4 * heads * tokens * tokens * HEAD, op)?);
        }
    }
    Offloaded::set_kernels(&device, args.kernels);
    Ok(Table(rows))
}

fn product<B: Backend>(
    args: &Args,
    op: &str,
    shape @ [tokens, inputs, outputs]: [usize; 3],
) -> Result<Row> {
    let (x, weight, bias) =
        (normal([tokens, inputs]), normal([outputs, inputs]).transpose(), normal([outputs]));
    let run = || drop(linear::<B, 2>(x.clone(), weight.clone(), Some(bias.clone())));
    measure(args, op, &shape, 2 * tokens * inputs * outputs, run)
}

fn normal<B: Backend, const D: usize>(shape: [usize; D]) -> Tensor<B, D> {
    Tensor::random(shape, Distribution::Normal(0.0, 1.0), &Default::default())
}

fn measure(
    args: &Args,
    op: &str,
    shape: &[usize],
    operations: usize,
    run: impl Fn(),
) -> Result<Row> {
    let launches = (OPERATIONS_TIMED / operations).max(2);
    let mut time = || {
        let start = Instant::now();
        (0..launches).for_each(|_| run());
        sync().map(|()| start.elapsed().as_secs_f64() / launches as f64)
    };
    time()?;
    let [seconds] = interleaved(args.repeats, [&mut time])?;
    Ok(vec![
        ("op", json!(op)),
        ("shape", json!(shape)),
        ("launches", json!(launches)),
        ("ms", millis(seconds)),
        ("teraflops", json!(operations as f64 / seconds / 1e12)),
    ])
}

/// Runs each case of `inputs.safetensors`, whose tensors are named `<case>.<operand>`, and writes
/// its output's bytes to `<case>.<ending>`.
fn write_outputs(folder: &Path, ending: &str, is_wanted: fn(&str) -> bool) -> Result<()> {
    fn float<const D: usize>(data: TensorData) -> Tensor<Offloaded, D> {
        let dtype = data.dtype;
        Tensor::from_data(data, (&Default::default(), dtype))
    }

    let mut store = SafetensorsStore::from_file(folder.join("inputs.safetensors"));
    let tensors = store.get_all_snapshots()?;
    let cases = BTreeSet::from_iter(tensors.keys().filter_map(|name| name.split('.').next()));
    for case in cases.into_iter().filter(|case| is_wanted(case)) {
        let optional = |operand| {
            let tensor = tensors.get(&format!("{case}.{operand}"));
            tensor.map(|it| it.to_data().map_err(|cause| anyhow!("{cause}"))).transpose()
        };
        let read = |operand| optional(operand)?.with_context(|| format!("{case} has no {operand}"));
        let bias = || read("bias").map(float::<1>);
        let output = match optional("weight")? {
            Some(weight) if case.contains("conv") => {
                let options = ConvOptions::new([1; 2], [1; 2], [1; 2], 1);
                conv2d(float(read("input")?), float(weight), Some(bias()?), options).into_data()
            }
            Some(gain) if case.contains("layer_norm") => {
                let mut norm = LayerNormConfig::new(gain.num_elements()).init(&Default::default());
                (norm.gamma, norm.beta) =
                    (Param::from_tensor(float(gain)), Some(Param::from_tensor(bias()?)));
                norm.forward(float::<2>(read("input")?)).into_data()
            }
            Some(weight) => {
                linear(float::<2>(read("input")?), float(weight).transpose(), Some(bias()?))
                    .into_data()
            }
            None => {
                let mask = optional("mask")?.map(|it| Tensor::from_data(it, &Default::default()));
                let options = AttentionModuleOptions {
                    is_causal: case.contains("causal"),
                    ..Default::default()
                };
                let [query, key, value] = [read("query")?, read("key")?, read("value")?].map(float);
                attention(query, key, value, mask, optional("bias")?.map(float), options)
                    .into_data()
            }
        };
        std::fs::write(folder.join(format!("{case}.{ending}")), output.as_bytes())?;
    }
    Ok(())
}
