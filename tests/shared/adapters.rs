//! LoRA files on a loaded model. The program's tests compare them with PEFT's and
//! diffusers' outputs.

use burn::module::Param;
use burn::nn::{EmbeddingConfig, LayerNormConfig, LinearConfig, LinearLayout};
use burn::tensor::{DType, Tolerance};
use burn_offload::{Adapter, Error, Mapping, ModelOptions, StorageFormat};
use tempfile::TempDir;

use crate::front::{
    Embedding, File, IS_CUDA, LayerNorm, Linear, Tensor, device, formats, forward_in_tiles, saved,
    store_of, values,
};
use crate::offload;

const BUDGET: u64 = 28_000;
const RANK: usize = 2;

pub fn matrix(seed: usize, shape: [usize; 2]) -> Tensor<2> {
    Tensor::from_data(values(seed, &shape, DType::F32), &device())
}

/// Adds a layer for a weight of `[inputs, outputs]`.
pub fn with_layer(file: File, module: &str, seed: usize, [inputs, outputs]: [usize; 2]) -> File {
    file.with(&format!("{module}.lora_A.weight"), &values(seed, &[RANK, inputs], DType::F32))
        .with(&format!("{module}.lora_B.weight"), &values(seed + 1, &[outputs, RANK], DType::F32))
}

/// What that layer adds to the weight.
pub fn delta(seed: usize, [inputs, outputs]: [usize; 2]) -> Tensor<2> {
    matrix(seed + 1, [outputs, RANK]).matmul(matrix(seed, [RANK, inputs])).transpose()
}

pub fn adapter(layers: &[(&str, usize, [usize; 2])]) -> (Adapter, TempDir) {
    let file = (layers.iter()).fold(File::default(), |file, &(module, seed, shape)| {
        with_layer(file, module, seed, shape)
    });
    let folder = tempfile::tempdir().unwrap();
    file.write(folder.path().join("lora.safetensors"));
    (Adapter::open(folder.path().join("lora.safetensors")).unwrap(), folder)
}

#[track_caller]
pub fn assert_close<const D: usize>(found: Tensor<D>, expected: Tensor<D>) {
    // CUDA cuts the operands of a matmul to TF32, and each sum here has some tens of terms.
    let tolerance = Tolerance::rel_abs(1e-4, if IS_CUDA { 2e-2 } else { 1e-4 });
    found.into_data().assert_approx_eq::<f32>(&expected.into_data(), tolerance);
}

fn is_same<const D: usize>(found: Tensor<D>, expected: Tensor<D>) -> bool {
    found.into_data() == expected.into_data()
}

