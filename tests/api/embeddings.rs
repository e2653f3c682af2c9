//! Tables that are larger than the budget.

use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::Tolerance;
use burn_flex::Flex;
use burn_offload::{Offload, OffloadConfig};
use burn_offload_support::testing::{Weights, is_same};

use crate::{CPU, Offloaded, offload};

const ROW_BYTES: u64 = 4 * 16;

fn tables(offload: &Offload<Flex>) -> (Embedding<Offloaded>, Embedding<Flex>) {
    let config = EmbeddingConfig::new(1000, 16);
    let reference = config.init(&CPU);
    (offload.load(config.init(&CPU), &mut Weights::of(&reference).store()).unwrap(), reference)
}

fn look_up<B: Backend>(table: &Embedding<B>, rows: [i32; 4]) -> Tensor<B, 3> {
    table.forward(Tensor::<B, 1, Int>::from_ints(rows, &Default::default()).reshape([2, 2]))
}

#[test]
fn a_lookup_moves_only_its_rows() {
    let offload = offload(1000);
    let (table, reference) = tables(&offload);
    let rows = [999, 0, 17, 17];
    assert!(is_same(look_up(&table, rows), look_up(&reference, rows)));
    let report = offload.report();
    assert_eq!((report.streamed_bytes, report.peak_weight_bytes), (4 * ROW_BYTES, 0));
    assert_eq!(report.models[0].streamed_bytes, report.streamed_bytes);
}

#[test]
fn a_table_that_fits_stays_on_the_device() {
    let offload = offload(1000 * ROW_BYTES);
    let (table, reference) = tables(&offload);
    for row in 0..3 {
        assert!(is_same(look_up(&table, [row; 4]), look_up(&reference, [row; 4])));
    }
    assert_eq!(offload.report().row_lookups, 0);
}

#[test]
fn an_op_on_the_whole_table_goes_over_the_budget_and_is_counted() {
    let offload = offload(1000);
    let (table, reference) = tables(&offload);
    assert!(is_same(table.weight.val().exp(), reference.weight.val().exp()));
    let report = offload.report();
    assert_eq!((report.over_budget_allocations, report.peak_weight_bytes), (1, 1000 * ROW_BYTES));
    assert!(report.weight_bytes <= 1000, "the allocation should have been temporary: {report}");
}

#[test]
fn a_table_that_serves_as_the_head_stays_within_the_automatic_budget() {
    fn logits<B: Backend>((table, layer): &(Embedding<B>, Linear<B>)) -> Tensor<B, 3> {
        layer
            .forward(look_up(table, [1, 2, 3, 4]))
            .matmul(table.weight.val().transpose().unsqueeze())
    }
    fn model<B: Backend>() -> (Embedding<B>, Linear<B>) {
        let device = Default::default();
        (EmbeddingConfig::new(40_000, 64).init(&device), LinearConfig::new(64, 64).init(&device))
    }
    let (offload, reference) = (Offload::new(&CPU, OffloadConfig::new()).unwrap(), model::<Flex>());
    let found = offload.load(model::<Offloaded>(), &mut Weights::of(&reference).store()).unwrap();
    for _ in 0..3 {
        let expected = logits(&reference).into_data();
        logits(&found)
            .into_data()
            .assert_approx_eq::<f32>(&expected, Tolerance::rel_abs(1e-5, 1e-5));
    }
    let report = offload.report();
    assert!(report.peak_weight_bytes <= report.budget_bytes, "{report}");
    assert!(
        report.over_budget_allocations == 0 && report.budget_bytes < report.model_bytes / 2,
        "{report}"
    );
}

#[test]
#[should_panic(expected = "index 1000 is outside `weight`")]
fn an_index_outside_the_table_names_it() {
    let _ = look_up(&tables(&offload(1000)).0, [1, 2, 1000, 3]);
}
