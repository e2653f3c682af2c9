//! The runtime's threads against a device that is as late as it may be.

use std::thread;
use std::time::Duration;

use burn_flex::Flex;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};

use super::models::Zoo;
use super::support::{is_same, zoo};
use super::{Behaviour, Offloaded, budget, simulated};
use crate::{Grouping, MemorySize, ModelOptions};

const CASES: u32 = 64;

#[derive(Clone, Copy, Debug)]
enum Source {
    Store,
    Checkpoint,
}

#[derive(Clone, Debug)]
struct Case {
    behaviour: Behaviour,
    grouping: Grouping,
    prefetches: bool,
    source: Source,
    /// From a tenth of the model to all of it.
    host_budget: u64,
    /// The budget beyond the smallest that works.
    spare: u64,
    /// For each thread and step, the blocks that it runs.
    threads: Vec<Vec<Vec<usize>>>,
}

fn cases() -> impl Strategy<Value = Case> {
    let delay = || prop_oneof![Just(0), 0..400u64].prop_map(Duration::from_micros);
    let behaviour =
        (any::<u64>(), delay(), delay()).prop_map(|(seed, kernel_delay, copy_delay)| Behaviour {
            seed,
            kernel_delay,
            copy_delay,
            ..Behaviour::default()
        });
    let grouping = prop_oneof![
        Just(Grouping::Auto),
        Just(Grouping::Leaf),
        (1..4usize).prop_map(Grouping::Blocks)
    ];
    let tier = (
        prop_oneof![Just(Source::Store), Just(Source::Checkpoint)],
        prop_oneof![Just(1 << 24), 16_000..140_000u64],
    );
    let blocks = Zoo::<Flex>::BLOCKS;
    let step = prop_oneof![3 => Just(Vec::from_iter(0..blocks)), 1 => vec(0..blocks, 0..10)];
    (
        behaviour,
        grouping,
        tier,
        prop::bool::weighted(0.85),
        0..50_000u64,
        vec(vec(step, 3..7), 1..4),
    )
        .prop_map(
            |(behaviour, grouping, (source, host_budget), prefetches, spare, threads)| Case {
                behaviour,
                grouping,
                prefetches,
                source,
                host_budget,
                spare,
                threads,
            },
        )
}

impl Case {
    fn run(mut self, sabotage: fn(&mut Behaviour)) -> Result<(), TestCaseError> {
        sabotage(&mut self.behaviour);
        let (reference, weights) = zoo::<Flex>(&Default::default());
        let folder = tempfile::tempdir().unwrap();
        let config = budget(1 << 20)
            .with_prefetch(self.prefetches)
            .with_host_budget(MemorySize::bytes(self.host_budget))
            .with_spill_folder(folder.path());
        let (offload, device) = simulated(&config, self.behaviour);
        let loader = offload.with_options(ModelOptions::new().with_grouping(self.grouping));
        let model = Zoo::<Offloaded>::new(&Default::default());
        let bytes = loader.dry_run(&model).unwrap().smallest_budget_bytes + self.spare;
        offload.set_weight_budget(MemorySize::bytes(bytes)).unwrap();
        let model = match self.source {
            Source::Store => loader.load(model, &mut weights.store()).unwrap(),
            Source::Checkpoint => loader.load(model, weights.checkpoint_in(folder.path())).unwrap(),
        };

        let agrees = |steps: &Vec<Vec<usize>>| {
            let (model, reference) = (model.clone(), reference.clone());
            let steps = steps.clone();
            thread::spawn(move || {
                steps.iter().enumerate().all(|(step, blocks)| {
                    is_same(
                        model.forward_through(step, blocks),
                        reference.forward_through(step, blocks),
                    )
                })
            })
        };
        let threads: Vec<_> = self.threads.iter().map(agrees).collect();
        let verdicts: Vec<_> = threads.into_iter().map(|it| it.join().unwrap()).collect();
        prop_assert!(!verdicts.contains(&false), "wrong numbers");
        let report = offload.report();
        drop((model, loader, offload));

        prop_assert_eq!(device.races().first().copied(), None, "a race");
        prop_assert!(report.peak_weight_bytes <= bytes, "{}", report);
        prop_assert!(report.peak_host_bytes <= self.host_budget, "{}", report);
        let ledger = device.ledger.lock();
        prop_assert_eq!(ledger.peak + report.kept_bytes, report.peak_weight_bytes);
        prop_assert_eq!((ledger.allocated, ledger.pinned_bytes), (0, 0));
        Ok(())
    }
}

fn run_cases(sabotage: fn(&mut Behaviour)) -> Result<(), String> {
    let config = Config {
        cases: CASES,
        max_shrink_iters: 0,
        failure_persistence: None,
        ..Config::default()
    };
    TestRunner::new(config).run(&cases(), |case| case.run(sabotage)).map_err(|it| it.to_string())
}

#[test]
fn threads_get_the_resident_numbers_in_any_order_within_the_budget() {
    run_cases(|_| ()).unwrap();
}

#[test]
fn they_do_not_without_the_release_fence() {
    let failure = run_cases(|device| device.has_release_fence = false).unwrap_err();
    assert!(failure.contains("under a queued kernel"), "{failure}");
}

#[test]
fn they_do_not_without_the_ready_fence() {
    let failure = run_cases(|device| {
        device.has_ready_fence = false;
        device.copy_delay = Duration::from_millis(20);
    });
    assert!(failure.as_ref().unwrap_err().contains("wrong numbers"), "{failure:?}");
}
