//! No kernel sees a wrong byte, whatever the program and the schedule.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, TestError, TestRunner};

use super::device::{MIB, Schedule};
use super::host::{Command, Host, op, repeated, step};
use crate::engine::{Engine, GroupId, Streaming};

const MAX_GROUP: u64 = 8;
const WIDEST_OP: usize = 3;

/// What becomes of one pass of a thread's usual order.
#[derive(Clone, Debug)]
enum Pass {
    Usual,
    Skipping(Index),
    Repeating(Index),
    Swapping(Index, Index),
    EndingAt(Index),
    Reversed,
    /// As a router would choose.
    Drawing(Vec<Index>),
    /// Twice over, the ops on the second model loop before the others run.
    Alternating,
    AfterNewBudget(u64),
    AfterVacating,
}

#[derive(Clone, Debug)]
struct Script {
    /// Each op's groups and microseconds.
    order: Vec<(Vec<Index>, u64)>,
    passes: Vec<(Pass, bool)>,
}

#[derive(Clone, Debug)]
struct Case {
    models: Vec<Vec<u64>>,
    /// Of the first group. They start out in the cache.
    slices: Vec<u64>,
    /// The budget beyond what the widest op needs.
    spare: u64,
    streaming: Streaming,
    threads: Vec<Script>,
    schedule: Schedule,
}

fn cases() -> impl Strategy<Value = Case> {
    let pass = prop_oneof![
        8 => Just(Pass::Usual),
        1 => any::<Index>().prop_map(Pass::Skipping),
        1 => any::<Index>().prop_map(Pass::Repeating),
        1 => any::<(Index, Index)>().prop_map(|(a, b)| Pass::Swapping(a, b)),
        1 => any::<Index>().prop_map(Pass::EndingAt),
        1 => Just(Pass::Reversed),
        2 => Just(Pass::Alternating),
        2 => vec(any::<Index>(), 1..40).prop_map(Pass::Drawing),
        1 => (0..40u64).prop_map(Pass::AfterNewBudget),
        1 => Just(Pass::AfterVacating),
    ];
    let operands =
        prop_oneof![6 => vec(any::<Index>(), 1), 1 => vec(any::<Index>(), 2..=WIDEST_OP)];
    let script = (vec((operands, 1..2000u64), 1..24), vec((pass, any::<bool>()), 1..10))
        .prop_map(|(order, passes)| Script { order, passes });
    let delay = || prop_oneof![Just(0), 0..30_000u64].prop_map(Duration::from_micros);
    let schedule = (any::<u64>(), delay(), delay())
        .prop_map(|(seed, kernel_delay, copy_delay)| Schedule { seed, kernel_delay, copy_delay });
    let streaming = prop_oneof![
        8 => Just(Streaming::Overlapped),
        1 => Just(Streaming::Serial),
        1 => Just(Streaming::OnDemand),
    ];
    let models = vec(vec(1..=MAX_GROUP, 1..12), 1..3);
    let slices = prop_oneof![Just(Vec::new()), vec(1..=3u64, 1..16)];
    (models, slices, 0..30u64, streaming, vec(script, 1..4), schedule).prop_map(
        |(models, slices, spare, streaming, threads, schedule)| Case {
            models,
            slices,
            spare,
            streaming,
            threads,
            schedule,
        },
    )
}

impl Case {
    /// Runs the case, on a host that `sabotage` may have robbed of a fence.
    fn run(&self, sabotage: fn(&mut Host)) -> Result<(), TestCaseError> {
        let sizes = [self.models.concat(), self.slices.clone()].concat();
        let operands = |picks: &[Index]| {
            let mut operands: Vec<_> = picks.iter().map(|pick| pick.index(sizes.len())).collect();
            operands.sort_unstable();
            operands.dedup();
            operands
        };
        let ops = self.threads.iter().flat_map(|script| &script.order);
        let widths = ops.map(|(picks, _)| operands(picks).iter().map(|&it| sizes[it]).sum());
        let minimum = widths.chain(sizes.iter().copied()).max().unwrap_or(0);

        let mut host = Host::default();
        host.engine = Engine::new((minimum + self.spare) * MIB, self.streaming);
        host.device.schedule = self.schedule;
        sabotage(&mut host);
        let mut groups: Vec<_> =
            self.models.iter().flat_map(|sizes| host.add_model(sizes)).collect();
        let first = groups[0];
        groups.extend(self.slices.iter().map(|&size| host.add_slice(first, size)));
        let second_model = &groups[self.models[0].len()..groups.len() - self.slices.len()];
        let program = |script: &Script| {
            let usual = script.order.iter().map(|(picks, micros)| Command::Op {
                groups: operands(picks).into_iter().map(|it| groups[it]).collect(),
                takes: Duration::from_micros(*micros),
            });
            let passes = script.passes.iter().flat_map(|(pass, syncs)| {
                let commands = pass.of(usual.clone().collect(), minimum, second_model);
                commands.into_iter().chain(syncs.then_some(Command::Sync))
            });
            passes.collect()
        };
        host.run_together(self.threads.iter().map(program).collect());
        host.drop_model(&groups);

        host.device.audit().map_err(TestCaseError::fail)?;
        prop_assert_eq!(host.over_budget, 0);
        prop_assert_eq!(host.device.allocated, 0);
        Ok(())
    }
}

