//! The planner's choices, timed on the simulated device.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

use super::device::{LINK_SPEED, MIB};
use super::host::{Command, Host, op, repeated, step};

fn floor(compute_micros: u64, bytes: u64, budget: u64) -> f64 {
    (compute_micros as f64 * 1e-6).max((bytes.saturating_sub(budget) * MIB) as f64 / LINK_SPEED)
}

#[derive(Clone, Debug)]
struct Case {
    sizes: Vec<u64>,
    /// Each use's group and microseconds.
    uses: Vec<(usize, u64)>,
    budget: u64,
}

/// Unequal sizes, compute that has little to do with them, and some groups used twice.
fn small_cases() -> impl Strategy<Value = Case> {
    let micros = || prop_oneof![20..100u64, 100..4000u64, 100..15_000u64];
    let reuses = vec((any::<Index>(), any::<Index>(), micros()), 0..3);
    (vec((1..=32u64, micros()), 3..=7), reuses, any::<Index>()).prop_map(
        |(groups, reuses, budget)| {
            let (sizes, micros): (Vec<_>, Vec<_>) = groups.into_iter().unzip();
            let mut uses: Vec<_> = micros.into_iter().enumerate().collect();
            for (group, at, micros) in reuses {
                uses.insert(at.index(uses.len()), (group.index(sizes.len()), micros));
            }
            let (largest, all) =
                (sizes.iter().copied().max().unwrap_or(0), sizes.iter().sum::<u64>());
            Case { budget: largest + budget.index((all - largest) as usize) as u64, sizes, uses }
        },
    )
}

