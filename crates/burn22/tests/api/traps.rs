//! Each way round `Param::val()` gives the right values or a panic that names the weight.

use burn::module::{Lora, Module, ModuleMapper, Param, ParamId};
use burn::nn::{BatchNormConfig, EmbeddingConfig, LinearConfig};
use burn::tensor::{Device, FloatDType, Int, Shape, Tensor, capture};
use burn_offload_22::{Checkpoint, ModelOptions, TransportKind};
use burn_store::{ModuleSnapshot, SafetensorsStore};

use crate::loading::{loaded, saved};
use crate::{BUDGET, MATRIX_BYTES, Stack, WIDTH, assert_panics, offload, wave};

const NAMED: [&str; 2] = ["`layers.0.weight` is offloaded", "keep_resident"];

fn is_on_a_gpu() -> bool {
    cfg!(feature = "cube") && Device::default() != Device::flex()
}

/// On a GPU without Fusion, the panic is CubeCL's own.
fn words_of_a_read() -> &'static [&'static str] {
    let is_named = cfg!(feature = "fusion") || !is_on_a_gpu();
    if is_named { &NAMED } else { &["A handle of"] }
}

#[test]
fn reading_past_the_hook_panics_unless_the_weight_is_kept() {
    type Read = fn(Param<Tensor<2>>) -> Tensor<2>;
    let reads: [Read; 6] = [
        |it| (*it).clone(),
        |it| it.base(),
        |it| it.into_value(),
        |it| it.consume().1,
        |it| it.map(|tensor| tensor).val(),
        |it| it.set_require_grad(false).val(),
    ];
    let [resident, model] = Stack::twins(&offload(BUDGET));
    let keeping =
        offload(BUDGET + MATRIX_BYTES).with_options(ModelOptions::new().keep_resident("layers.0"));
    let kept = keeping.apply(resident.clone()).unwrap();
    for read in reads {
        let sum = |model: &Stack| read(model.layers[0].weight.clone()).sum().into_data();
        assert_panics(words_of_a_read(), || sum(&model));
        assert!(sum(&kept) == sum(&resident));
    }
    assert_eq!(model.layers[0].weight.shape(), Shape::new([WIDTH; 2]));
}

#[test]
fn a_mapper_that_changes_weights_panics_and_one_that_does_not_is_harmless() {
    enum Change {
        Cast,
        Transpose,
        Replace,
    }

    impl ModuleMapper for Change {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|tensor| match self {
                Self::Cast => tensor.cast(FloatDType::F16),
                Self::Transpose => tensor.swap_dims(0, D - 1),
                Self::Replace => Tensor::zeros(tensor.shape(), &tensor.device()),
            })
        }
    }

    let [resident, model] = Stack::twins(&offload(BUDGET));
    assert_panics(words_of_a_read(), || model.clone().map(&mut Change::Cast));
    for mut change in [Change::Transpose, Change::Replace] {
        assert_panics(&NAMED, || model.clone().map(&mut change));
    }
    let device = Device::default();
    let same = model.no_grad().freeze().to_device(&device).fork(&device).train().valid();
    assert!(same.outputs() == resident.outputs());
    assert!(std::thread::spawn(move || same.outputs()).join().unwrap() == resident.outputs());
}

#[test]
fn an_offloaded_weight_is_frozen_and_gradients_pass_through_it() {
    let [resident, model] = Stack::twins(&offload(BUDGET)).map(Module::train);
    let gradient = |model: &Stack| {
        let x =
            Tensor::<2>::from_data(wave([2, WIDTH]), &Device::default().autodiff()).require_grad();
        let y = model.layers.iter().fold(x.clone(), |x, layer| layer.forward(x));
        x.grad(&y.sum().backward()).unwrap().into_data()
    };
    assert!(gradient(&model) == gradient(&resident));
    assert_panics(&["layers.0.weight", "cannot be trained"], || gradient(&model.unfreeze()));
}

#[test]
fn running_statistics_stay_on_the_device_in_every_clone() {
    let device = Device::default();
    let mut norm = BatchNormConfig::new(8).init(&device);
    norm.running_mean = burn::module::RunningState::new(Tensor::from_data(wave([8]), &device));
    let resident = (LinearConfig::new(8, 8).with_bias(false).init(&device), norm);
    // So tight that vectors stream.
    let offload = offload(offload(BUDGET).dry_run(&resident).unwrap().smallest_budget_bytes);
    let model = offload.apply(resident.clone()).unwrap();
    // A GPU pads each vector to the size of the matrix, so there all four are kept.
    let kept = match offload.report().transport {
        TransportKind::Portable => 4 * 16,
        TransportKind::Cuda => 4 * 512,
        _ => 4 * 256,
    };
    assert_eq!(offload.report().kept_bytes, kept);
    let [first, second] = [model, resident].map(|(_, norm)| {
        assert!(norm.running_mean.value().into_data() == wave([8]));
        norm.forward(Tensor::<3>::from_data(wave([2, 8, 3]), &device)).into_data()
    });
    assert!(first == second);
}

