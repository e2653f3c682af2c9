//! Two threads that run, reload and rebudget models at random for a long time.

use std::sync::mpsc::channel;
use std::thread;

use burn::prelude::*;
use burn_flex::Flex;
use burn_offload_models::Zoo;
use burn_offload_support::testing::{Weights, formats, zoo};
use burn_std::rand::{RngExt, SeedableRng, StdRng};

use super::rig::{Rig, Tolerance, on_the_simulated_device};
use super::{budget, with_burns_kernels};
use crate::{Grouping, MemorySize, ModelOptions, Offload, OffloadBackend, StorageFormat};

const THREADS: usize = 2;
/// Enough for the kept weights and the largest group of both threads' models.
const MIN_BUDGET: u64 = 72_000;
const MAX_BUDGET: u64 = 300_000;

#[test]
fn a_short_one_gives_the_resident_numbers() {
    with_burns_kernels::<Flex>(|| {
        on_the_simulated_device(|rig| {
            let host_bytes = soak(rig, 3, 100, |offload| offload.report().peak_host_bytes);
            assert!(host_bytes[2] < 2 * host_bytes[0], "{host_bytes:?}");
        });
    });
}

/// Takes a measure after each round, which has `steps` over both threads.
pub(super) fn soak<B: Backend, T>(
    rig: &Rig<B>,
    rounds: usize,
    steps: usize,
    measure: impl Fn(&Offload<B>) -> T,
) -> Vec<T> {
    let offload = (rig.open)(budget(MIN_BUDGET));
    let (_, weights) = zoo::<B>(&Default::default());
    let measures = thread::scope(|scope| {
        let start = |seed| {
            let ((orders, order_queue), (done, done_queue)) = (channel(), channel());
            let (offload, weights, tolerance) = (offload.clone(), weights.clone(), rig.tolerance);
            scope.spawn(move || {
                let mut user = User::new(offload, weights, seed as u64);
                for steps in order_queue {
                    (0..steps).for_each(|step| user.step(step, tolerance));
                    done.send(()).unwrap();
                }
            });
            (orders, done_queue)
        };
        let users: Vec<_> = (0..THREADS).map(start).collect();
        let round = |_| {
            users.iter().for_each(|(orders, _)| orders.send(steps / THREADS).unwrap());
            users.iter().for_each(|(_, done)| done.recv().expect("a thread has failed"));
            measure(&offload)
        };
        (0..rounds).map(round).collect()
    });
    let report = offload.report();
    assert!(
        report.peak_weight_bytes <= MAX_BUDGET && report.over_budget_allocations == 0,
        "{report}"
    );
    assert_eq!((report.weight_bytes, report.host_bytes), (0, 0), "{report}");
    measures
}

struct User<B: Backend> {
    offload: Offload<B>,
    weights: Weights,
    dice: StdRng,
    /// The resident model for each format, made when it is first needed.
    references: Vec<(StorageFormat, Option<Zoo<B>>)>,
    /// With the index of its format.
    model: Option<(usize, Zoo<OffloadBackend<B>>)>,
}

impl<B: Backend> User<B> {
    fn new(offload: Offload<B>, weights: Weights, seed: u64) -> Self {
        let dice = StdRng::seed_from_u64(seed);
        let formats = formats().into_iter().chain([StorageFormat::Native]);
        Self {
            offload,
            weights,
            dice,
            references: formats.map(|it| (it, None)).collect(),
            model: None,
        }
    }

    fn step(&mut self, step: usize, tolerance: Tolerance) {
        match self.dice.random_range(0..40) {
            0 => self.model = None,
            1 => self.offload.release(),
            2..5 => {
                let bytes = self.dice.random_range(MIN_BUDGET..MAX_BUDGET);
                self.offload.set_weight_budget(MemorySize::bytes(bytes)).unwrap();
            }
            _ => {}
        }
        let (format, model) = self.model.take().unwrap_or_else(|| self.load());
        let blocks = match self.dice.random_range(0..3) {
            0 => (0..self.dice.random_range(0..9))
                .map(|_| self.dice.random_range(0..Zoo::<B>::BLOCKS))
                .collect(),
            _ => Vec::from_iter(0..Zoo::<B>::BLOCKS),
        };
        let (name, reference) = &mut self.references[format];
        let reference = reference
            .get_or_insert_with(|| Weights::of(&model).fill(Zoo::new(&Default::default())));
        let found = model.forward_through(step, &blocks).into_data();
        let expected = reference.forward_through(step, &blocks).into_data();
        tolerance.check(&[found], &[expected], &format!("{name:?} through {blocks:?}"));
        self.model = Some((format, model));
    }

    fn load(&mut self) -> (usize, Zoo<OffloadBackend<B>>) {
        let format = self.dice.random_range(0..self.references.len());
        let grouping = [Grouping::Auto, Grouping::Leaf, Grouping::Blocks(1)]
            [self.dice.random_range(0..3)]
        .clone();
        let options =
            ModelOptions::new().with_storage(self.references[format].0).with_grouping(grouping);
        let loader = self.offload.with_options(options);
        (format, loader.load(Zoo::new(&Default::default()), &mut self.weights.store()).unwrap())
    }
}
