//! LoRA files on a loaded model. The program's tests compare them with PEFT's and
//! diffusers' outputs.

use burn::module::Param;
use burn::nn::{EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::{DType, Tolerance};
use burn_flex::Flex;
use burn_offload::{Adapter, Error, Mapping, ModelOptions, StorageFormat};
use burn_offload_support::testing::{File, Weights, formats, is_same, round_to_bf16, values};
use tempfile::TempDir;

use crate::{CPU, Offloaded, SMALL, offload};

const RANK: usize = 2;

fn matrix<B: Backend>(seed: usize, shape: [usize; 2]) -> Tensor<B, 2> {
    Tensor::from_data(values(seed, &shape, DType::F32), &Default::default())
}

/// Adds a layer for a weight of `[inputs, outputs]`.
pub fn with_layer(file: File, module: &str, seed: usize, [inputs, outputs]: [usize; 2]) -> File {
    file.with(&format!("{module}.lora_A.weight"), &values(seed, &[RANK, inputs], DType::F32))
        .with(&format!("{module}.lora_B.weight"), &values(seed + 1, &[outputs, RANK], DType::F32))
}

/// What that layer adds to the weight.
pub fn delta(seed: usize, [inputs, outputs]: [usize; 2]) -> Tensor<Flex, 2> {
    matrix(seed + 1, [outputs, RANK]).matmul(matrix(seed, [RANK, inputs])).transpose()
}

fn adapter(layers: &[(&str, usize, [usize; 2])]) -> (Adapter, TempDir) {
    let file = (layers.iter()).fold(File::default(), |file, &(module, seed, shape)| {
        with_layer(file, module, seed, shape)
    });
    let folder = tempfile::tempdir().unwrap();
    file.write(folder.path().join("lora.safetensors"));
    (Adapter::open(folder.path().join("lora.safetensors")).unwrap(), folder)
}

#[track_caller]
pub fn assert_close<const D: usize>(found: Tensor<Offloaded, D>, expected: Tensor<Flex, D>) {
    let tolerance = Tolerance::rel_abs(1e-4, 1e-4);
    found.into_data().assert_approx_eq::<f32>(&expected.into_data(), tolerance);
}

#[test]
fn adapters_stack_change_strength_and_leave_the_base_as_it_was_in_every_format() {
    const SHAPE: [usize; 2] = [37, 301];
    let [(first, _a), (second, _b)] = [1, 3].map(|seed| adapter(&[("0", seed, SHAPE)]));
    let cases = [(LinearLayout::Row, 1 << 20), (LinearLayout::Col, 30_000)];
    for format in formats().into_iter().chain([StorageFormat::Native]) {
        for (layout, budget) in cases {
            let (config, offload) =
                (LinearConfig::new(37, 301).with_layout(layout), offload(budget));
            let weights = Weights::of(&[round_to_bf16(config.init::<Flex>(&CPU))]);
            let loader = offload.with_options(ModelOptions::new().with_storage(format));
            let mut model = loader.load([config.init(&CPU)], &mut weights.store()).unwrap();
            let run = |[linear]: &[Linear<Offloaded>; 1]| linear.forward(matrix(9, [3, 37]));
            let (base, saved) = (run(&model), Weights::of(&model));
            let expected = |one: f32, other: f32| {
                let added = delta(1, SHAPE) * one + delta(3, SHAPE) * other;
                Tensor::from_data(base.to_data(), &CPU) + matrix(9, [3, 37]).matmul(added)
            };

            let one = offload.add_adapter(&mut model, &first, 1.0).unwrap();
            assert_close(run(&model), expected(1.0, 0.0));
            let other = offload.add_adapter(&mut model, &second, -0.5).unwrap();
            one.set_strength(0.25).unwrap();
            assert_close(run(&model), expected(0.25, -0.5));
            assert!(Weights::of(&model) == saved, "{format:?}");
            one.remove(&mut model);
            assert_close(run(&model), expected(0.0, -0.5));
            other.set_strength(0.0).unwrap();
            assert!(is_same(run(&model), base.clone()));
            other.set_strength(1.0).unwrap();
            other.remove(&mut model);
            assert!(is_same(run(&model), base), "{format:?}");
            let report = offload.report();
            assert!(report.peak_weight_bytes <= budget && report.over_budget_allocations == 0);
        }
    }
}

#[test]
fn an_adapter_counts_towards_the_budget_until_it_is_removed() {
    const FACTOR_BYTES: u64 = 4 * 2 * (RANK * 64) as u64;
    let ((adapter, _folder), offload) = (adapter(&[("0", 1, [64, 64])]), offload(SMALL));
    let mut model = offload.apply([LinearConfig::new(64, 64).init::<Offloaded>(&CPU)]).unwrap();
    let held = |[linear]: &[Linear<Offloaded>; 1]| {
        (0..4).for_each(|_| drop(linear.forward(matrix(9, [3, 64]))));
        (offload.report().weight_bytes, offload.report().models[0].streamed_bytes)
    };
    let (alone, streamed) = held(&model);
    let handle = offload.add_adapter(&mut model, &adapter, 1.0).unwrap();
    assert_eq!(held(&model), (alone + FACTOR_BYTES, streamed));
    handle.remove(&mut model);
    assert_eq!(held(&model), (alone, streamed));
}

#[test]
fn one_on_a_tied_head_leaves_the_embedding_alone() {
    let table = EmbeddingConfig::new(50, 8).init::<Offloaded>(&CPU);
    let base = Tensor::<Flex, 2>::from_data(table.weight.val().into_data(), &CPU);
    let head = Linear { weight: table.weight.clone().map(Tensor::transpose), bias: None };
    let offload = offload(SMALL);
    let mut model = offload.apply((table, head)).unwrap();
    let (on_head, _folder) = adapter(&[("1", 1, [8, 50])]);
    offload.add_adapter(&mut model, &on_head, 1.0).unwrap();
    let rows = || Tensor::arange(0..50, &CPU).unsqueeze();
    assert!(is_same(model.0.forward(rows()).squeeze_dim(0), base.clone()));

    let (on_table, _folder) = adapter(&[("0", 3, [50, 8])]);
    offload.add_adapter(&mut model, &on_table, 1.0).unwrap();
    assert_close(model.0.forward(rows()).squeeze_dim(0), base.clone() + delta(3, [50, 8]));
    assert_close(model.1.forward(Tensor::eye(8, &CPU)), base.transpose() + delta(1, [8, 50]));
}

#[derive(Module, Debug)]
struct Bare<B: Backend> {
    weight: Param<Tensor<B, 2>>,
}

fn bare_with_adapter() -> [Bare<Offloaded>; 1] {
    let (offload, (adapter, _folder)) = (offload(SMALL), adapter(&[("0", 1, [6, 9])]));
    let mut model =
        offload.apply([Bare { weight: Param::from_tensor(matrix(7, [9, 6])) }]).unwrap();
    offload.add_adapter(&mut model, &adapter, 1.0).unwrap();
    model
}

#[test]
fn products_through_views_apply_it() {
    fn products<B: Backend>(weight: Tensor<B, 2>) -> Tensor<B, 1> {
        let batch = matrix::<B>(4, [6, 6]).reshape([2, 3, 6]);
        let products = [
            batch.clone().matmul(weight.clone().transpose().unsqueeze()).flatten(0, 2),
            weight.clone().unsqueeze::<3>().matmul(batch.swap_dims(1, 2)).flatten(0, 2),
            matrix(5, [2, 4]).matmul(weight.clone().slice(s![3..7, 1..])).flatten(0, 1),
            weight.select(0, Tensor::from_data([8, 2], &Default::default())).flatten(0, 1),
        ];
        Tensor::cat(products.into(), 0)
    }
    let merged = matrix(7, [9, 6]) + delta(1, [6, 9]).transpose();
    assert_close(products(bare_with_adapter()[0].weight.val()), products(merged));
}

#[test]
#[should_panic(expected = "`0.weight` has an adapter")]
fn another_op_names_the_weight() {
    let _ = bare_with_adapter()[0].weight.val().exp();
}

#[test]
fn a_mapping_moves_its_rows() {
    let offload = offload(SMALL);
    let linears = [2, 4, 9].map(|outputs| Linear::<Offloaded> {
        weight: Param::from_tensor(Tensor::zeros([5, outputs], &CPU)),
        bias: None,
    });
    let mut model = offload.apply(linears).unwrap();
    let (adapter, _folder) = adapter(&[("qk", 1, [5, 6]), ("a", 3, [5, 3]), ("c", 5, [5, 3])]);
    let mapping = Mapping::new()
        .reorder("qk", |rows| (0..rows).rev().collect())
        .split("qk", [("0", 1), ("1", 2)])
        .join([("a", 1), ("b", 1), ("c", 1)], "2");
    offload.add_adapter(&mut model, &adapter.with_mapping(&mapping).unwrap(), 1.0).unwrap();
    let found = model.map(|linear| linear.forward(Tensor::<_, 2>::eye(5, &CPU)));
    let parts = [
        delta(1, [5, 6]).flip([1]),
        delta(3, [5, 3]),
        Tensor::zeros([5, 3], &CPU),
        delta(5, [5, 3]),
    ];
    assert_close(Tensor::cat(found.into(), 1), Tensor::cat(parts.into(), 1));
}

#[test]
fn layers_that_fit_nothing_are_all_named_and_the_model_stays_as_it_was() {
    let offload = offload(SMALL);
    let linears = [(); 2].map(|()| LinearConfig::new(5, 6).init::<Offloaded>(&CPU));
    let mut model = offload.apply(linears).unwrap();
    let base = model[0].forward(matrix(9, [3, 5]));
    let (unfit, _folder) = adapter(&[("0", 1, [5, 6]), ("1", 1, [6, 5]), ("2", 1, [5, 6])]);
    let message = offload.add_adapter(&mut model, &unfit, 1.0).unwrap_err().to_string();
    for cause in [
        "lora.safetensors",
        "`1.lora_A.weight` has 6 inputs",
        "`2.lora_A.weight` is for `2.weight`",
    ] {
        assert!(message.contains(cause), "{message}");
    }
    let (fit, _folder) = adapter(&[("0", 1, [5, 6])]);
    assert!(matches!(offload.add_adapter(&mut model, &fit, f64::NAN), Err(Error::InvalidStrength)));
    assert!(is_same(model[0].forward(matrix(9, [3, 5])), base));
}

#[test]
fn differences_shift_whole_parameters_in_any_op_and_follow_the_strength() {
    const SHAPE: [usize; 2] = [37, 301];
    type Model<B> = (Linear<B>, LayerNorm<B>);
    fn new<B: Backend>() -> Model<B> {
        let device = Default::default();
        (LinearConfig::new(37, 301).init(&device), LayerNormConfig::new(301).init(&device))
    }
    fn run<B: Backend>((linear, norm): &Model<B>) -> Tensor<B, 2> {
        norm.forward(linear.forward(matrix(9, [3, 37])))
    }
    let vector = |seed| values(seed, &[301], DType::F32);
    let file = with_layer(File::default(), "0", 1, SHAPE)
        .with("0.diff", &values(3, &[301, 37], DType::F32))
        .with("0.diff_b", &vector(4))
        .with("diffusion_model.1.diff", &vector(5))
        .with("lora_unet_1.diff_b", &vector(6));
    let path = tempfile::NamedTempFile::new().unwrap();
    file.write(&path);

    let weights = Weights::of(&new::<Flex>());
    let merged = |strength: f32| {
        let (mut linear, mut norm) = weights.fill(new::<Flex>());
        let shift = |seed| move |it| it + Tensor::from_data(vector(seed), &CPU) * strength;
        let change = delta(1, SHAPE) + matrix(3, [301, 37]).transpose();
        linear.weight = linear.weight.map(|it| it + change * strength);
        linear.bias = linear.bias.map(|it| it.map(shift(4)));
        (norm.gamma, norm.beta) = (norm.gamma.map(shift(5)), norm.beta.map(|it| it.map(shift(6))));
        run(&(linear, norm))
    };
    // In the smaller budget, the differences stream.
    for budget in [1 << 20, 80_000] {
        let offload = offload(budget);
        let mut model = offload.load(new(), &mut weights.store()).unwrap();
        let base = run(&model);
        let handle = offload.add_adapter(&mut model, &Adapter::open(&path).unwrap(), 1.0).unwrap();
        assert_close(run(&model), merged(1.0));
        handle.set_strength(-0.5).unwrap();
        assert_close(run(&model), merged(-0.5));
        handle.set_strength(0.0).unwrap();
        assert!(is_same(run(&model), base) && Weights::of(&model) == weights);
    }
}
