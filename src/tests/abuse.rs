//! Users who share, drop, panic and never repeat themselves.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;

use burn::prelude::*;
use burn_offload_models::{Stack, StackConfig, Zoo};
use burn_offload_support::testing::{Weights, jittered, zoo};

use super::rig::{Rig, on_the_cpu};
use super::{budget, wave};
use crate::{MemorySize, Offload, OffloadBackend, OffloadConfig};

const CONFIG: StackConfig = StackConfig { blocks: 8, width: 32, hidden: 64 };
/// Room for two of its sixteen matrices, or for the zoo's largest group and little else.
const TIGHT: u64 = 24_000;
const TIGHT_FOR_A_ZOO: u64 = 48_000;

macro_rules! checks {
    ($($check:ident),* $(,)?) => {
        mod on_the_cpu {$(
            #[test]
            fn $check() {
                super::on_the_cpu(super::$check);
            }
        )*}

        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        pub(super) fn check_all<B: Backend>(rig: &Rig<B>) {
            $($check(rig);)*
        }
    };
}

checks!(
    the_shape_may_change_on_every_step,
    a_model_runs_again_after_a_panic_in_its_forward_pass,
    a_thread_that_panics_holds_no_other_up,
    threads_run_different_models_in_one_tight_budget,
    clones_run_on_while_the_budget_changes,
    models_and_handles_may_be_dropped_in_any_order,
);

struct Twins<B: Backend> {
    model: Stack<OffloadBackend<B>>,
    reference: Stack<B>,
}

impl<B: Backend> Twins<B> {
    fn new(offload: &Offload<B>) -> Self {
        let device = Default::default();
        let weights = Weights::of(&jittered(CONFIG.init::<B>(&device)));
        let model = offload.load(CONFIG.init(&device), &mut weights.store()).unwrap();
        Self { model, reference: weights.fill(CONFIG.init(&device)) }
    }

    /// The offloaded output and the resident one.
    fn run(&self, tokens: usize, step: usize) -> [[TensorData; 1]; 2] {
        let shape = [tokens, CONFIG.width];
        let found = self.model.forward(wave(shape, step)).into_data();
        [[found], [self.reference.forward(wave(shape, step)).into_data()]]
    }

    #[track_caller]
    fn check(&self, rig: &Rig<B>, tokens: usize, step: usize) {
        let [found, expected] = self.run(tokens, step);
        rig.tolerance.check(&found, &expected, &format!("step {step}"));
    }
}

/// Gives a layer in the middle an input of the wrong width, so the panic comes inside its op.
pub(super) fn stumble<B: Backend>(model: &Stack<B>, width: usize) {
    let x = model.blocks[..3].iter().fold(wave([4, width], 0), |x, block| block.forward(x));
    model.blocks[3].up.forward(x.narrow(1, 0, width / 2).unsqueeze::<3>()).into_data();
}

fn the_shape_may_change_on_every_step<B: Backend>(rig: &Rig<B>) {
    for config in [budget(TIGHT), OffloadConfig::new()] {
        let twins = Twins::new(&(rig.open)(config));
        for step in 0..24 {
            twins.check(rig, 1 + step * step * 7 % 97, step);
        }
    }
}

fn a_model_runs_again_after_a_panic_in_its_forward_pass<B: Backend>(rig: &Rig<B>) {
    let offload = (rig.open)(budget(TIGHT));
    let twins = Twins::new(&offload);
    for step in 0..4 {
        catch_unwind(AssertUnwindSafe(|| stumble(&twins.model, CONFIG.width))).unwrap_err();
        twins.check(rig, 4, step);
        if step % 2 == 1 {
            offload.release();
        }
    }
    assert!(offload.report().peak_weight_bytes <= TIGHT);
}

