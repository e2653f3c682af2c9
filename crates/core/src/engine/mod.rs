//! Decides which weights are on the device, and when. It is told which groups an op needs, and
//! answers with [`Action`]s. It has no clock, thread or device of its own.
//!
//! | Part | Holds |
//! |---|---|
//! | `groups` | Each group's size and planned residency |
//! | `memory` | What is on the device, and when that memory may be reused |
//! | `streams` | The order in which each stream uses groups, and its prefetches |
//! | `timing` | How long uses and copies take |
//! | `planner` | Which groups should stay, and when to ask that again |

mod action;
mod groups;
mod memory;
mod planner;
mod streams;
#[cfg(test)]
mod tests;
mod timing;

use std::time::Duration;

pub use action::{Action, BlockId, CopyId, FenceId, GroupId, Location, ModelId, Stream};
pub use groups::GroupSpec;
pub use planner::{Prediction, SearchJob, SearchResult};
pub use timing::Span;

use groups::Groups;
use memory::Memory;
use planner::{Decision, Inputs, Replanner};
use streams::{Observed, Streams};
use timing::Timing;

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Uses that found their group prefetched.
    pub hits: u64,
    /// Uses that had to ask for their group.
    pub misses: u64,
    pub wrong_guesses: u64,
    pub wasted_copies: u64,
    /// Allocations beyond the budget.
    pub overflows: u64,
    pub plans: u64,
}

/// Device locations of the requested groups. They may be read once the copy `ready_after` has
/// finished.
#[derive(Debug)]
pub struct Grant {
    /// One for each requested group, with whether it lies in the window.
    pub locations: Vec<(Location, bool)>,
    pub ready_after: CopyId,
}

/// How copies relate to compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Streaming {
    /// Copies run ahead of their ops, beside the compute.
    #[default]
    Overlapped,
    /// The device cannot do both at once, so only residency saves time.
    Serial,
    /// One op's groups are on the device at a time, whatever the budget.
    OnDemand,
}

#[derive(Default)]
pub struct Engine {
    streaming: Streaming,
    groups: Groups,
    memory: Memory,
    streams: Streams,
    timing: Timing,
    replanner: Replanner,
}

/// What the planner reads. A method would borrow the planner too.
macro_rules! inputs {
    ($engine:expr) => {
        Inputs {
            streaming: $engine.streaming,
            groups: &$engine.groups,
            memory: &$engine.memory,
            timing: &$engine.timing,
        }
    };
}

impl Engine {
    pub fn new(budget: u64, streaming: Streaming) -> Self {
        let memory = Memory::new(budget, streaming == Streaming::OnDemand);
        Self { streaming, memory, ..Self::default() }
    }

    /// Adds a model's groups, given in the order in which it declares them.
    pub fn add_model(&mut self, model: ModelId, specs: &[GroupSpec]) -> Vec<GroupId> {
        self.purge();
        self.replanner.invalidate();
        self.groups.add(model, specs)
    }

    /// The group must not be leased.
    pub fn remove_group(&mut self, group: GroupId) {
        self.memory.remove(group);
        self.groups.remove(group);
        self.replanner.invalidate();
    }

    /// Frees at once what exceeds the new budget, except for what is leased.
    pub fn set_budget(&mut self, budget: u64) {
        self.memory.set_budget(budget);
        self.replanner.invalidate();
        self.purge();
        self.replan_if_invalid();
        self.memory.trim(&[], &self.groups);
    }

    /// Notes that the stream's next op needs these distinct groups. Carry out the actions, and
    /// then call [`review`](Self::review).
    pub fn announce(&mut self, stream: Stream, needed: &[GroupId], now: Duration) {
        self.wake(stream, now);
        self.replanner.note_op(needed, inputs!(self));
        self.replan_if_invalid();
        for &group in needed {
            // With nothing to stream there is nothing to plan, and so no need of exact times.
            let may_probe = self.memory.window_bytes() > 0;
            let Some(observed) = self.streams.advance(stream, group, may_probe, &mut self.groups)
            else {
                continue;
            };
            match observed {
                Observed::Continued => {}
                Observed::Diverged => self.timing.step_began(stream, now),
                Observed::StepEnded => {
                    self.timing.step_ended(stream, now, &mut self.groups);
                    self.replanner.note_step(self.timing.typical_step());
                }
            }
            let looping = self.streams.is_looping(stream).then(|| self.groups[group].model);
            self.replanner.note_use(looping, observed == Observed::StepEnded);
        }
        if self.streams.take_probe_fence(stream) {
            self.memory.fence(stream);
        }
    }

