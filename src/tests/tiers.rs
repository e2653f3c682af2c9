//! Weights in files, on the simulated device.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use burn_flex::Flex;
use burn_offload_models::Zoo;
use burn_offload_support::testing::{assert_same_steps, zoo};
use tempfile::TempDir;

use super::simulated::Simulated;
use super::{Behaviour, Offloaded, budget, simulated};
use crate::{MemorySize, Offload};

struct Run {
    offload: Offload<Flex>,
    device: Simulated,
    model: Zoo<Offloaded>,
    reference: Zoo<Flex>,
    folder: TempDir,
}

fn in_place(host_budget: u64, behaviour: Behaviour) -> Run {
    let config = budget(60_000).with_host_budget(MemorySize::bytes(host_budget));
    let (offload, device) = simulated(&config, behaviour);
    let (reference, weights) = zoo::<Flex>(&Default::default());
    let folder = tempfile::tempdir().unwrap();
    let model = offload.load(Zoo::new(&Default::default()), weights.checkpoint_in(folder.path()));
    let run = Run { offload, device, model: model.unwrap(), reference, folder };
    assert_same_steps(&run.model, &run.reference, 8);
    run
}

#[test]
fn with_room_on_the_host_only_streamed_weights_are_pinned_and_the_file_is_left_alone() {
    let Run { offload, device, model, reference, .. } = &in_place(1 << 24, Behaviour::default());
    offload.release();
    // Pins follow a new plan only as its groups stream.
    let under_one_plan = |_| {
        let plans = offload.report().plans;
        assert_same_steps(model, reference, 3);
        Some(offload.report()).filter(|report| report.plans == plans)
    };
    let settled = (0..50).find_map(under_one_plan).expect("the plan settles");
    assert_eq!(settled.pinned_bytes, settled.models[0].offloaded_bytes);
    assert_eq!(
        (settled.host_bytes, settled.disk_bytes),
        (settled.pinned_bytes, settled.resident_bytes)
    );
    assert!(device.usage.lock().pinned_bytes >= settled.pinned_bytes);

    offload.set_weight_budget(MemorySize::bytes(200_000)).unwrap();
    assert_same_steps(model, reference, 2);
    assert_eq!(offload.report().host_bytes, 0);
}

#[test]
fn a_small_host_budget_is_filled_and_the_rest_is_read_on_every_step() {
    let Run { offload, device, model, reference, .. } = &in_place(40_000, Behaviour::default());
    // Whatever the plan, the two budgets now leave over 10,000 bytes in the file alone.
    offload.set_weight_budget(MemorySize::bytes(40_000)).unwrap();
    assert_same_steps(model, reference, 8);
    let before = offload.report();
    assert_same_steps(model, reference, 10);
    let after = offload.report();
    assert!(after.host_bytes > 20_000 && after.peak_host_bytes <= 40_000, "{after}");
    assert!(device.usage.lock().pinned_bytes <= 40_000);
    assert!(after.read_bytes - before.read_bytes > 10 * 10_000, "{after}");
    assert_eq!(device.races(), [""; 0]);
}

#[test]
fn whichever_pins_fail_the_numbers_are_the_same_and_the_report_says_so() {
    for failing_pins in (0..4).map(|nth| nth..nth + 1).chain([2..usize::MAX, 0..usize::MAX]) {
        let run = in_place(
            40_000,
            Behaviour { failing_pins: failing_pins.clone(), ..Behaviour::default() },
        );
        assert!(run.offload.report().failed_pin_bytes > 0, "{failing_pins:?}");
        assert_eq!(run.device.races(), [""; 0]);
    }
}

#[cfg(unix)]
#[test]
fn a_checkpoint_that_another_program_changes_during_a_run_fails_clearly() {
    let overwrite =
        "dd if=/dev/zero of=$0 conv=notrunc bs=1 count=40000 seek=$(($(wc -c <$0) - 40000))";
    let keep_its_time = format!("touch -r $0 time && {overwrite} && touch -r time $0");
    let truncate = "dd if=/dev/null of=$0 bs=1 seek=5000";
    for (script, cause) in
        [(truncate, "truncated"), (overwrite, "changed"), (&keep_its_time, "changed")]
    {
        let (run, mut shell) =
            (in_place(16_000, Behaviour::default()), std::process::Command::new("sh"));
        shell.args(["-c", script, "model.safetensors"]).current_dir(&run.folder);
        assert!(shell.output().unwrap().status.success());

        let step = AssertUnwindSafe(|| assert_same_steps(&run.model, &run.reference, 2));
        let message: String = *catch_unwind(step).unwrap_err().downcast().unwrap();
        assert!(message.contains(&format!("model.safetensors: it has been {cause}")), "{message}");
        assert!(run.model.scales.val().try_into_data().is_err());
        assert!(run.offload.restore(run.model).unwrap_err().to_string().contains(cause));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_checkpoint_that_this_program_overwrites_goes_on_as_it_was() {
    let run = in_place(16_000, Behaviour::default());
    std::fs::write(run.folder.path().join("model.safetensors"), "something else").unwrap();
    assert_same_steps(&run.model, &run.reference, 2);
}

#[cfg(unix)]
#[test]
fn a_checkpoint_that_is_replaced_or_deleted_goes_on_as_it_was() {
    let run = in_place(16_000, Behaviour::default());
    let at = |name: &str| Path::join(run.folder.path(), name);
    std::fs::write(at("new"), zoo::<Flex>(&Default::default()).1.0).unwrap();
    std::fs::rename(at("new"), at("model.safetensors")).unwrap();
    assert_same_steps(&run.model, &run.reference, 2);
    std::fs::remove_file(at("model.safetensors")).unwrap();
    assert_same_steps(&run.model, &run.reference, 2);
}