fn a_thread_that_panics_holds_no_other_up<B: Backend>(rig: &Rig<B>) {
    let offload = (rig.open)(budget(TIGHT));
    let twins = Twins::new(&offload);
    for step in 0..6 {
        // The second model's last clone is dropped while its thread unwinds.
        let threads = [twins.model.clone(), Twins::new(&offload).model]
            .map(|model| thread::spawn(move || stumble(&model, CONFIG.width)));
        twins.check(rig, 4, step);
        assert!(threads.into_iter().all(|thread| thread.join().is_err()));
    }
    let report = offload.report();
    assert!(report.models.len() == 1 && report.peak_weight_bytes <= TIGHT, "{report}");
}

fn threads_run_different_models_in_one_tight_budget<B: Backend>(rig: &Rig<B>) {
    const STEPS: usize = 12;
    let (offload, tolerance) = ((rig.open)(budget(TIGHT_FOR_A_ZOO)), rig.tolerance);
    let (reference, weights) = zoo::<B>(&Default::default());
    let model = offload.load(Zoo::new(&Default::default()), &mut weights.store()).unwrap();
    thread::scope(|scope| {
        for (model, reference) in (0..2).map(|_| (model.clone(), reference.clone())) {
            scope.spawn(move || {
                for step in 0..STEPS {
                    let expected = reference.forward(step).into_data();
                    tolerance.check(&[model.forward(step).into_data()], &[expected], "a zoo");
                }
            });
        }
        for twins in (0..3).map(|_| Twins::new(&offload)) {
            scope.spawn(move || {
                for [found, expected] in (0..STEPS).map(|step| twins.run(4, step)) {
                    tolerance.check(&found, &expected, "a stack");
                }
            });
        }
    });
    let report = offload.report();
    assert!(report.peak_weight_bytes <= TIGHT_FOR_A_ZOO, "{report}");
}

/// Each weight is then brought in by one thread, read by others, and dropped by yet another.
fn clones_run_on_while_the_budget_changes<B: Backend>(rig: &Rig<B>) {
    const STEPS: usize = 24;
    let (offload, tolerance) = ((rig.open)(budget(TIGHT)), rig.tolerance);
    let Twins { model, reference } = Twins::new(&offload);
    let shape = [4, CONFIG.width];
    let expected =
        Vec::from_iter((0..STEPS).map(|it| reference.forward(wave(shape, it)).into_data()));
    thread::scope(|scope| {
        for (turn, model) in (0..4).map(|turn| (turn, model.clone())) {
            let (offload, expected) = (&offload, &expected);
            scope.spawn(move || {
                let run = |step| {
                    if step % 8 == 2 * turn {
                        let bytes = TIGHT * (1 + (step as u64 * 5) % 7);
                        offload.set_weight_budget(MemorySize::bytes(bytes)).unwrap();
                    }
                    model.forward(wave(shape, step)).into_data()
                };
                tolerance.check(&Vec::from_iter((0..STEPS).map(run)), expected, "a clone");
            });
        }
    });
}

/// A pass ends with the next one's copies in flight, and with its own ops still queued.
fn models_and_handles_may_be_dropped_in_any_order<B: Backend>(rig: &Rig<B>) {
    for drops_the_handle_first in [true, false] {
        let offload = (rig.open)(budget(TIGHT));
        let runtime = Arc::downgrade(&offload.runtime.core);
        let Twins { model, reference } = Twins::new(&offload);
        let offload = (!drops_the_handle_first).then_some(offload);
        let outputs: Vec<_> =
            (0..3).map(|step| model.forward(wave([4, CONFIG.width], step))).collect();
        drop(model);
        if let Some(report) = offload.map(|it| it.report()) {
            assert_eq!((report.weight_bytes, report.host_bytes), (0, 0));
        }
        // Its drop has joined the workers.
        assert_eq!(runtime.strong_count(), 0);
        for (step, output) in outputs.into_iter().enumerate() {
            let expected = reference.forward(wave([4, CONFIG.width], step)).into_data();
            rig.tolerance.check(
                &[output.into_data()],
                &[expected],
                "an output that outlives its model",
            );
        }
    }
}
