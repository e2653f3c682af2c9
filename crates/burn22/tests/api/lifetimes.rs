//! What a program holds stays intact while the budget is reused.

use std::thread;

use crate::{BUDGET, Stack, offload};

#[test]
fn a_kept_value_a_kept_view_and_a_late_read_stay_intact_and_are_counted() {
    let offload = offload(BUDGET);
    let [resident, model] = Stack::twins(&offload);
    (0..3).for_each(|_| assert!(model.outputs() == resident.outputs()));
    assert_eq!(offload.report().temporary_copies, 0);

    let keep = |model: &Stack| {
        let values = model.layers.iter().map(|layer| layer.weight.val());
        Vec::from_iter(values.flat_map(|it| [it.clone().narrow(0, 3, 9).transpose(), it]))
    };
    let kept = keep(&model);
    let read = model.layers[0].weight.val().into_data_async();
    (0..3).for_each(|_| assert!(model.outputs() == resident.outputs()));
    offload.release();

    let expected = keep(&resident);
    assert!(kept.into_iter().zip(&expected).all(|(it, other)| it.into_data() == other.to_data()));
    assert!(burn::tensor::read_sync(read).unwrap() == expected[1].to_data());
    let report = offload.report();
    assert!(
        report.temporary_copies >= 6 && report.limit.contains("held beyond the budget"),
        "{report}"
    );
}

#[test]
fn an_op_in_place_does_not_change_the_weight() {
    let [resident, model] = Stack::twins(&offload(1 << 20));
    drop(model.layers[0].weight.val().mul_scalar(2.0));
    assert!(model.outputs() == resident.outputs());
}

#[test]
fn threads_share_a_tight_budget_and_each_others_values() {
    let offload = offload(BUDGET);
    let [resident, model] = Stack::twins(&offload);
    let expected = resident.outputs();
    thread::scope(|scope| {
        for (own, other) in model.layers.iter().zip(&resident.layers) {
            let (value, model, expected) = (own.weight.val(), &model, &expected);
            scope.spawn(move || {
                (0..20).for_each(|_| assert!(model.outputs() == *expected));
                assert!(value.into_data() == other.weight.val().into_data());
            });
        }
    });
    assert!(offload.report().peak_weight_bytes <= BUDGET);
}

#[test]
fn models_share_a_budget_and_leave_it_when_they_are_dropped_or_restored() {
    let offload = offload(BUDGET + 1024);
    let ([first, dropped], [second, restored]) = (Stack::twins(&offload), Stack::twins(&offload));
    assert!(dropped.outputs() == first.outputs() && restored.outputs() == second.outputs());
    assert_eq!(offload.report().models.len(), 2);

    drop(dropped);
    let restored = offload.restore(restored).unwrap();
    assert_eq!((offload.report().models.len(), offload.report().weight_bytes), (0, 0));
    assert!(restored.outputs() == second.outputs());
}
