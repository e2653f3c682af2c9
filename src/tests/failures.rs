//! A device that lets the runtime down.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use burn_flex::Flex;
use burn_offload_models::Zoo;
use burn_offload_support::testing::{assert_same_steps, zoo};

use super::simulated::{Duty, Simulated};
use super::{Behaviour, Offloaded, budget, simulated};
use crate::{Aliasing, Error, MemorySize, Offload};

fn loaded(
    bytes: u64,
    behaviour: Behaviour,
) -> (Offload<Flex>, Simulated, Zoo<Offloaded>, Zoo<Flex>) {
    let (offload, device) = simulated(&budget(bytes), behaviour);
    let (reference, weights) = zoo::<Flex>(&Default::default());
    let model = offload.load(Zoo::new(&Default::default()), &mut weights.store()).unwrap();
    (offload, device, model, reference)
}

fn panic_of<T>(run: impl FnOnce() -> T) -> String {
    let panic = catch_unwind(AssertUnwindSafe(run)).err().expect("it should have panicked");
    *panic.downcast().unwrap()
}

#[test]
fn a_refused_pin_is_reported_and_changes_no_number() {
    let behaviour = Behaviour { failing_pins: 3..5, ..Behaviour::default() };
    let (offload, device, model, reference) = loaded(50_000, behaviour);
    assert_same_steps(&model, &reference, 4);

    let report = offload.report();
    assert!(report.failed_pin_bytes > 0 && report.to_string().contains("failed for"), "{report}");
    assert_eq!(device.races(), [""; 0]);
}

#[test]
fn under_a_limit_on_pinning_the_staging_ring_comes_before_the_weights() {
    // The ring is 32 pieces of a 128th of the host budget.
    let (host_budget, ring) = (8 << 20, 2 << 20);
    let behaviour = Behaviour { pinnable_bytes: Some(ring + 20_000), ..Behaviour::default() };
    let config = budget(50_000).with_host_budget(MemorySize::bytes(host_budget));
    let (offload, device) = simulated(&config, behaviour);
    let (reference, weights) = zoo::<Flex>(&Default::default());
    let model = offload.load(Zoo::new(&Default::default()), &mut weights.store()).unwrap();
    assert_same_steps(&model, &reference, 4);

    let report = offload.report();
    assert!(device.usage.lock().pinned_bytes > ring, "{report}");
    assert!((1..report.model_bytes).contains(&report.failed_pin_bytes), "{report}");
}

#[test]
fn a_failed_copy_panics_with_the_path_and_the_cause_from_then_on() {
    let behaviour = Behaviour { failing_copy: Some(5), ..Behaviour::default() };
    let (_offload, _, model, _) = loaded(50_000, behaviour);
    for step in 0..2 {
        let message = panic_of(|| model.forward(step));
        assert!(message.starts_with("could not bring `") && message.ends_with("the link is down"));
    }
}

#[test]
fn a_worker_that_panics_fails_every_op_with_its_message_and_leaks_nothing() {
    let (_, weights) = zoo::<Flex>(&Default::default());
    let folder = tempfile::tempdir().unwrap();
    for duty in [Duty::Pinning, Duty::StartingCopies, Duty::WatchingCopies, Duty::WatchingFences] {
        // With the smaller host budget, weights go through the staging ring.
        for host_bytes in [1 << 24, 16_000] {
            let config = budget(50_000).with_host_budget(MemorySize::bytes(host_bytes));
            let (offload, device) =
                simulated(&config, Behaviour { crashes_in: Some(duty), ..Behaviour::default() });
            let checkpoint = weights.checkpoint_in(folder.path());
            let model =
                offload.load(Zoo::<Offloaded>::new(&Default::default()), checkpoint).unwrap();
            for step in 0..20 {
                let message = panic_of(|| model.forward(step));
                assert!(message.starts_with("could not bring `"), "{message}");
                assert!(message.ends_with(&format!("{duty:?} has crashed")), "{message}");
                offload.release();
            }
            drop((model, offload));
            let usage = device.usage.lock();
            assert_eq!((usage.allocated, usage.pinned_bytes), (0, 0), "{duty:?}");
        }
    }
}

