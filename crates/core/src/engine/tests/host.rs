//! Threads that run programs through the engine, as the runtime would.

use std::collections::VecDeque;
use std::time::Duration;

use super::device::{Device, Kernel, MIB};
use crate::engine::{
    Action, Engine, Family, Grant, GroupId, GroupSpec, ModelId, Stream, Streaming,
};

const POLL: Duration = Duration::from_micros(500);
const LAUNCH_TIME: Duration = Duration::from_micros(5);

#[derive(Clone, Debug)]
pub enum Command {
    Op {
        groups: Vec<GroupId>,
        takes: Duration,
    },
    /// Waits for the stream's ops, which ends a step.
    Sync,
    SetBudget(u64),
    EvictAll,
}

pub fn op(group: GroupId, micros: u64) -> Command {
    Command::Op { groups: vec![group], takes: Duration::from_micros(micros) }
}

/// One use of each group, then a sync.
pub fn step(groups: &[GroupId], micros: u64) -> Vec<Command> {
    groups.iter().map(|&group| op(group, micros)).chain([Command::Sync]).collect()
}

pub fn repeated(step: &[Command], times: usize) -> Vec<Command> {
    (0..times).flat_map(|_| step).cloned().collect()
}

enum Phase {
    Free,
    /// Announced, and waiting for another thread to come by.
    WaitingForStream,
    /// Refused until some lease ends. No other thread may ask meanwhile.
    Waiting,
    Holding(Grant),
}

struct Thread {
    stream: Stream,
    program: VecDeque<Command>,
    phase: Phase,
    wakes: Duration,
    step_began: Duration,
    steps: Vec<Duration>,
}

#[derive(Default)]
pub struct Host {
    pub engine: Engine,
    pub device: Device,
    pub ignores_ready_fence: bool,
    pub time_between_ops: Duration,
    /// Allocations that took the device above the budget of the moment.
    pub over_budget: u64,
    pub fences: u64,
    pub now: Duration,
    models: u64,
}

impl Host {
    /// Sizes here are in MiB.
    pub fn new(budget: u64) -> Self {
        Self { engine: Engine::new(budget * MIB, Streaming::Overlapped), ..Self::default() }
    }

    pub fn add_model(&mut self, sizes: &[u64]) -> Vec<GroupId> {
        self.add_families(sizes.iter().map(|&size| (size, Some(Family::List(0)))))
    }

    pub fn add_families(
        &mut self,
        groups: impl Iterator<Item = (u64, Option<Family>)>,
    ) -> Vec<GroupId> {
        let specs: Vec<_> = groups
            .map(|(size, family)| GroupSpec { bytes: size * MIB, family, ..GroupSpec::default() })
            .collect();
        self.models += 1;
        let groups = self.engine.add_model(ModelId(self.models), &specs);
        self.device.sizes.extend(groups.iter().copied().zip(specs.iter().map(|spec| spec.bytes)));
        groups
    }

    pub fn add_slice(&mut self, whole: GroupId, size: u64) -> GroupId {
        let slice = self.engine.add_slice(whole, size * MIB);
        self.device.sizes.insert(slice, size * MIB);
        slice
    }

    pub fn drop_model(&mut self, groups: &[GroupId]) {
        groups.iter().for_each(|&group| self.engine.remove_group(group));
        self.carry_out();
    }

    /// Returns the time of each step.
    pub fn run(&mut self, program: Vec<Command>) -> Vec<Duration> {
        self.run_together(vec![program]).remove(0)
    }

    /// The mean of some steps, after enough of them for the plan to settle.
    pub fn settled_step(&mut self, step: &[Command]) -> f64 {
        self.run(repeated(step, 12));
        self.run(repeated(step, 12)).iter().sum::<Duration>().as_secs_f64() / 12.0
    }

    pub fn run_together(&mut self, programs: Vec<Vec<Command>>) -> Vec<Vec<Duration>> {
        let start = |(stream, program): (_, Vec<_>)| Thread {
            stream: Stream(stream),
            program: program.into(),
            phase: Phase::Free,
            wakes: self.now,
            step_began: self.now,
            steps: Vec::new(),
        };
        let mut threads: Vec<_> = (0..).zip(programs).map(start).collect();
        while threads.iter().any(|thread| !thread.program.is_empty()) {
            let someone_waits = threads.iter().any(|it| matches!(it.phase, Phase::Waiting));
            let can_run = |thread: &&mut Thread| match thread.phase {
                Phase::Free | Phase::WaitingForStream => {
                    !someone_waits && !thread.program.is_empty()
                }
                Phase::Waiting => false,
                Phase::Holding(_) => true,
            };
            let thread = threads.iter_mut().filter(can_run).min_by_key(|thread| thread.wakes);
            let thread = thread.expect("a deadlock");
            self.now = self.now.max(thread.wakes);
            self.advance(thread);
            if let Some(waiting) = threads.iter_mut().find(|it| matches!(it.phase, Phase::Waiting))
            {
                self.advance(waiting);
            }
        }
        for thread in &threads {
            self.now = self.now.max(self.device.drain(thread.stream, self.now));
        }
        threads.into_iter().map(|thread| thread.steps).collect()
    }

    fn advance(&mut self, thread: &mut Thread) {
        self.device.report(&mut self.engine, self.now);
        let stream = thread.stream;
        match (thread.program[0].clone(), std::mem::replace(&mut thread.phase, Phase::Free)) {
            (Command::Op { groups, takes }, Phase::Holding(grant)) => {
                let reads =
                    groups.iter().copied().zip(grant.locations.iter().map(|it| it.0)).collect();
                self.device.launch(stream, Kernel { reads, takes }, self.now);
                self.engine.release(stream, &groups, self.now, self.now + LAUNCH_TIME);
                self.engine.trim_to_budget();
                thread.wakes = self.now + LAUNCH_TIME + self.time_between_ops;
            }
            (Command::Op { groups, .. }, phase) => {
                if matches!(phase, Phase::Free) {
                    self.engine.announce(stream, &groups, self.now);
                    self.carry_out();
                    self.engine.review(stream, self.now);
                }
                if !matches!(phase, Phase::Waiting)
                    && self.engine.should_wait_for_other_stream(stream, &groups, self.now)
                {
                    (thread.phase, thread.wakes) = (Phase::WaitingForStream, self.now + POLL);
                    return self.carry_out();
                }
                let grant = self.engine.grant(stream, &groups, self.now, true);
                self.carry_out();
                let awaited = grant.as_ref().filter(|_| !self.ignores_ready_fence);
                thread.wakes = awaited.map_or(self.now, |it| self.device.ends(it.ready_after));
                thread.phase = grant.map_or(Phase::Waiting, Phase::Holding);
                return;
            }
            (Command::Sync, _) => {
                thread.wakes = self.device.drain(stream, self.now);
                thread.steps.push(thread.wakes - thread.step_began);
                thread.step_began = thread.wakes;
            }
            (Command::SetBudget(budget), _) => self.engine.set_budget(budget * MIB),
            (Command::EvictAll, _) => self.engine.evict_all(),
        }
        self.carry_out();
        thread.program.pop_front();
    }

    fn carry_out(&mut self) {
        for action in self.engine.take_actions(self.now) {
            let before = self.device.allocated;
            self.fences += u64::from(matches!(action, Action::Fence { .. }));
            self.now = self.device.carry_out(action, self.now);
            self.over_budget +=
                u64::from(self.device.allocated > before.max(self.engine.memory().budget()));
        }
    }
}