impl Pass {
    fn of(&self, mut ops: Vec<Command>, min_budget: u64, second_model: &[GroupId]) -> Vec<Command> {
        let count = ops.len();
        match self {
            Self::Usual => {}
            Self::Skipping(at) => drop(ops.remove(at.index(count))),
            Self::Repeating(at) => ops.extend_from_within(at.index(count)..),
            Self::Swapping(a, b) => ops.swap(a.index(count), b.index(count)),
            Self::EndingAt(at) => ops.truncate(at.index(count)),
            Self::Reversed => ops.reverse(),
            Self::Drawing(picks) => ops = picks.iter().map(|it| it.get(&ops).clone()).collect(),
            Self::Alternating => {
                let is_inner = |op: &Command| matches!(op, Command::Op { groups, .. } if second_model.contains(&groups[0]));
                let (inner, outer): (Vec<_>, _) = ops.into_iter().partition(is_inner);
                ops = repeated(&[repeated(&inner, 3), outer].concat(), 2);
            }
            Self::AfterNewBudget(spare) => ops.insert(0, Command::SetBudget(min_budget + spare)),
            Self::AfterVacating => ops.insert(0, Command::EvictAll),
        }
        ops
    }
}

proptest! {
    #[test]
    fn kernels_see_their_own_weights_within_the_budget(case in cases()) {
        case.run(|_| ())?;
    }
}

fn failure_after(sabotage: fn(&mut Host)) -> String {
    let config = Config { max_shrink_iters: 0, failure_persistence: None, ..Config::default() };
    match TestRunner::new(config).run(&cases(), |case| case.run(sabotage)) {
        Err(TestError::Fail(reason, _)) => reason.to_string(),
        other => panic!("the property held without the fence: {other:?}"),
    }
}

#[test]
fn the_property_fails_without_the_release_fence() {
    let failure = failure_after(|host| host.device.ignores_release_fence = true);
    assert!(failure.starts_with("Read"), "{failure}");
}

#[test]
fn the_property_fails_without_the_ready_fence() {
    let failure = failure_after(|host| host.ignores_ready_fence = true);
    assert!(failure.starts_with("Read"), "{failure}");
}

#[test]
fn wrapping_around_never_overwrites_a_live_slot() {
    for (blocks, room) in (1..=12).flat_map(|blocks| (1..=5).map(move |room| (blocks, room))) {
        for micros in [10, 5000] {
            let mut host = Host::new(4 * room);
            let groups = host.add_model(&vec![4; blocks]);
            host.run(repeated(&step(&groups, micros), 3));
            assert_eq!(host.device.audit(), Ok(()), "{blocks} blocks with room for {room}");
            assert_eq!(host.over_budget, 0);
        }
    }
}

#[test]
fn a_tiny_last_group_is_waited_for() {
    let audit = |steps, ignores_ready_fence| {
        let mut host = Host::new(17);
        host.ignores_ready_fence = ignores_ready_fence;
        host.device.schedule.copy_delay = Duration::from_millis(20);
        let groups = host.add_model(&[8, 8, 8, 8, 1]);
        host.run(repeated(&step(&groups, 10), steps));
        host.device.audit()
    };
    for steps in [1, 2, 20] {
        assert_eq!(audit(steps, false), Ok(()));
        assert!(audit(steps, true).is_err());
    }
}

#[test]
fn an_op_wider_than_the_budget_runs_and_is_counted() {
    let mut host = Host::new(10);
    let groups = host.add_model(&[6, 6, 4, 4]);
    let wide = Command::Op { groups: groups[..2].to_vec(), takes: Duration::from_millis(1) };
    let usual: Vec<_> = groups[2..].iter().map(|&group: &GroupId| op(group, 1000)).collect();
    host.run(repeated(&[&[wide], &usual[..], &[Command::Sync]].concat(), 3));

    assert_eq!(host.device.audit(), Ok(()));
    assert_eq!(host.engine.counters().overflows, 3);
    assert_eq!(host.device.peak, 12 * MIB);
    assert!(host.device.allocated <= 10 * MIB);
}
