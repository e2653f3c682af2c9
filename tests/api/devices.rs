//! Everything goes to the device that was named.

use burn::prelude::*;
use burn_offload::{Error, MemorySize, Offload, OffloadBackend, OffloadConfig};
use burn_offload_models::Zoo;
use burn_offload_support::testing::{assert_same_steps, zoo};

use crate::SMALL;
use crate::numbered::{Card, Numbered};

fn offload(card: Card) -> Offload<Numbered> {
    Offload::new(&card, OffloadConfig::new().with_weight_budget(MemorySize::bytes(SMALL))).unwrap()
}

#[test]
fn weights_go_to_the_named_device() {
    let (reference, weights) = zoo::<Numbered>(&Card(0));
    let offload = offload(Card(2));
    let model = offload.load(Zoo::new(&Card(2)), &mut weights.store()).unwrap();
    assert_same_steps(&model, &reference, 3);
    assert_eq!(model.scales.val().exp().device(), Card(2));
    assert_eq!(model.devices(), [Card(2)]);
    assert_eq!(offload.restore(model).unwrap().devices(), [Card(2)]);
}

#[test]
fn a_model_for_another_device_is_refused() {
    let refused =
        offload(Card(2)).apply(Zoo::<OffloadBackend<Numbered>>::new(&Card(1))).unwrap_err();
    assert!(matches!(refused.error(), Error::WrongDevice { .. }));
    assert!(refused.to_string().contains("Card(1)") && refused.to_string().contains("Card(2)"));
}

#[test]
fn a_moved_model_stays_on_the_host_and_uploads_for_each_op() {
    let (reference, weights) = zoo::<Numbered>(&Card(0));
    let offload = offload(Card(2));
    let model = offload.load(Zoo::new(&Card(2)), &mut weights.store()).unwrap().to_device(&Card(3));
    assert_eq!(offload.report().temporary_copies, 0);
    assert_same_steps(&model, &reference, 2);
    assert_eq!(model.forward(0).device(), Card(3));
    let away = offload.report();
    assert_eq!(away.transfers, 0);
    assert!(away.temporary_copies > 0);

    assert_same_steps(&model.to_device(&Card(2)), &reference, 2);
    assert_eq!(offload.report().temporary_copies, away.temporary_copies);
}
