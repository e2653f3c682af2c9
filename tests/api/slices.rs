//! Ops on part of a weight's first axis.

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::DType;
use burn_flex::Flex;
use burn_offload::{MemorySize, ModelOptions, Offload, Report, StorageFormat};
use burn_offload_support::testing::{Weights, formats, is_same, round_to_bf16, values};

use crate::{Offloaded, offload};

const SHAPE: [usize; 3] = [40, 31, 33];
const SLICE_BYTES: u64 = 4 * 31 * 33;

type Model<B, const D: usize> = [Param<Tensor<B, D>>; 1];

fn model<B: Backend, const D: usize>(shape: [usize; D]) -> Model<B, D> {
    let weight = Tensor::from_data(values(1, &shape, DType::F32), &Default::default());
    round_to_bf16([Param::from_tensor(weight)])
}

/// What `op` did, which must give the same on both.
macro_rules! report_after {
    ($offload:expr, [$model:expr, $reference:expr], |$it:ident| $op:expr) => {{
        let (found, expected) = (
            {
                let $it = $model[0].val();
                $op
            },
            {
                let $it = $reference[0].val();
                $op
            },
        );
        assert!(is_same(found, expected), "{}", stringify!($op));
        $offload.report()
    }};
}

fn moved(report: &Report) -> u64 {
    report.models[0].streamed_bytes
}

fn indices<B: Backend>(indices: &[i32]) -> Tensor<B, 1, Int> {
    Tensor::from_data(indices, &Default::default())
}

#[test]
fn only_the_slices_move_from_ram_or_from_disk_in_every_format() {
    for format in formats().into_iter().chain([StorageFormat::Native]) {
        for is_on_disk in [false, true] {
            let (offload, folder) = (offload(16 * SLICE_BYTES), tempfile::tempdir().unwrap());
            let loader = offload.with_options(ModelOptions::new().with_storage(format));
            let weights = Weights::of(&model::<Flex, 3>(SHAPE));
            let found: Model<Offloaded, 3> = match is_on_disk {
                true => loader.load(model(SHAPE), weights.checkpoint_in(folder.path())),
                false => loader.load(model(SHAPE), &mut weights.store()),
            }
            .unwrap();
            let expected = Weights::of(&found).fill(model::<Flex, 3>(SHAPE));
            let (each, read) = (offload.report().stored_bytes / 40, offload.report().read_bytes);
            macro_rules! check {
                ($slices:expr, |$it:ident| $op:expr) => {
                    let report = report_after!(offload, [found, expected], |$it| $op);
                    assert_eq!(
                        (moved(&report) + each / 2) / each,
                        $slices,
                        "{format:?}: {}",
                        stringify!($op)
                    );
                    assert!(report.read_bytes - read <= moved(&report), "{format:?}");
                };
            }
            check!(1, |it| it.narrow(0, 7, 1).exp());
            check!(3, |it| it.narrow(0, 6, 3).exp());
            check!(3, |it| it.swap_dims(0, 2).slice(s![3..9, .., 8..9]).sum_dim(1));
            check!(4, |it| it.narrow(1, 2, 5).narrow(0, 39, 1).squeeze_dim::<2>(0).transpose()
                * 2.0);
            check!(6, |it| it.select(0, indices(&[21, 7, 0, 21])));
            check!(7, |it| it.swap_dims(0, 1).select(1, indices(&[0, 11])));
            check!(8, |it| it.slice(s![0..23;-11]) * 2.0);
            assert_eq!(offload.report().over_budget_allocations, 0);
        }
    }
}

fn twins<const D: usize>(
    budget: u64,
    shape: [usize; D],
) -> (Offload<Flex>, Model<Offloaded, D>, Model<Flex, D>) {
    let offload = offload(budget);
    let found = offload.apply(model(shape)).unwrap();
    (offload, found, model(shape))
}

#[test]
fn the_smallest_budget_is_one_slice_and_an_op_on_all_of_them_is_counted() {
    let (offload, found, expected) = twins(SLICE_BYTES, SHAPE);
    assert!(offload.set_weight_budget(MemorySize::bytes(SLICE_BYTES - 1)).is_err());
    let report = report_after!(offload, [found, expected], |it| it.select(0, indices(&[5, 9, 2])));
    assert_eq!((report.peak_weight_bytes, report.over_budget_allocations), (SLICE_BYTES, 0));
    let report = report_after!(offload, [found, expected], |it| it.exp());
    assert_eq!((report.weight_bytes <= SLICE_BYTES, report.over_budget_allocations), (true, 1));
}

#[test]
fn a_stack_that_fits_moves_once_and_is_sliced_again_when_the_budget_falls() {
    let (offload, found, expected) = twins(40 * SLICE_BYTES, SHAPE);
    for index in 0..5 {
        let report = report_after!(offload, [found, expected], |it| it.narrow(0, index, 1).exp());
        assert_eq!(moved(&report), 40 * SLICE_BYTES);
    }
    offload.set_weight_budget(MemorySize::bytes(20 * SLICE_BYTES)).unwrap();
    let report = report_after!(offload, [found, expected], |it| it.narrow(0, 3, 1).exp());
    assert_eq!(moved(&report), 41 * SLICE_BYTES);
}

#[test]
fn a_range_of_a_matrix_is_cached_and_a_few_rows_are_looked_up() {
    const ROW_BYTES: u64 = 4 * 64;
    let (offload, found, expected) = twins(300 * ROW_BYTES, [1000, 64]);
    for _ in 0..2 {
        let report = report_after!(offload, [found, expected], |it| it.narrow(0, 500, 250).exp());
        assert_eq!((moved(&report), report.row_lookups), (250 * ROW_BYTES, 0));
    }
    let report = report_after!(offload, [found, expected], |it| it.narrow(0, 3, 2).exp());
    assert_eq!((moved(&report), report.row_lookups), (252 * ROW_BYTES, 1));

    // Ranges that never repeat do not pile up.
    let transfers = |start| {
        report_after!(offload, [found, expected], |it| it.narrow(0, start, 200).exp()).transfers
    };
    assert!((0..40).map(transfers).max() <= Some(10));
}

#[test]
#[should_panic(expected = "index 40 is outside `0`")]
fn an_index_outside_a_stack_names_it() {
    let (_offload, found, _) = twins(SLICE_BYTES, SHAPE);
    let _ = found[0].val().select(0, indices(&[1, 40]));
}
