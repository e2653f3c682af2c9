//! The runtime's threads against a device that is as late as it may be.

use std::path::Path;
use std::thread;
use std::time::Duration;

use burn_flex::Flex;
use burn_offload_support::testing::{Weights, formats, is_same};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};

use super::subjects::{Dense, Divided, PICKS, Subject};
use super::{Behaviour, Offloaded, budget, simulated};
use crate::{Checkpoint, Error, Grouping, MemorySize, ModelOptions, Offload, StorageFormat};

const CASES: u32 = 64;
const CASES_FOR_A_FORMAT: u32 = 12;
const MIN_HOST_BUDGET: u64 = 16_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Storage {
    Format(StorageFormat),
    /// An export of scaled fp8, which is read in place.
    Exported,
    QuantizedByBurn,
}

const NATIVE: Storage = Storage::Format(StorageFormat::Native);

fn packed() -> impl Iterator<Item = Storage> {
    formats().map(Storage::Format).into_iter().chain([Storage::Exported, Storage::QuantizedByBurn])
}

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
    /// For each thread and step, the blocks or experts that it runs.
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
        prop_oneof![Just(1 << 24), MIN_HOST_BUDGET..140_000],
    );
    let step = prop_oneof![3 => Just(Vec::from_iter(0..PICKS)), 1 => vec(0..PICKS, 0..10)];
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
    fn load<S: Subject>(
        &self,
        storage: Storage,
        offload: &Offload<Flex>,
        weights: &Weights,
        folder: &Path,
    ) -> Result<S::On<Offloaded>, Error> {
        let options =
            ModelOptions::new().with_grouping(self.grouping.clone()).with_default_exemptions(false);
        let loader = |offload: &Offload<Flex>, format| {
            offload.with_options(options.clone().with_storage(format))
        };
        let (model, native) = (S::init::<Offloaded>, loader(offload, StorageFormat::Native));
        match (storage, self.source) {
            (Storage::Format(it), Source::Store) => {
                loader(offload, it).load(model(), &mut weights.store())
            }
            (Storage::Format(it), Source::Checkpoint) => {
                loader(offload, it).load(model(), weights.checkpoint_in(folder))
            }
            (Storage::Exported, _) => {
                let (other, path) =
                    (simulated(&budget(1 << 20), Behaviour::default()).0, folder.join("export"));
                other.export(
                    &loader(&other, StorageFormat::Fp8Scaled)
                        .load(model(), &mut weights.store())?,
                    &path,
                )?;
                native.load(model(), Checkpoint::open(path)?)
            }
            (Storage::QuantizedByBurn, _) => Ok(native.apply(S::quantized(weights.fill(model())))?),
        }
    }

    fn run<S: Subject>(
        mut self,
        storage: Storage,
        sabotage: fn(&mut Behaviour),
    ) -> Result<(), TestCaseError> {
        sabotage(&mut self.behaviour);
        let weights = S::weights::<Flex>();
        let reference = weights.fill(S::init::<Flex>());
        let folder = tempfile::tempdir().unwrap();
        let (too_small, _) = simulated(&budget(1), Behaviour::default());
        let Err(Error::BudgetTooSmall { smallest_budget, .. }) =
            self.load::<S>(storage, &too_small, &weights, folder.path())
        else {
            panic!("one byte cannot be enough");
        };
        // Packed weights must be as short of room as plain ones.
        let shrinkage = if matches!(storage, NATIVE) { 1 } else { 3 };
        let bytes = smallest_budget.as_bytes().unwrap() + self.spare / shrinkage;
        self.host_budget = (self.host_budget / shrinkage).max(MIN_HOST_BUDGET);
        let config = budget(bytes)
            .with_prefetch(self.prefetches)
            .with_host_budget(MemorySize::bytes(self.host_budget))
            .with_spill_folder(folder.path());
        let (offload, device) = simulated(&config, self.behaviour.clone());
        let model = self.load::<S>(storage, &offload, &weights, folder.path()).unwrap();
        let reference = match storage {
            Storage::QuantizedByBurn => S::quantized(reference),
            _ => reference,
        };
        // A format that rounds adds in an order of its own, which the budget must not change.
        let rounds = !matches!(
            storage,
            NATIVE | Storage::Format(StorageFormat::Lossless) | Storage::QuantizedByBurn
        );
        let resident_folder = tempfile::tempdir().unwrap();
        let resident = rounds.then(|| {
            let roomy = Offload::new(&Default::default(), budget(1 << 24)).unwrap();
            self.load::<S>(storage, &roomy, &weights, resident_folder.path()).unwrap()
        });

        let agrees = |steps: &Vec<Vec<usize>>| {
            let (model, reference) = (model.clone(), reference.clone());
            let (resident, steps) = (resident.clone(), steps.clone());
            thread::spawn(move || {
                steps.iter().enumerate().all(|(step, blocks)| {
                    let found = S::run(&model, step, blocks);
                    match &resident {
                        Some(resident) => is_same(found, S::run(resident, step, blocks)),
                        None => is_same(found, S::run(&reference, step, blocks)),
                    }
                })
            })
        };
        let threads: Vec<_> = self.threads.iter().map(agrees).collect();
        let verdicts: Vec<_> = threads.into_iter().map(|it| it.join().unwrap()).collect();
        prop_assert!(!verdicts.contains(&false), "wrong numbers");
        let report = offload.report();
        drop((model, offload));

        prop_assert_eq!(device.races().first().copied(), None, "a race");
        prop_assert!(report.peak_weight_bytes <= bytes, "{}", report);
        prop_assert!(report.peak_host_bytes <= self.host_budget, "{}", report);
        let usage = device.usage.lock();
        let expansions = report.peak_weight_bytes.checked_sub(usage.peak + report.kept_bytes);
        prop_assert!(expansions.is_some_and(|it| it <= report.scratch_bytes), "{}", report);
        prop_assert_eq!(report.scratch_bytes == 0, matches!(storage, NATIVE));
        prop_assert_eq!((usage.allocated, usage.pinned_bytes), (0, 0));
        Ok(())
    }
}

