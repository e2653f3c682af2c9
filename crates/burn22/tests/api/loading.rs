//! Checkpoints, stores and records, and what is refused.

use std::path::PathBuf;

use burn::module::Module;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::tensor::{Device, Tensor};
use burn_offload_22::{Checkpoint, Error, Mapping, ModelOptions, Offload};
use burn_store::{BurnToPyTorchAdapter, ModuleSnapshot, SafetensorsStore};
use tempfile::TempDir;

use crate::{BUDGET, MATRIX_BYTES, Stack, WIDTH, offload, wave};

pub fn saved(model: &impl Module) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    model.save_into(&mut SafetensorsStore::from_file(&path)).unwrap();
    (folder, path)
}

pub fn loaded<M: Module>(mut blank: M, path: &PathBuf) -> M {
    blank.load_from(&mut SafetensorsStore::from_file(path)).unwrap();
    blank
}

#[test]
fn each_source_gives_what_burns_store_does() {
    let (_folder, path) = saved(&Stack::blank());
    let resident = loaded(Stack::blank(), &path);
    let record = || loaded(Stack::blank(), &path).into_record();
    type Load<'a> = &'a dyn Fn(&Offload) -> Result<Stack, Error>;
    let loads: [Load; 3] = [
        &|it| it.load(Stack::blank(), Checkpoint::open(&path)?),
        &|it| it.load(Stack::blank(), &mut SafetensorsStore::from_file(&path)),
        &|it| it.load_with(Stack::blank(), |model| model.try_load_record(record())),
    ];
    for (index, load) in loads.into_iter().enumerate() {
        let offload = offload(BUDGET);
        let model = load(&offload).unwrap();
        assert_eq!(offload.report().disk_bytes > 0, index == 0);
        assert!(model.outputs() == resident.outputs(), "source {index}");
        assert!(offload.report().peak_weight_bytes <= BUDGET);
    }
}

#[test]
fn pytorchs_names_and_layout_load_with_running_statistics_and_a_mapping() {
    let device = Device::default();
    let blank = || -> (Linear, BatchNorm) {
        (LinearConfig::new(3, 5).init(&device), BatchNormConfig::new(5).init(&device))
    };
    let mut source = blank();
    source.1.running_mean = burn::module::RunningState::new(Tensor::from_data(wave([5]), &device));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let store = SafetensorsStore::from_file(&path).with_to_adapter(BurnToPyTorchAdapter);
    vec![source.clone()].save_into(&mut { store }).unwrap();

    let file =
        Checkpoint::open(&path).unwrap().with_mapping(&Mapping::new().rename("0", "")).unwrap();
    let model = offload(BUDGET).load(blank(), file.with_pytorch_layout()).unwrap();
    assert!(model.0.weight.val().into_data() == source.0.weight.val().into_data());
    assert!(model.1.running_mean.value().into_data() == wave([5]));
}

#[test]
fn what_a_source_lacks_or_has_too_much_of_is_named() {
    let mut short = Stack::blank();
    short.layers.pop();
    let ((_first, lacking), (_second, whole)) = (saved(&short), saved(&Stack::blank()));
    let offload = offload(BUDGET);
    let store = || SafetensorsStore::from_file(&lacking).allow_partial(true);
    for error in [
        offload.load(Stack::blank(), Checkpoint::open(&lacking).unwrap()).unwrap_err(),
        offload.load(Stack::blank(), &mut store()).unwrap_err(),
    ] {
        assert!(error.to_string().contains("lacks `layers.5.weight`"), "{error}");
    }
    let lenient = offload.with_options(ModelOptions::new().allow_missing("layers.5"));
    lenient.load(Stack::blank(), Checkpoint::open(&lacking).unwrap()).unwrap().outputs();

    let error =
        offload.load(short.clone(), Checkpoint::open(&whole).unwrap()).unwrap_err().to_string();
    assert!(error.contains("layers.5.bias") && error.contains("allow_unused"), "{error}");
    let lenient = offload.with_options(ModelOptions::new().allow_unused("layers.5"));
    lenient.load(short, Checkpoint::open(&whole).unwrap()).unwrap();

    #[derive(Module, Debug)]
    struct WithTower {
        layers: Vec<Linear>,
        tower: Linear,
    }
    let tower = LinearConfig::new(2, 2).init(&Device::default());
    let (_third, larger) = saved(&WithTower { layers: Stack::blank().layers, tower });
    let _model = offload.load(Stack::blank(), Checkpoint::open(&larger).unwrap()).unwrap();
    assert_eq!(offload.report().models[0].unused_tensors, ["tower.bias", "tower.weight"]);

    let wide = Stack { layers: vec![LinearConfig::new(WIDTH, 7).init(&Device::default())] };
    let error = offload.load(wide, Checkpoint::open(&whole).unwrap()).unwrap_err().to_string();
    assert!(error.contains("`layers.0.weight` gives shape [32, 32]"), "{error}");
}

#[test]
fn a_refused_model_still_works() {
    let resident = Stack::blank();
    let refused = offload(MATRIX_BYTES - 1).apply(resident.clone()).unwrap_err();
    assert!(matches!(refused.error(), Error::BudgetTooSmall { .. }), "{refused}");
    assert!(refused.into_model().outputs() == resident.outputs());

    let [resident, model] = Stack::twins(&offload(BUDGET));
    let refused = offload(BUDGET).apply(model).unwrap_err();
    assert!(matches!(refused.error(), Error::AlreadyOffloaded { .. }), "{refused}");
    assert!(refused.into_model().outputs() == resident.outputs());
}