#[test]
fn adapters_stack_change_strength_and_leave_the_base_as_it_was_in_every_format() {
    const SHAPE: [usize; 2] = [37, 301];
    let [(first, _a), (second, _b)] = [1, 3].map(|seed| adapter(&[("0", seed, SHAPE)]));
    type Forward = fn(&Linear, Tensor<2>) -> Tensor<2>;
    let cases: [(_, _, Forward, _); 2] = [
        (LinearLayout::Row, 1 << 20, Linear::forward, SHAPE),
        (LinearLayout::Col, 30_000, forward_in_tiles, [301, 37]),
    ];
    for format in formats().into_iter().chain([StorageFormat::Native]) {
        for (layout, budget, forward, stored) in cases {
            let (config, offload) =
                (LinearConfig::new(37, 301).with_layout(layout), offload(budget));
            let weight = values(5, &stored, DType::BF16).convert_dtype(DType::F32);
            let file = File::default()
                .with("0.weight", &weight)
                .with("0.bias", &values(6, &[301], DType::F32));
            let loader = offload.with_options(ModelOptions::new().with_storage(format));
            let mut model =
                loader.load([config.init(&device())], &mut store_of(file.bytes())).unwrap();
            let run = |[linear]: &[Linear; 1]| forward(linear, matrix(9, [3, 37]));
            let (base, before) = (run(&model), saved(&model));
            let expected = |one: f32, other: f32| {
                let added = delta(1, SHAPE) * one + delta(3, SHAPE) * other;
                Tensor::from_data(base.to_data(), &device()) + matrix(9, [3, 37]).matmul(added)
            };

            let one = offload.add_adapter(&mut model, &first, 1.0).unwrap();
            assert_close(run(&model), expected(1.0, 0.0));
            let other = offload.add_adapter(&mut model, &second, -0.5).unwrap();
            one.set_strength(0.25).unwrap();
            assert_close(run(&model), expected(0.25, -0.5));
            assert!(saved(&model) == before, "{format:?}");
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
    /// CUDA pads each of the narrow factor's rows to 16 bytes.
    const NARROW_ROW: usize = if IS_CUDA { 4 } else { RANK };
    const FACTOR_BYTES: u64 = 4 * ((RANK + NARROW_ROW) * 64) as u64;
    let ((adapter, _folder), offload) = (adapter(&[("0", 1, [64, 64])]), offload(2 * BUDGET));
    let mut model =
        offload.apply::<[Linear; 1]>([LinearConfig::new(64, 64).init(&device())]).unwrap();
    let held = |[linear]: &[Linear; 1]| {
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
    let table: Embedding = EmbeddingConfig::new(50, 8).init(&device());
    let base = Tensor::<2>::from_data(table.weight.val().into_data(), &device());
    let head = Linear { weight: table.weight.clone().map(Tensor::transpose), bias: None };
    let offload = offload(BUDGET);
    let mut model = offload.apply((table, head)).unwrap();
    let (on_head, _folder) = adapter(&[("1", 1, [8, 50])]);
    offload.add_adapter(&mut model, &on_head, 1.0).unwrap();
    let rows = || Tensor::arange(0..50, &device()).unsqueeze();
    assert!(is_same(model.0.forward(rows()).squeeze_dim(0), base.clone()));

    let (on_table, _folder) = adapter(&[("0", 3, [50, 8])]);
    offload.add_adapter(&mut model, &on_table, 1.0).unwrap();
    assert_close(model.0.forward(rows()).squeeze_dim(0), base.clone() + delta(3, [50, 8]));
    assert_close(model.1.forward(Tensor::eye(8, &device())), base.transpose() + delta(1, [8, 50]));
}

#[test]
fn a_mapping_moves_its_rows() {
    let offload = offload(BUDGET);
    let linears = [2, 4, 9].map(|outputs| Linear {
        weight: Param::from_tensor(Tensor::zeros([5, outputs], &device())),
        bias: None,
    });
    let mut model = offload.apply(linears).unwrap();
    let (adapter, _folder) = adapter(&[("qk", 1, [5, 6]), ("a", 3, [5, 3]), ("c", 5, [5, 3])]);
    let mapping = Mapping::new()
        .reorder("qk", |rows| (0..rows).rev().collect())
        .split("qk", [("0", 1), ("1", 2)])
        .join([("a", 1), ("b", 1), ("c", 1)], "2");
    offload.add_adapter(&mut model, &adapter.with_mapping(&mapping).unwrap(), 1.0).unwrap();
    let found = model.map(|linear| linear.forward(Tensor::<2>::eye(5, &device())));
    let parts = [
        delta(1, [5, 6]).flip([1]),
        delta(3, [5, 3]),
        Tensor::zeros([5, 3], &device()),
        delta(5, [5, 3]),
    ];
    assert_close(Tensor::cat(found.into(), 1), Tensor::cat(parts.into(), 1));
}

#[test]
fn layers_that_fit_nothing_are_all_named_and_the_model_stays_as_it_was() {
    let offload = offload(BUDGET);
    let linears: [Linear; 2] = [(); 2].map(|()| LinearConfig::new(5, 6).init(&device()));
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
    type Model = (Linear, LayerNorm);
    fn new() -> Model {
        let device = device();
        (LinearConfig::new(37, 301).init(&device), LayerNormConfig::new(301).init(&device))
    }
    fn run((linear, norm): &Model) -> Tensor<2> {
        norm.forward(linear.forward(matrix(9, [3, 37])))
    }
    let vector = |seed| values(seed, &[301], DType::F32);
    let file = with_layer(File::default(), "0", 1, SHAPE)
        .with("0.diff", &values(3, &[301, 37], DType::F32))
        .with("0.diff_b", &vector(4))
        .with("diffusion_model.1.diff", &vector(5))
        .with("lora_unet_1.diff_b", &vector(6));
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    file.write(&path);

    let resident = new();
    let weights = saved(&resident);
    let merged = |strength: f32| {
        let (mut linear, mut norm) = resident.clone();
        let shift = |seed| {
            move |it: Tensor<1>| it + Tensor::<1>::from_data(vector(seed), &device()) * strength
        };
        let change = delta(1, SHAPE) + matrix(3, [301, 37]).transpose();
        linear.weight = linear.weight.map(|it| it + change * strength);
        linear.bias = linear.bias.map(|it| it.map(shift(4)));
        (norm.gamma, norm.beta) = (norm.gamma.map(shift(5)), norm.beta.map(|it| it.map(shift(6))));
        run(&(linear, norm))
    };
    // In the smaller budget, the differences stream.
    for budget in [1 << 20, 80_000] {
        let offload = offload(budget);
        let mut model = offload.load(new(), &mut store_of(weights.clone())).unwrap();
        let base = run(&model);
        let handle = offload.add_adapter(&mut model, &Adapter::open(&path).unwrap(), 1.0).unwrap();
        assert_close(run(&model), merged(1.0));
        handle.set_strength(-0.5).unwrap();
        assert_close(run(&model), merged(-0.5));
        handle.set_strength(0.0).unwrap();
        assert!(is_same(run(&model), base) && saved(&model) == weights);
    }
}

#[test]
fn restoring_keeps_the_adapter_and_merges_nothing_into_the_base() {
    let ((adapter, _folder), offload) = (adapter(&[("0", 1, [64, 64])]), offload(2 * BUDGET));
    let mut model: [Linear; 1] =
        offload.apply([LinearConfig::new(64, 64).init(&device())]).unwrap();
    let run = |[linear]: &[Linear; 1]| linear.forward(matrix(9, [3, 64]));
    let (base, before) = (run(&model), saved(&model));
    let handle = offload.add_adapter(&mut model, &adapter, 1.0).unwrap();
    let mut model = offload.restore(model).unwrap();
    assert_close(run(&model), base.clone() + matrix(9, [3, 64]).matmul(delta(1, [64, 64])));
    assert!(saved(&model) == before);
    handle.remove(&mut model);
    assert!(is_same(run(&model), base));
}