fn run_cases<S: Subject>(
    cases_to_run: u32,
    storage: Storage,
    sabotage: fn(&mut Behaviour),
) -> Result<(), String> {
    let config = Config {
        cases: cases_to_run,
        max_shrink_iters: 0,
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&cases(), |case| case.run::<S>(storage, sabotage));
    outcome.map_err(|failure| format!("{storage:?}: {failure}"))
}

#[test]
fn threads_get_the_resident_numbers_in_any_order_within_the_budget() {
    run_cases::<Dense>(CASES, NATIVE, |_| ()).unwrap();
}

#[test]
fn they_do_in_every_storage_format() {
    packed().for_each(|storage| run_cases::<Dense>(CASES_FOR_A_FORMAT, storage, |_| ()).unwrap());
}

#[test]
fn they_do_with_slices_tiles_and_the_cache() {
    run_cases::<Divided>(CASES / 2, NATIVE, |_| ()).unwrap();
    for storage in packed().filter(|&storage| storage != Storage::QuantizedByBurn) {
        run_cases::<Divided>(CASES_FOR_A_FORMAT / 3, storage, |_| ()).unwrap();
    }
}

/// What goes wrong with each kind of weight.
fn failures(sabotage: fn(&mut Behaviour)) -> impl Iterator<Item = String> {
    let dense = packed().chain([NATIVE]).map(move |it| run_cases::<Dense>(CASES, it, sabotage));
    let divided = [NATIVE, Storage::Format(StorageFormat::Lossless)];
    dense.chain(divided.map(|it| run_cases::<Divided>(CASES, it, sabotage))).map(Result::unwrap_err)
}

#[test]
fn they_do_not_without_the_release_fence() {
    for failure in failures(|device| device.has_release_fence = false) {
        assert!(failure.contains("under a queued kernel"), "{failure}");
    }
}

/// For a packed weight, this is an expansion that runs unordered against its copy.
#[test]
fn they_do_not_without_the_ready_fence() {
    let sabotage = |device: &mut Behaviour| {
        device.has_ready_fence = false;
        device.copy_delay = Duration::from_millis(20);
    };
    failures(sabotage).for_each(|failure| assert!(failure.contains("wrong numbers"), "{failure}"));
}