#[test]
fn burns_lora_is_refused_before_and_after_but_can_be_merged() {
    let (offload, lora) = (offload(BUDGET), Lora::new(2, 1.0));
    let refused = offload.apply(Stack::blank().apply_lora(lora.clone())).unwrap_err();
    assert!(refused.to_string().contains("`layers.0.weight` has the reparameterization `lora`"));
    let merged = refused.into_model().materialize();
    let model = offload.apply(merged.clone()).unwrap();
    assert!(model.outputs() == merged.outputs());
    assert_panics(&["layers.0.weight", "LoRA"], || model.apply_lora(lora));
}

#[test]
fn saving_writes_the_weights_even_over_their_own_checkpoint() {
    let (_folder, path) = saved(&Stack::blank());
    let (bytes, resident) = (std::fs::read(&path).unwrap(), loaded(Stack::blank(), &path));
    let model = offload(BUDGET).load(Stack::blank(), Checkpoint::open(&path).unwrap()).unwrap();
    model.save_into(&mut SafetensorsStore::from_file(&path).overwrite(true)).unwrap();
    assert_eq!(std::fs::read(&path).unwrap().len(), bytes.len());

    let from_record = Stack::blank().load_record(model.clone().into_record());
    for other in [loaded(Stack::blank(), &path), from_record, model] {
        assert!(other.outputs() == resident.outputs());
    }
}

#[test]
fn loading_afterwards_gives_the_new_values_and_is_counted() {
    let offload = offload(BUDGET);
    let ([resident, model], other) = (Stack::twins(&offload), Stack::blank());
    let (_folder, path) = saved(&other);
    let (from_store, from_record) =
        (loaded(model.clone(), &path), model.clone().load_record(other.clone().into_record()));
    let expected = loaded(Stack::blank(), &path).outputs();
    assert!(from_store.outputs() == expected && from_record.outputs() == expected);
    let report = offload.report();
    // Biases count only if they were offloaded.
    assert_eq!(report.temporary_copies, if report.kept_bytes > 0 { 6 } else { 12 });
    assert!(model.outputs() == resident.outputs());

    let (_folder, again) = saved(&from_store);
    assert!(loaded(Stack::blank(), &again).outputs() == expected);
}

#[test]
fn layers_that_share_an_id_are_stored_once_only_if_they_are_equal() {
    let layer = Stack::blank().layers.remove(0);
    let mut resident = Stack { layers: vec![layer; 3] };
    resident.layers[2].weight = resident.layers[2].weight.clone().map(|it| it * 2.0);
    let offload = offload(BUDGET);
    let model = offload.apply(resident.clone()).unwrap();
    assert!(model.outputs() == resident.outputs());
    assert_eq!(offload.report().model_bytes / MATRIX_BYTES, 2);
}

#[test]
fn a_load_runs_no_initialiser_and_other_tensors_stay_as_they_are() {
    #[derive(Module, Debug)]
    struct Mixed {
        weight: Param<Tensor<2>>,
        indices: Param<Tensor<1, Int>>,
        bare: Tensor<1>,
    }

    let device = Device::default();
    let mixed = |weight, indices: [i32; 2]| Mixed {
        weight,
        indices: Param::initialized(ParamId::new(), Tensor::from_data(indices, &device)),
        bare: Tensor::from_data(wave([3]), &device),
    };
    let (_folder, path) = saved(&mixed(Param::from_data(wave([4, 6]), &device), [5, 9]));
    let init = |_: &Device, _| panic!("the initialiser ran");
    let lazy = Param::uninitialized(ParamId::new(), init, device.clone(), true, [4, 6].into());
    let model = offload(BUDGET).load(mixed(lazy, [0, 0]), Checkpoint::open(path).unwrap()).unwrap();
    assert!(model.weight.val().into_data() == wave([4, 6]) && model.bare.to_data() == wave([3]));
    assert_eq!(Vec::from_iter(model.indices.to_data().iter::<i32>()), [5, 9]);
}

#[test]
fn a_captured_graph_is_refused_or_onloads_at_each_replay() {
    let (offload, device) = (offload(BUDGET), Device::default());
    let [resident, model] = Stack::twins(&offload);
    if is_on_a_gpu() {
        let run = || capture(&device, || model.layers[0].weight.val() * 2.0);
        assert_panics(&["layers.0.weight", "captured graph"], run);
        return assert!(model.outputs() == resident.outputs());
    }
    let mut graph = capture(&device, || model.outputs());
    offload.release();
    // SAFETY: the closure has no inputs, and Flex replays by calling it.
    assert!(*unsafe { graph.replay() } == resident.outputs());
    assert!(offload.report().weight_bytes > MATRIX_BYTES);
}

#[test]
fn the_report_says_what_moves_needlessly() {
    let offload = offload(BUDGET);
    let [_, model] = Stack::twins(&offload);
    (0..12).for_each(|_| drop(model.outputs()));
    assert!(!offload.report().limit.contains("val()"), "{}", offload.report());
    for _ in 0..40 {
        model
            .layers
            .iter()
            .rev()
            .for_each(|layer| assert_eq!(layer.weight.val().dims(), [WIDTH; 2]));
        model.outputs();
    }
    assert!(offload.report().limit.contains("each `val()`"), "{}", offload.report());

    let table = offload.apply(EmbeddingConfig::new(40, 8).init(&Device::default())).unwrap();
    table.forward(Tensor::from_data([[3]], &Device::default()));
    assert!(offload.report().limit.contains("`weight` moves whole"), "{}", offload.report());
}
