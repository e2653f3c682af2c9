//! What moves, and when.

use super::device::{LINK_SPEED, MIB};
use super::host::{Command, Host, repeated, step};
use crate::engine::{Engine, Streaming};

#[test]
fn prefetch_runs_on_through_the_end_of_a_step() {
    let mut host = Host::new(24);
    let step = step(&host.add_model(&[8; 12]), 2000);
    host.run(repeated(&step, 8));
    let before = host.engine.counters();
    let seconds = host.settled_step(&step);

    assert_eq!(host.engine.counters().misses, before.misses);
    assert!(seconds < 1.02 * 12.0 * 2e-3, "{seconds}");
}

#[test]
fn each_streamed_group_moves_once_a_step() {
    let mut host = Host::new(40);
    let groups = host.add_model(&[4, 8, 2, 6].repeat(5));
    let step = step(&groups, 300);
    host.run(repeated(&step, 20));
    let (before, wasted) = (host.device.copied_bytes, host.engine.counters().wasted_copies);
    host.run(repeated(&step, 100));

    let streamed = groups.iter().filter(|&&group| !host.engine.groups()[group].is_resident());
    let planned: u64 = streamed.map(|group| host.device.sizes[group]).sum();
    // The window may be a little further ahead at one end of the count than at the other.
    let moved = host.device.copied_bytes - before;
    assert!(
        moved.abs_diff(100 * planned) <= host.engine.memory().window_bytes(),
        "{moved} for {planned}"
    );
    assert_eq!(host.engine.counters().wasted_copies, wasted);
}

#[test]
fn a_changed_order_costs_counted_misses_until_it_is_learned() {
    let mut host = Host::new(12);
    let mut groups = host.add_model(&[4; 12]);
    host.run(repeated(&step(&groups, 1000), 8));
    let before = host.engine.counters();

    groups.reverse();
    host.run(repeated(&step(&groups, 1000), 8));
    let learned = host.engine.counters();
    assert!(learned.misses > before.misses && learned.wrong_guesses > before.wrong_guesses);

    host.run(repeated(&step(&groups, 1000), 8));
    assert_eq!(host.engine.counters().misses, learned.misses);
    assert_eq!(host.device.audit(), Ok(()));
}

#[test]
fn without_prefetch_one_group_is_on_the_device() {
    let mut host = Host::default();
    host.engine = Engine::new(1000 * MIB, Streaming::OnDemand);
    let groups = host.add_model(&[5, 8, 6, 7]);
    host.run(repeated(&step(&groups, 1000), 4));

    assert_eq!(host.device.peak, 8 * MIB);
    assert_eq!(host.engine.counters().hits, 0);
}

#[test]
fn memory_is_flat_over_a_thousand_steps_and_returns_with_the_model() {
    let mut host = Host::new(30);
    let first = host.add_model(&[4, 8, 2, 6].repeat(3));
    host.run(repeated(&step(&first, 500), 20));
    let settled = (host.device.allocated, host.device.allocations);
    host.run(repeated(&step(&first, 500), 1000));
    assert_eq!((host.device.allocated, host.device.allocations), settled);

    host.drop_model(&first);
    assert_eq!(host.device.allocated, 0);
    let second = host.add_model(&[10; 3]);
    host.run(repeated(&step(&second, 500), 2));
    assert!(second.iter().all(|&group| host.engine.groups()[group].is_resident()));
    assert_eq!(host.over_budget, 0);
}

#[test]
fn lowering_the_budget_frees_memory_at_once() {
    let mut host = Host::new(64);
    let groups = host.add_model(&[4; 16]);
    host.run(repeated(&step(&groups, 500), 3));
    assert_eq!(host.device.allocated, 64 * MIB);

    host.run(vec![Command::SetBudget(20)]);
    assert!(host.device.allocated <= 20 * MIB);
    host.run(vec![Command::EvictAll]);
    assert_eq!(host.device.allocated, 0);
}

#[test]
fn four_threads_on_one_model_share_its_copies() {
    let sizes = [&[32, 8, 8, 32, 112, 112, 112].repeat(8)[..], &[250]].concat();
    for seed in 0..4 {
        let mut host = Host::new(1000);
        let groups = host.add_model(&sizes);
        let alone = host.settled_step(&step(&groups, 100));
        assert!(alone > 2000.0 * MIB as f64 / LINK_SPEED, "the link should limit this run");

        // Each thread joins at another point of the step.
        let program = |thread: usize| {
            let lead_in = step(&groups[(seed + 1) * thread * 5 % groups.len()..], 100);
            [lead_in, repeated(&step(&groups, 100), 8)].concat()
        };
        let steps = host.run_together((0..4).map(program).collect());
        let slowest =
            steps.iter().map(|steps| steps[1..].iter().sum::<std::time::Duration>()).max();
        let each = slowest.unwrap_or_default().as_secs_f64() / 32.0;
        assert!(each <= alone / 3.0, "{each} s a step together, {alone} s alone");
        assert_eq!(host.device.audit(), Ok(()));
    }
}
