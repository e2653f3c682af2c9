//! Results that could share a weight's memory, which is reused many times meanwhile.

use burn::prelude::*;
use burn::tensor::{DType, TensorPrimitive};
use burn_flex::Flex;
use burn_offload_models::Zoo;
use burn_offload_support::testing::{assert_same_steps, is_same, zoo};

use super::{Behaviour, Offloaded, budget, simulated};
use crate::{Aliasing, Offload};

/// Room for the largest group and little else, so that nothing stays.
const TIGHT: u64 = 38_000;

pub(super) fn possible_aliases<B: Backend>(table: Tensor<B, 2>) -> Vec<Tensor<B, 2>> {
    let [rows, width] = table.dims();
    let it = || table.clone();
    let all_rows = Tensor::arange(0..rows as i64, &table.device());
    vec![
        it().narrow(0, 0, 16),
        it().narrow(0, 16, 16).cast(DType::F32),
        it().transpose().flip([0]),
        it().reshape([width, rows]).detach(),
        it().narrow(0, 3, 1).expand([5, width]),
        it().cast(DType::F32),
        it().to_device(&table.device()),
        it().repeat_dim(0, 1),
        it().powi_scalar(1),
        it().narrow(0, 0, 1).sum_dim(0),
        it().narrow(0, 0, 1).mean_dim(0),
        it().narrow(0, 0, 1).max_dim(0),
        it().narrow(0, 0, 1).cumsum(0),
        it().narrow(0, 0, 1).sort(0),
        it().select(0, all_rows),
        Tensor::cat(vec![it()], 0),
        table.zeros_like().slice_assign([0..rows, 0..width], it()),
        // Ops that would work in place on a tensor with no other owner.
        it().slice_fill(0..2, 1.0),
        it().add_scalar(0.0),
        it().clamp(-0.5, 0.5),
    ]
}

pub(super) fn check_kept_results<B: Backend>(offload: &Offload<B>) {
    let (reference, weights) = zoo::<B>(&Default::default());
    let model = offload.load(Zoo::new(&Default::default()), &mut weights.store()).unwrap();
    let kept = possible_aliases(model.positions.val());
    assert_same_steps(&model, &reference, 10);

    let expected = possible_aliases(reference.positions.val());
    for (index, (kept, expected)) in kept.into_iter().zip(expected).enumerate() {
        assert!(
            is_same(kept.clone() * 2.0, expected.clone() * 2.0),
            "result {index}, on the device"
        );
        assert!(is_same(kept, expected), "result {index}, read back");
    }
}

#[test]
fn kept_results_do_not_change() {
    let (offload, device) = simulated(&budget(TIGHT).with_prefetch(false), Behaviour::default());
    check_kept_results(&offload);
    assert_eq!(device.races(), [""; 0]);
}

#[test]
fn an_extension_that_keeps_a_weight_must_say_so() {
    for (aliasing, is_safe) in [(Aliasing::Possible, true), (Aliasing::Never, false)] {
        let (offload, device) =
            simulated(&budget(TIGHT).with_prefetch(false), Behaviour::default());
        let (reference, weights) = zoo::<Flex>(&Default::default());
        let model = offload.load(Zoo::new(&Default::default()), &mut weights.store()).unwrap();
        let weight = model.positions.val().into_primitive().tensor();
        let kept = Offloaded::with_inner([weight], aliasing, |[weight]| weight);
        assert_same_steps(&model, &reference, 2);

        assert_eq!(device.races().is_empty(), is_safe);
        assert_eq!(offload.report().temporary_copies, u64::from(is_safe));
        let kept = Tensor::<Flex, 2>::from_primitive(TensorPrimitive::Float(kept));
        assert!(is_same(kept, reference.positions.val()));
    }
}