#[test]
fn a_device_with_less_than_the_budget_lowers_it() {
    let (offload, device, model, reference) = loaded(200_000, Behaviour::default());
    device.usage.lock().foreign = Behaviour::default().total_memory - 45_000;
    assert_same_steps(&model, &reference, 4);
    let report = offload.report();
    assert!(report.budget_bytes - report.kept_bytes <= 45_000, "{report}");
    assert_eq!(device.races(), [""; 0]);
}

#[test]
fn a_full_device_fails_the_op_and_the_model_runs_once_there_is_room() {
    let (_offload, device, model, reference) = loaded(50_000, Behaviour::default());
    device.usage.lock().foreign = Behaviour::default().total_memory;
    let message = panic_of(|| model.forward(0));
    assert!(message.contains("`positions`") && message.contains("out of memory"), "{message}");

    device.usage.lock().foreign = 0;
    assert_same_steps(&model, &reference, 3);
    assert_eq!(device.races(), [""; 0]);
}

#[test]
fn a_restore_that_does_not_fit_hands_the_model_back() {
    let (offload, device, model, reference) = loaded(50_000, Behaviour::default());
    device.usage.lock().foreign = Behaviour::default().total_memory - 50_000;
    let refused = offload.restore(model).unwrap_err();
    assert!(matches!(refused.error(), Error::DeviceFull { .. }), "{refused}");
    assert_same_steps(&refused.into_model(), &reference, 2);
}

#[test]
fn a_panic_inside_an_op_leaves_no_lease_behind() {
    let (offload, device, model, reference) = loaded(50_000, Behaviour::default());
    let weight = model.scales.val().into_primitive().tensor();
    let kernel = "my kernel";
    panic_of(|| Offloaded::with_inner([weight], Aliasing::Never, |_| panic!("{kernel} failed")));

    offload.release();
    assert_eq!(device.usage.lock().allocated, 0);
    assert_same_steps(&model, &reference, 2);
}

#[test]
fn dropping_everything_with_copies_in_flight_frees_it_all() {
    let behaviour = Behaviour { copy_delay: Duration::from_millis(20), ..Behaviour::default() };
    let (offload, device, model, _) = loaded(70_000, behaviour);
    drop(offload);
    let _ = model.positions.val().sum();
    drop(model);

    assert_eq!(device.races(), [""; 0]);
    let usage = device.usage.lock();
    assert_eq!((usage.allocated, usage.pinned_bytes), (0, 0));
}

/// Failures are kept for each device, so this runs where no other test can meet one.
#[test]
fn after_a_failure_on_the_backends_thread_nothing_is_read_until_a_release() {
    burn_offload_support::testing::alone::alone(|| {
        let (device, (reference, weights)) = (Default::default(), zoo::<Flex>(&Default::default()));
        let offload = crate::Offload::<Flex>::new(&device, budget(60_000)).unwrap();
        let model = offload.load(Zoo::new(&device), &mut weights.store()).unwrap();
        let earlier = model.forward(1);
        earlier.to_data();
        let output = model.forward(0);
        crate::device::health::Health::of::<Flex>(&device).record("it is full");
        // Nobody has heard of the failure yet, so this must not hide it.
        offload.release();

        let read_all = || {
            let transaction = burn::tensor::Transaction::default().register(output.clone());
            [output.clone().try_into_data().err(), transaction.try_execute().err()]
        };
        let others = [
            output.clone().argmax(1).try_into_data().err(),
            output.clone().greater_elem(0).try_into_data().err(),
            <Offloaded as burn_backend::Backend>::sync(&device).err(),
        ];
        for error in read_all().into_iter().chain(others) {
            assert!(error.unwrap().to_string().contains("it is full"));
        }
        let panic = panic_of(|| drop(model.scales.val() * 2.0));
        assert!(
            panic.contains("`scales` onto the device") && panic.contains("it is full"),
            "{panic}"
        );

        offload.release();
        assert_same_steps(&model, &reference, 2);
        assert_eq!(earlier.into_data(), reference.forward(1).into_data());
        assert!(
            read_all().into_iter().all(|it| it.unwrap().to_string().contains("compute it again"))
        );
        assert!(panic_of(|| drop(output.clone().transpose())).contains("compute it again"));
        assert!(panic_of(|| drop(output.clone() + 1.0)).contains("compute it again"));
    });
}