impl Case {
    /// The settled step under the engine's own plan, or with the groups of a bit mask resident.
    fn step_time(&self, resident: Option<usize>) -> Option<f64> {
        let mut host = Host::new(self.budget);
        let groups = host.add_model(&self.sizes);
        if let Some(mask) = resident {
            let resident: Vec<_> = (0..groups.len()).map(|it| mask >> it & 1 == 1).collect();
            let sizes = |wanted| self.sizes.iter().zip(&resident).filter(move |it| *it.1 == wanted);
            let window = self.budget.checked_sub(sizes(true).map(|it| it.0).sum())?;
            sizes(false).all(|(&size, _)| size <= window).then_some(())?;
            host.engine.impose_plan(&groups, resident, window * MIB);
        }
        let ops = self.uses.iter().map(|&(group, micros)| op(groups[group], micros));
        let seconds = host.settled_step(&ops.chain([Command::Sync]).collect::<Vec<_>>());
        assert!(host.device.peak <= self.budget * MIB, "{self:?}");
        Some(seconds)
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

    #[test]
    fn the_plan_is_within_five_percent_of_an_exhaustive_search(case in small_cases()) {
        let every_plan = (0..1 << case.sizes.len()).filter_map(|mask| case.step_time(Some(mask)));
        let best = every_plan.fold(f64::INFINITY, f64::min);
        let sparse = case.step_time(None).unwrap_or(f64::INFINITY);
        prop_assert!(sparse <= 1.05 * best, "{} against {}", sparse, best);
    }
}

#[test]
fn a_model_that_fits_is_copied_once() {
    let mut host = Host::new(20);
    let groups = host.add_model(&[4, 8, 2, 6]);
    host.run(repeated(&step(&groups, 100), 10));
    assert_eq!(host.device.copied_bytes, 20 * MIB);
}

#[test]
fn every_budget_runs_near_its_floor_as_predicted() {
    let mut host = Host::new(14);
    // Ops that start on an idle device look far slower than they are.
    host.device.launch_latency = Duration::from_micros(400);
    let step = step(&host.add_model(&[14; 48]), 500);
    for percent in [10, 25, 50, 75, 100] {
        let budget = 48 * 14 * percent / 100 - u64::from(percent < 100);
        host.run(vec![Command::SetBudget(budget)]);
        let seconds = host.settled_step(&step);
        let ratio = seconds / floor(48 * 500, 48 * 14, budget);
        assert!(ratio < 1.15, "{ratio} of the floor at {percent}%");

        let predicted = host.engine.prediction().expect("steps were timed").step().as_secs_f64();
        assert!((predicted / seconds - 1.0).abs() < 0.05, "{predicted} for {seconds}");
    }
}

#[test]
fn pauses_between_steps_are_not_predicted_as_compute() {
    let mut host = Host::new(200);
    let step = step(&host.add_model(&[14; 48]), 500);
    let seconds = host.settled_step(&step);
    for steps in [2, 1, 2, 1, 1] {
        host.now += Duration::from_millis(300);
        host.run(repeated(&step, steps));
    }
    let predicted = host.engine.prediction().expect("steps were timed").step().as_secs_f64();
    assert!((predicted / seconds - 1.0).abs() < 0.05, "{predicted} for {seconds}");
}

#[test]
fn a_stretch_with_many_bytes_and_little_compute_is_hidden() {
    let mut host = Host::new(200);
    let groups = host.add_model(&[16; 30]);
    let micros = |index| if (10..20).contains(&index) { 50 } else { 2500 };
    let ops = groups.iter().enumerate().map(|(index, &group)| op(group, micros(index)));
    let seconds = host.settled_step(&ops.chain([Command::Sync]).collect::<Vec<_>>());
    assert!(seconds < 1.03 * floor(20 * 2500 + 10 * 50, 480, 200), "{seconds}");
}

#[test]
fn slow_first_steps_do_not_hide_the_stretch_that_starves() {
    // The first half keeps up only with most of the budget, but seems to need none of it while
    // pinning slows its launches.
    let mut host = Host::new(4800);
    let groups = host.add_model(&[[64].repeat(190), [54].repeat(190)].concat());
    let step_with = |first_half| {
        let micros = |index| if index < 190 { first_half } else { 8000 };
        let ops = groups.iter().enumerate().map(|(index, &group)| op(group, micros(index)));
        ops.chain([Command::Sync]).collect::<Vec<_>>()
    };
    host.run(repeated(&step_with(6000), 2));
    let seconds = host.run(repeated(&step_with(4000), 3))[2].as_secs_f64();
    assert!(seconds < 1.06 * 190.0 * 12e-3, "{seconds}");
}

#[test]
fn a_shift_of_work_within_the_step_gets_a_new_plan() {
    let mut host = Host::new(320);
    let groups = host.add_model(&[8; 120]);
    let step_with_work_in = |half| {
        let ops =
            (0..120).map(|index| op(groups[index], if index / 60 == half { 1200 } else { 20 }));
        ops.chain([Command::Sync]).collect::<Vec<_>>()
    };
    host.run(repeated(&step_with_work_in(0), 3));
    let under_the_old_plan = host.run(repeated(&step_with_work_in(1), 2))[1].as_secs_f64();
    assert!(host.settled_step(&step_with_work_in(1)) < 0.9 * under_the_old_plan);
    assert_eq!(host.device.audit(), Ok(()));
}

#[test]
fn with_time_to_spare_the_window_lets_the_host_run_ahead() {
    let mut host = Host::new(600);
    let step = step(&host.add_model(&[16; 60]), 2000);
    let seconds = host.settled_step(&step);
    let streamed = 60 * 16 * MIB - (600 * MIB - host.engine.memory().window_bytes());
    let lead = seconds * host.engine.memory().window_bytes() as f64 / streamed as f64;
    assert!(lead > 0.02 && seconds < 1.01 * 0.12, "{lead} of {seconds}");
}

#[test]
fn a_host_that_barely_keeps_up_makes_few_fences() {
    let mut host = Host::new(1000);
    host.time_between_ops = Duration::from_micros(995);
    let step = step(&host.add_model(&[8; 400]), 1000);
    host.settled_step(&step);
    let (before, copied) = (host.device.fence_count(), host.device.copied_bytes);
    let seconds = host.run(step)[0].as_secs_f64();
    let fences = host.device.fence_count() - before;
    let copies = ((host.device.copied_bytes - copied) / (8 * MIB)) as usize;
    assert!(3 * fences < 2 * copies, "{fences} fences for {copies} copies");
    assert!(seconds < 1.01 * 0.4, "{seconds}");
}

#[test]
fn noisy_timings_do_not_make_plans_oscillate() {
    let mut host = Host::new(150);
    host.device.schedule.kernel_delay = Duration::from_micros(600);
    host.device.schedule.copy_delay = Duration::from_micros(300);
    let step = step(&host.add_model(&[4, 16, 8, 12].repeat(8)), 300);
    host.run(repeated(&step, 20));
    let settled = host.engine.counters().plans;
    host.run(repeated(&step, 1000));
    assert_eq!(host.engine.counters().plans, settled);
}

#[test]
fn the_looping_model_of_a_pipeline_gets_the_residency() {
    let mut lone_host = Host::new(400);
    lone_host.device.launch_latency = Duration::from_micros(400);
    let lone_step = step(&lone_host.add_model(&[16; 48]), 500);
    let alone = lone_host.settled_step(&lone_step);

    let mut host = Host::new(400);
    host.device.launch_latency = lone_host.device.launch_latency;
    host.device.pinning = Duration::from_millis(4);
    let [encoder, denoiser, decoder] = [20, 48, 10].map(|count| host.add_model(&vec![16; count]));
    for run in 0..3 {
        host.run(step(&encoder, 500));
        let steps = host.run(repeated(&step(&denoiser, 500), 20));
        let slowest = steps[2..].iter().max().expect("there are steps").as_secs_f64();
        assert!(slowest < 1.05 * alone, "run {run}: {steps:?} against {alone}");
        host.run(step(&decoder, 500));
        assert!(
            !encoder.iter().chain(&decoder).any(|&group| host.engine.groups()[group].is_resident())
        );
    }
    assert_eq!(host.over_budget, 0);
    assert_eq!(host.device.audit(), Ok(()));
}

#[test]
fn a_long_run_whose_work_changes_is_planned_for_again_within_a_few_steps() {
    let mut host = Host::new(6 * 14 - 1);
    host.device.launch_latency = Duration::from_micros(200);
    let groups = host.add_model(&[14; 48]);
    host.run(repeated(&step(&groups, 100), 130));
    // Compute now takes a little longer than the link, and so needs a deeper window.
    let ops = groups.iter().zip([1200, 1900].repeat(24)).map(|(&group, micros)| op(group, micros));
    let steps = host.run(repeated(&Vec::from_iter(ops.chain([Command::Sync])), 10));
    assert!(steps[9].as_secs_f64() < 1.03 * floor(48 * 1550, 48 * 14, 6 * 14 - 1), "{steps:?}");
}
