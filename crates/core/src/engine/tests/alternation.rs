//! A small model that loops between the passes of a large one.

use std::time::Duration;

use super::device::{LINK_SPEED, MIB};
use super::host::{Command, Host, repeated, step};
use crate::engine::GroupId;

const LOOPS: [usize; 12] = [3, 7, 2, 5, 12, 1, 4, 4, 9, 2, 6, 3];
const DRAFT_MICROS: u64 = 200;

struct Pair {
    host: Host,
    /// Of 100 MiB.
    draft: Vec<GroupId>,
    /// Of 1000 MiB.
    large: Vec<GroupId>,
}

impl Pair {
    fn new(budget: u64) -> Self {
        let mut host = Host::new(budget);
        let large = host.add_model(&[&[8, 4, 4, 16, 16].repeat(20)[..], &[40]].concat());
        let draft = host.add_model(&[&[1, 2].repeat(30)[..], &[10]].concat());
        Self { host, draft, large }
    }

    /// The seconds that all of `LOOPS` take.
    fn turns(&mut self) -> f64 {
        let turn = |&loops: &usize| {
            [repeated(&step(&self.draft, DRAFT_MICROS), loops), step(&self.large, 100)].concat()
        };
        let steps = self.host.run(LOOPS.iter().flat_map(turn).collect());
        steps.iter().sum::<Duration>().as_secs_f64()
    }

    fn draft_is_resident(&self) -> bool {
        self.draft.iter().all(|&group| self.host.engine.groups()[group].is_resident())
    }
}

fn link_seconds(mebibytes: usize) -> f64 {
    mebibytes as f64 * MIB as f64 / LINK_SPEED
}

#[test]
fn a_draft_that_fits_stays_and_the_large_model_is_planned_in_the_rest() {
    for budget in [150, 400, 900] {
        let mut pair = Pair::new(budget);
        pair.turns();
        let before = (pair.host.engine.counters().plans, pair.host.device.allocations);
        let seconds = pair.turns();

        let drafting =
            (LOOPS.iter().sum::<usize>() * pair.draft.len()) as f64 * DRAFT_MICROS as f64 * 1e-6;
        let floor = drafting + link_seconds(LOOPS.len() * (1100 - budget as usize));
        assert!(seconds < 1.05 * floor, "{seconds} for {floor} in {budget} MiB");
        assert!(pair.draft_is_resident());
        assert_eq!((pair.host.engine.counters().plans, pair.host.device.allocations), before);
        assert_eq!((pair.host.over_budget, pair.host.device.audit()), (0, Ok(())));
    }
}

#[test]
fn a_draft_that_does_not_fit_gets_the_residency_and_leaves_a_window() {
    for budget in [80, 120] {
        let mut pair = Pair::new(budget);
        pair.turns();
        let before = pair.host.device.allocations;
        let seconds = pair.turns();

        let streamed = 100 + 40 - budget as usize;
        let loop_seconds =
            link_seconds(streamed).max(pair.draft.len() as f64 * DRAFT_MICROS as f64 * 1e-6);
        let floor =
            LOOPS.iter().sum::<usize>() as f64 * loop_seconds + link_seconds(LOOPS.len() * 1000);
        assert!(seconds < 1.1 * floor, "{seconds} for {floor} in {budget} MiB");
        assert_eq!(pair.host.device.allocations, before);
        assert_eq!((pair.host.over_budget, pair.host.device.audit()), (0, Ok(())));
    }
}

#[test]
fn a_draft_gives_its_memory_back_when_it_rests_is_dropped_or_no_longer_fits() {
    let changes: [fn(&mut Pair); 3] = [
        |_| {},
        |pair| pair.host.drop_model(&pair.draft),
        |pair| {
            pair.host.run(vec![Command::SetBudget(60)]);
            assert!(pair.host.device.allocated <= 60 * MIB);
            pair.turns();
            pair.host.run(vec![Command::SetBudget(400)]);
        },
    ];
    for change in changes {
        let mut pair = Pair::new(400);
        pair.turns();
        change(&mut pair);
        let seconds = pair.host.settled_step(&step(&pair.large, 100));
        assert!(seconds < 1.1 * link_seconds(600), "{seconds}");
        assert_eq!((pair.host.over_budget, pair.host.device.audit()), (0, Ok(())));
    }
}

#[test]
fn a_draft_that_is_only_tried_now_and_then_does_not_keep_the_memory() {
    for (loops, turns) in [(1, 3), (3, 1), (3, 3)] {
        let mut pair = Pair::new(400);
        let large = step(&pair.large, 100);
        let turn = [repeated(&step(&pair.draft, DRAFT_MICROS), loops), large.clone()].concat();
        for rests in [20, 12, 16] {
            pair.host.run(repeated(&turn, turns));
            pair.host.run(repeated(&large, 8));
            let before = pair.host.device.copied_bytes;
            pair.host.run(repeated(&large, rests - 8));
            let copied = (pair.host.device.copied_bytes - before) / MIB / (rests as u64 - 8);
            assert!(copied < 650, "{copied} MiB a step after {turns} turns of {loops} loops");
        }
    }
}
