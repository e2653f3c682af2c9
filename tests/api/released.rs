//! A program that was written against version 0.1.0, and the files that it wrote then. Neither may
//! change: every later version must build the program and open the files.

use std::fmt::Debug;
use std::path::Path;

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::backend::Backend;
use burn::tensor::ops::FloatTensorOps;
use burn::tensor::quantization::{QuantLevel, QuantScheme, QuantValue};
use burn::tensor::{Tensor, TensorData};
use burn_flex::{Flex, FlexDevice};
use burn_offload::{
    Aliasing, Checkpoint, DryRun, Error, Grouping, LoadProgress, Loader, MemorySize, ModelOptions,
    ModelReport, ModuleSize, Offload, OffloadBackend, OffloadConfig, OffloadTensor, Placement,
    Refused, Report, StorageFormat, TransportKind, WeightPlan, WeightSource,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

type B = OffloadBackend<Flex>;

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");

#[derive(Module, Debug)]
struct Net<B: Backend> {
    layers: Vec<Linear<B>>,
}

fn net() -> Net<B> {
    Net { layers: (0..2).map(|_| LinearConfig::new(16, 16).init(&FlexDevice)).collect() }
}

fn output(net: &Net<B>) -> Vec<f32> {
    let input = Tensor::<B, 2>::ones([1, 16], &FlexDevice);
    net.layers.iter().fold(input, |x, layer| layer.forward(x)).into_data().to_vec().unwrap()
}

fn config() -> OffloadConfig {
    OffloadConfig::new()
        .with_weight_budget(MemorySize::bytes(1700))
        .with_headroom("1MiB".parse().unwrap())
        .with_host_budget("64MiB".parse().unwrap())
        .with_spill_folder("spill")
        .with_prefetch(true)
        .with_trace(true)
}

fn formats() -> [(&'static str, StorageFormat); 5] {
    let four_bits =
        QuantScheme::default().with_value(QuantValue::Q4S).with_level(QuantLevel::block([8]));
    [
        ("native", StorageFormat::Native),
        ("bf16", StorageFormat::Bf16),
        ("fp8", StorageFormat::Fp8E4m3),
        ("fp8-scaled", StorageFormat::Fp8Scaled),
        ("int4", StorageFormat::Quantized(four_bits)),
    ]
}

fn options(storage: StorageFormat) -> ModelOptions {
    ModelOptions::new()
        .with_name("net")
        .with_grouping(Grouping::Matching { pattern: r"layers\.\d".into(), per_group: 1 })
        .keep_resident(r"0\.bias")
        .allow_missing(r"1\.bias")
        .keep_precision("bias")
        .with_default_exemptions(false)
        .with_storage(storage)
}

fn load(offload: &Offload<Flex>, source: impl WeightSource) -> Result<Net<B>, Error> {
    offload.load(net(), source)
}

/// Writes each format's export, with JSON of its options, dry run, report and output beside it.
fn write_files(folder: &Path) -> Result<(), Error> {
    let write =
        |name: String, json| std::fs::write(folder.join(name), format!("{json:#}\n")).unwrap();
    write("config.json".into(), serde_json::json!(config()));
    for (name, storage) in formats() {
        let offload = Offload::<Flex>::new(&FlexDevice, config())?;
        let loader: Loader<Flex> = offload.with_options(options(storage));
        let loader = loader.on_progress(|LoadProgress { done, total, .. }| assert!(done <= total));
        let dry_run = loader.dry_run(&net())?;
        let model = loader.apply(net()).map_err(|refused: Refused<Net<B>>| Error::from(refused))?;
        offload.export(&model, folder.join(format!("{name}.safetensors")))?;
        let (output, report) = (output(&model), offload.report());
        let json = serde_json::json!({ "options": options(storage), "dry_run": dry_run, "report": report, "output": output });
        write(format!("{name}.json"), json);
    }
    Ok(())
}

/// Reads it, and checks that writing it again loses and changes nothing.
fn reopen<T: Serialize + DeserializeOwned>(stored: &Value) -> T {
    fn is_within(old: &Value, new: &Value) -> bool {
        match (old, new) {
            (Value::Object(old), Value::Object(new)) => {
                old.iter().all(|(key, it)| new.get(key).is_some_and(|new| is_within(it, new)))
            }
            (Value::Array(old), Value::Array(new)) => {
                old.len() == new.len() && old.iter().zip(new).all(|(a, b)| is_within(a, b))
            }
            _ => old == new,
        }
    }
    let read = T::deserialize(stored).unwrap();
    assert!(is_within(stored, &serde_json::json!(read)), "{stored}");
    read
}

fn check_files(folder: &Path) -> Result<(), Error> {
    assert_eq!(OffloadConfig::from_file(folder.join("config.json"))?, config());
    for (name, storage) in formats() {
        let json = std::fs::read(folder.join(format!("{name}.json"))).unwrap();
        let json: Value = serde_json::from_slice(&json).unwrap();
        let offload = Offload::<Flex>::new(&FlexDevice, config())?;
        assert_eq!(reopen::<ModelOptions>(&json["options"]), options(storage));
        let dry_run: DryRun = reopen(&json["dry_run"]);
        assert_eq!(dry_run, offload.with_options(options(storage)).dry_run(&net())?, "{name}");
        let (ModuleSize { path, .. }, WeightPlan { placement, .. }) =
            (&dry_run.modules[0], &dry_run.weights[1]);
        assert_eq!((&**path, *placement), ("layers", Placement::Kept));
        let report: Report = reopen(&json["report"]);
        let ModelReport { model_bytes, .. } = report.models[0];
        assert_eq!((report.transport, model_bytes), (TransportKind::Portable, dry_run.model_bytes));

        let model = load(&offload, Checkpoint::open(folder.join(format!("{name}.safetensors")))?)?;
        let expected: Vec<f32> = serde_json::from_value(json["output"].clone()).unwrap();
        // Another processor may sum in another order.
        assert!(output(&model).iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5), "{name}");
    }
    Ok(())
}

#[test]
fn the_files_of_format_version_1_open_the_same() -> Result<(), Error> {
    check_files(Path::new(FILES))
}

#[test]
fn the_program_runs() -> Result<(), Error> {
    fn is_shareable<T: Send + Sync + Debug + 'static>() {}
    is_shareable::<(Offload<Flex>, Loader<Flex>, Checkpoint, OffloadConfig, Report, DryRun, Error)>(
    );

    let folder = tempfile::tempdir().unwrap();
    write_files(folder.path())?;
    check_files(folder.path())?;

    let offload = Offload::<Flex>::new(&FlexDevice, config())?;
    let checkpoint = Checkpoint::open(folder.path().join("native.safetensors"))?;
    let model = load(&offload, &checkpoint.with_key_remapping("^layers", "layers")?)?;
    let (before, weight) = (output(&model), model.layers[0].weight.val());
    let negated =
        B::with_inner([weight.clone().into_primitive().tensor()], Aliasing::Never, |[it]| {
            Flex::float_neg(it)
        });
    let negated = burn::tensor::TensorPrimitive::Float(OffloadTensor::from_inner(negated));
    assert_eq!(
        (Tensor::from_primitive(negated) + weight).into_data(),
        TensorData::from([[0f32; 16]; 16])
    );

    let Err(Error::BudgetTooSmall { smallest_budget, .. }) =
        offload.set_weight_budget(MemorySize::bytes(1))
    else {
        panic!("a budget of one byte was accepted");
    };
    assert!(smallest_budget.as_bytes() > Some(1024));
    offload.set_weight_budget(smallest_budget)?;
    offload.release();
    offload.write_trace(folder.path().join("trace.json"))?;
    assert_eq!(output(&offload.restore(model)?), before);
    Ok(())
}