    /// Looks for a better plan if that is due. It can take milliseconds, which is why the fence
    /// that times the last op goes out first.
    pub fn review(&mut self, stream: Stream, now: Duration) {
        let cycle = || self.streams.concurrent_cycles(stream, now, &self.groups);
        if let Some(decision) = self.replanner.review(cycle, inputs!(self)) {
            self.apply(decision);
            self.memory.clear_window();
        }
    }

    /// Whether to put off asking for an announced op's groups, because another stream is about to
    /// copy them in. Ask again after a release, or a little later. The wait ends within one step
    /// of the other stream, or when that goes idle.
    pub fn should_wait_for_other_stream(
        &mut self,
        stream: Stream,
        needed: &[GroupId],
        now: Duration,
    ) -> bool {
        if self.streaming == Streaming::Serial {
            return false;
        }
        self.wake(stream, now);
        self.streams.await_shared_copy(stream, needed, &self.groups, &mut self.memory)
    }

    /// Leases the groups of an announced op, all at once. With `may_wait`, returns nothing when
    /// other leases are in the way: ask again after a [`release`](Self::release).
    pub fn grant(
        &mut self,
        stream: Stream,
        needed: &[GroupId],
        now: Duration,
        may_wait: bool,
    ) -> Option<Grant> {
        self.wake(stream, now);
        self.replan_if_invalid();
        let grant = self.memory.lease(needed, may_wait, &self.groups)?;
        self.streams.leased(stream);

        // A backend queues ops lazily. Unless a fence sends them off, they would sit out the stall.
        let will_stall = grant.ready_after > self.memory.last_finished_copy();
        if will_stall || self.streams.must_fence_for_others(stream) {
            self.memory.fence(stream);
        }
        if self.streaming != Streaming::OnDemand {
            let has_slack = self.replanner.link_has_slack();
            self.streams.prefetch(stream, now, has_slack, &mut self.groups, &mut self.memory);
        }
        Some(grant)
    }

    /// Ends a lease. The op had its weights at `began`.
    ///
    /// By now every read of those weights must be queued on `stream`, and no tensor over them may
    /// be used again: the next fence lets their memory be overwritten.
    pub fn release(&mut self, stream: Stream, groups: &[GroupId], began: Duration, now: Duration) {
        let window_bytes = self.memory.release(stream, groups);
        for &group in groups {
            self.timing.used(stream, group, began, self.memory.last_finished_copy());
        }
        self.streams.released(stream, window_bytes, now);
    }

    /// Frees what an op took beyond the budget, once its lease has ended.
    pub fn trim_to_budget(&mut self) {
        if self.memory.is_over_budget() {
            self.memory.trim(&[], &self.groups);
        }
    }

    /// Takes everything that is not leased off the device.
    pub fn evict_all(&mut self) {
        self.streams.deactivate_all(&mut self.groups);
        self.memory.evict_all();
    }

    /// The stream's thread has ended, so no other need wait for it or leave it room.
    pub fn stream_ended(&mut self, stream: Stream) {
        self.purge();
        if self.streams.end(stream, &mut self.groups) {
            self.memory.fence(stream);
        }
    }

    /// What the calls so far have decided. Take it after each call.
    pub fn take_actions(&mut self, now: Duration) -> Vec<Action> {
        let actions = self.memory.take_actions();
        for action in &actions {
            if let Action::Fence { stream, fence } = *action {
                self.timing.fenced(stream, fence);
                self.streams.fenced(stream, now);
            }
        }
        actions
    }

    /// Returns the uses that ran up to this fence. The device was given the last at `launched`.
    pub fn fence_passed(
        &mut self,
        fence: FenceId,
        launched: Duration,
        at: Duration,
    ) -> Option<Span> {
        self.timing.passed(fence, launched, at, &mut self.groups)
    }

