//! Products with a matrix that is larger than the budget.

use burn::backend::Autodiff;
use burn::nn::conv::Conv2dConfig;
use burn::nn::{EmbeddingConfig, Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::{DType, Tolerance};
use burn_flex::Flex;
use burn_offload::{Error, MemorySize, ModelOptions, Offload, StorageFormat};
use burn_offload_support::testing::{Weights, formats, round_to_bf16, values};

use crate::{CPU, Offloaded, offload};

const MIB: u64 = 1 << 20;

fn input<B: Backend, const D: usize>(shape: [usize; D]) -> Tensor<B, D> {
    Tensor::from_data(values(1, &shape, DType::F32), &Default::default())
}

#[track_caller]
fn assert_close<A: Backend, B: Backend, const D: usize>(
    found: Tensor<A, D>,
    expected: Tensor<B, D>,
) {
    found
        .into_data()
        .assert_approx_eq::<f32>(&expected.into_data(), Tolerance::rel_abs(1e-5, 1e-5));
}

#[track_caller]
fn assert_within(offload: &Offload<Flex>, budget: u64) {
    let report = offload.report();
    assert!(report.peak_weight_bytes <= budget && report.over_budget_allocations == 0, "{report}");
}

#[test]
fn a_linear_of_32_mib_runs_in_8() {
    let (config, offload) = (LinearConfig::new(1024, 8195), offload(8 * MIB));
    let reference = config.init::<Flex>(&CPU);
    let model: Linear<Offloaded> =
        offload.load(config.init(&CPU), &mut Weights::of(&reference).store()).unwrap();
    assert!(offload.report().model_bytes > 32 * MIB);
    assert_close(model.forward(input([2, 1024])), reference.forward(input([2, 1024])));
    assert_within(&offload, 8 * MIB);
}

#[test]
fn either_layout_runs_in_its_smallest_budget_in_every_format_from_ram_or_from_disk() {
    let cases = [(LinearLayout::Row, false), (LinearLayout::Row, true), (LinearLayout::Col, true)];
    for format in formats().into_iter().chain([StorageFormat::Native]) {
        for (layout, is_on_disk) in cases {
            let config = LinearConfig::new(37, 301).with_layout(layout);
            let weights = Weights::of(&round_to_bf16(config.init::<Flex>(&CPU)));
            let (offload, folder) = (offload(MIB), tempfile::tempdir().unwrap());
            let loader = offload.with_options(ModelOptions::new().with_storage(format));
            let budget = loader.dry_run(&config.init(&CPU)).unwrap().smallest_budget_bytes;
            assert!(budget < 4 * 37 * 301 / 2, "{format:?} needs {budget}");
            offload.set_weight_budget(MemorySize::bytes(budget)).unwrap();
            let model: Linear<Offloaded> = match is_on_disk {
                true => loader.load(config.init(&CPU), weights.checkpoint_in(folder.path())),
                false => loader.load(config.init(&CPU), &mut weights.store()),
            }
            .unwrap();
            let reference = Weights::of(&model).fill(config.init::<Flex>(&CPU));
            assert_close(model.forward(input([2, 3, 37])), reference.forward(input([2, 3, 37])));
            assert_close(model.forward(input([37])), reference.forward(input([37])));
            assert_within(&offload, budget);
        }
    }
}

#[test]
fn a_tied_head_stays_within_the_budget_as_that_moves() {
    fn products<B: Backend>(table: Tensor<B, 2>) -> Tensor<B, 3> {
        let on_the_right = input([2, 3, 16]).matmul(table.clone().transpose().unsqueeze());
        let on_the_left = table.unsqueeze::<3>().matmul(input([2, 16, 3])).swap_dims(1, 2);
        on_the_right + on_the_left
    }
    let (config, offload) = (EmbeddingConfig::new(1001, 16), offload(9000));
    let reference = config.init::<Flex>(&CPU);
    let model = offload.load(config.init(&CPU), &mut Weights::of(&reference).store()).unwrap();
    for (budget, groups_fit) in [(9000, false), (30_000, false), (70_000, true)] {
        offload.set_weight_budget(MemorySize::bytes(budget)).unwrap();
        (0..4).for_each(|_| {
            assert_close(products(model.weight.val()), products(reference.weight.val()))
        });
        assert_within(&offload, budget);
        assert_eq!(offload.report().weight_bytes == 4 * 1001 * 16, groups_fit);
    }
}

#[test]
fn a_bias_of_one_value_is_added_to_every_tile() {
    fn forward<B: Backend>(linear: &Linear<B>) -> Tensor<B, 2> {
        burn::tensor::module::linear(input([2, 30]), linear.weight.val(), Some(input([1])))
    }
    let (config, offload) = (LinearConfig::new(30, 400), offload(20_000));
    let reference = config.init::<Flex>(&CPU);
    let model = offload.load(config.init(&CPU), &mut Weights::of(&reference).store()).unwrap();
    assert_close(forward(&model), forward(&reference));
}

#[test]
fn gradients_pass_through_tiles() {
    fn gradient<B: Backend>(linear: &Linear<B>) -> Tensor<B, 2> {
        let (x, weight) = (
            input::<Autodiff<B>, 2>([3, 200]).require_grad(),
            Tensor::from_inner(linear.weight.val()),
        );
        let y = burn::tensor::module::linear(x.clone(), weight, None);
        x.grad(&y.square().sum().backward()).unwrap()
    }
    let (config, offload) = (LinearConfig::new(200, 150), offload(50_000));
    let reference = config.init::<Flex>(&CPU);
    let model = offload.load(config.init(&CPU), &mut Weights::of(&reference).store()).unwrap();
    assert_close(gradient(&model), gradient(&reference));
    assert_within(&offload, 50_000);
}

#[test]
fn another_op_on_all_of_a_matrix_is_counted_and_a_large_convolution_is_refused() {
    let offload = offload(20_000);
    let linear = offload.apply(LinearConfig::new(30, 400).init::<Offloaded>(&CPU)).unwrap();
    let _ = linear.weight.val().exp();
    assert_eq!(offload.report().over_budget_allocations, 1);
    let refused = offload.apply(Conv2dConfig::new([32, 32], [3, 3]).init::<Offloaded>(&CPU));
    assert!(matches!(
        refused.unwrap_err().into(),
        Error::BudgetTooSmall { weight_bytes: 36_864.., .. }
    ));
}