    /// `took` is absent where the copy says nothing about the link.
    pub fn copy_finished(&mut self, copy: CopyId, bytes: u64, took: Option<Duration>) {
        self.memory.copy_finished(copy);
        if let Some(took) = took {
            self.timing.copied(bytes, took);
        }
    }

    /// This copy has to pin its host memory first.
    pub fn expect_pinning(&mut self, copy: CopyId) {
        self.timing.expect_pinning(copy);
    }

    /// Some copies will wait for a disk, which any device can overlap with its compute.
    pub fn expect_slow_reads(&mut self) {
        if self.streaming == Streaming::Serial {
            self.streaming = Streaming::Overlapped;
        }
    }

    /// A search for a plan that is too long to run between two ops. Run it on another thread,
    /// and pass its result to [`search_finished`](Self::search_finished).
    pub fn take_search_job(&mut self) -> Option<SearchJob> {
        self.replanner.take_search_job()
    }

    /// The end of the next step weighs the result against the timings of that moment.
    pub fn search_finished(&mut self, result: SearchResult) {
        self.replanner.search_finished(result);
    }

    /// The present plan against the latest cycle, once one has been timed.
    pub fn prediction(&mut self) -> Option<Prediction> {
        self.purge();
        self.replan_if_invalid();
        self.replanner.prediction(inputs!(self))
    }

    /// Whether the group is on the device, or is planned to stay there.
    pub fn is_on_device_or_resident(&mut self, group: GroupId) -> bool {
        self.purge();
        self.replan_if_invalid();
        self.groups[group].resident || self.memory.contains(group)
    }

    pub fn is_resident(&self, group: GroupId) -> bool {
        self.groups[group].resident
    }

    pub fn is_in_cycle(&self, group: GroupId) -> bool {
        self.groups[group].is_in_cycle
    }

    pub fn has_leases(&self) -> bool {
        self.memory.has_leases()
    }

    pub fn streaming(&self) -> Streaming {
        self.streaming
    }

    pub fn budget(&self) -> u64 {
        self.memory.budget()
    }

    /// The least memory that lets copies overlap compute.
    pub fn least_streaming_budget(&self) -> u64 {
        self.groups.least_streaming_budget()
    }

    pub fn window_bytes(&self) -> u64 {
        self.memory.window_bytes()
    }

    pub fn counters(&self) -> Counters {
        let (wrong_guesses, plans) = (self.streams.wrong_guesses(), self.replanner.plans());
        Counters { wrong_guesses, plans, ..self.memory.counters() }
    }

    pub fn measured_step(&self) -> Option<Duration> {
        self.timing.typical_step()
    }

    pub fn measured_link_speed(&self) -> Option<f64> {
        self.timing.measured_link_speed()
    }

    /// Puts a plan in force for good, so that a test can time it.
    #[cfg(test)]
    fn impose_plan(&mut self, members: &[GroupId], resident: Vec<bool>, window: u64) {
        let decision = self.replanner.impose(members, resident, window, &self.groups);
        self.apply(decision);
    }

    fn replan_if_invalid(&mut self) {
        if let Some(decision) = self.replanner.replan_if_invalid(inputs!(self)) {
            self.apply(decision);
        }
    }

    /// Memory follows a new plan as ops need it.
    fn apply(&mut self, decision: Decision) {
        let window_bytes = decision.assign(&mut self.groups, self.memory.budget(), self.streaming);
        self.memory.follow_plan(window_bytes, &self.groups);
        self.streams.cancel_prefetches(&mut self.groups);
        tracing::debug!(budget = self.budget(), window = window_bytes, "new residency plan");
    }

    fn wake(&mut self, stream: Stream, now: Duration) {
        self.purge();
        if let Some(forgotten) = self.streams.wake(stream, now, &mut self.groups) {
            self.timing.forget_stream(forgotten);
            // Resident groups would otherwise list every thread that ever read them.
            self.memory.fence(forgotten);
        }
    }

    /// Takes removed groups out of every history. Dropping a model removes its groups one by one,
    /// so this waits for the next call that needs it.
    fn purge(&mut self) {
        if self.groups.has_unpurged_removals() {
            self.streams.purge(&mut self.groups);
            self.groups.purge();
            self.timing.forget_spans();
            self.replanner.purge(&self.groups);
        }
    }
}
