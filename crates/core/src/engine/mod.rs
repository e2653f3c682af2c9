//! Decides which weights are on the device, and when. It is told which groups an op needs, and
//! answers with [`Action`]s. It has no clock, thread or device of its own.
//!
//! | Part | Holds |
//! |---|---|
//! | `groups` | Each group's size and planned residency |
//! | `families` | Which groups are *sparse*: used or not as the data decides, like experts |
//! | `alternation` | Whether a small model loops between the passes of a larger one |
//! | `memory` | What is on the device, the cache of sparse groups, and when memory may be reused |
//! | `streams` | The order in which each stream uses groups, and its prefetches |
//! | `timing` | How long uses and copies take |
//! | `traffic` | How many bytes a step copies |
//! | `planner` | Which groups should stay, and when to ask that again |

mod action;
mod alternation;
mod families;
mod groups;
mod memory;
mod planner;
mod streams;
#[cfg(test)]
mod tests;
mod timing;
mod traffic;

use std::time::Duration;

pub use action::{Action, BlockId, CopyId, FenceId, GroupId, Location, ModelId, Stream};
pub use families::Family;
pub use groups::{GroupSpec, Kind};
pub use memory::{CacheSummary, Counters, Ranking};
pub use planner::Prediction;
pub use timing::Span;

use alternation::Alternation;
use families::Families;
use groups::{Groups, Residency};
use memory::Memory;
use planner::{Decision, Inputs, Replanner};
use streams::{Observed, Streams};
use timing::Timing;
use traffic::Traffic;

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
    families: Families,
    alternation: Alternation,
    memory: Memory,
    streams: Streams,
    timing: Timing,
    traffic: Traffic,
    replanner: Replanner,
    /// Whether the budget holds every group whole.
    everything_fits: bool,
}

/// The parts that the planner reads. It is a macro because a method would borrow the planner too.
macro_rules! inputs {
    ($engine:expr) => {
        Inputs {
            streaming: $engine.streaming,
            groups: &$engine.groups,
            memory: &$engine.memory,
            timing: &$engine.timing,
            alternation: &$engine.alternation,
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
        self.add_groups(model, specs)
    }

    /// Adds a slice of a group. It is cached until its family's order is seen to repeat.
    pub fn add_slice(&mut self, whole: GroupId, bytes: u64) -> GroupId {
        self.purge();
        let is_cached = self.streaming != Streaming::OnDemand;
        let family = self.groups[whole].family.filter(|_| is_cached).map(Family::of_slices);
        let spec = GroupSpec { bytes, kind: Kind::Slice, family, ..GroupSpec::default() };
        self.replanner.note_slice(bytes);
        self.add_groups(self.groups[whole].model, &[spec])[0]
    }

    /// Adds the tiles of a group, in the order in which a matmul uses them.
    pub fn add_tiles(&mut self, whole: GroupId, sizes: &[u64]) -> Vec<GroupId> {
        self.groups[whole].note_whole_use();
        let spec = |&bytes| GroupSpec { bytes, kind: Kind::Tile, ..GroupSpec::default() };
        let tiles =
            self.add_model(self.groups[whole].model, &Vec::from_iter(sizes.iter().map(spec)));
        // The last tile has no known successor: the first tile may not be needed again for a long
        // time.
        tiles.last().into_iter().for_each(|&last| self.groups[last].successor = None);
        tiles
    }

    /// An op takes a slice of the group, which is then no longer expected to be needed whole.
    pub fn note_sliced(&mut self, group: GroupId) {
        if !self.groups[group].was_sliced() {
            self.groups[group].note_sliced_use();
            self.groups.request_purge();
            self.replanner.invalidate_after_lap();
        }
    }

    /// Call [`set_budget`](Self::set_budget) afterwards.
    pub fn set_oversized(&mut self, group: GroupId, is_oversized: bool) {
        if !std::mem::replace(&mut self.groups[group].is_oversized, is_oversized) && is_oversized {
            self.memory.evict_unless_leased(group);
        }
    }

    /// Call [`set_budget`](Self::set_budget) afterwards.
    pub fn set_banked(&mut self, is_banked: impl Fn(GroupId) -> bool) {
        for group in Vec::from_iter(self.groups.ids()) {
            let is_banked = is_banked(group);
            if !std::mem::replace(&mut self.groups[group].is_banked, is_banked) && is_banked {
                self.memory.evict_unless_leased(group);
            }
        }
    }

    /// The group must not be leased.
    pub fn remove_group(&mut self, group: GroupId) {
        self.memory.remove(group);
        self.families.remove(group, &self.groups);
        self.groups.remove(group);
        self.replanner.note_removal();
    }

    /// Frees at once what exceeds the new budget, except for what is leased.
    pub fn set_budget(&mut self, budget: u64) {
        self.memory.set_budget(budget);
        self.replanner.invalidate();
        if !self.groups.iter().all(|group| group.is_planned()) {
            self.groups.request_purge();
        }
        self.purge();
        self.replan_if_invalid();
        self.memory.trim(&[], &self.groups);
    }

    /// Notes that the stream's next op needs these distinct groups. Carry out the actions, and
    /// then call [`review`](Self::review).
    pub fn announce(&mut self, stream: Stream, needed: &[GroupId], now: Duration) {
        self.wake(stream, now);
        self.replan_if_invalid();
        needed.iter().for_each(|&group| self.classify(stream, group));
        self.purge();
        self.replanner.note_op(needed, inputs!(self));
        self.replan_if_invalid();
        for &group in needed {
            if self.groups[group].is_sparse || self.groups[group].residency == Residency::Locked {
                continue;
            }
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
                    self.traffic.step_ended();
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
        let cycle = || {
            let inner = self.alternation.streamed_loop(&self.groups).map(|it| it.model);
            self.streams.concurrent_cycles(stream, now, inner, &self.groups)
        };
        if let Some(decision) = self.replanner.review(cycle, inputs!(self)) {
            self.apply(decision);
            self.memory.clear_window();
        }
    }

    /// Whether an announced op should wait before it asks for its groups, because another stream is
    /// about to copy them in. If so, ask again after a release or a short time. The wait ends
    /// within one step of the other stream, or when that goes idle.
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

    /// Leases the groups of an announced op, all at once. With `may_wait`, returns `None` when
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

        if let Some(&last) = needed.last().filter(|_| self.streaming == Streaming::Overlapped) {
            self.memory.prefetch_followers(last, &self.families, &self.groups);
        }
        if self.memory.should_fence_before(&grant, needed, self.timing.link_speed(), &self.groups)
            || self.streams.must_fence_for_others(stream)
        {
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
            match *action {
                Action::Fence { stream, fence } => {
                    self.timing.fenced(stream, fence);
                    self.streams.fenced(stream, now);
                }
                Action::Fill { group, .. } => self.traffic.copied(self.groups[group].bytes),
                Action::Allocate { .. } | Action::Free { .. } => {}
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

    /// `took` is absent if the copy also waited for something else, and so does not time the link.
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

    /// The present plan against the latest cycle, once one has been timed.
    pub fn prediction(&mut self) -> Option<Prediction> {
        self.purge();
        self.replan_if_invalid();
        self.replanner.prediction(inputs!(self))
    }

    /// Whether the whole group is on the device, or will be, so that an op need not copy a slice of
    /// it. If no op has ever used it whole, it is there only on a guess. That counts only with
    /// `trusts_guesses`, since using it would make the guess come true and keep it being copied.
    pub fn is_at_hand(&mut self, group: GroupId, trusts_guesses: bool) -> bool {
        self.purge();
        self.replan_if_invalid();
        let is_there = self.groups[group].is_resident() || self.memory.contains(group);
        let is_planned_whole = !self.groups[group].is_banked && !self.groups[group].is_oversized;
        (self.everything_fits && is_planned_whole)
            || (is_there && (trusts_guesses || self.groups[group].was_used_whole()))
    }

    pub fn groups(&self) -> &Groups {
        &self.groups
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn timing(&self) -> &Timing {
        &self.timing
    }

    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    pub fn streaming(&self) -> Streaming {
        self.streaming
    }

    pub fn everything_fits(&self) -> bool {
        self.everything_fits
    }

    pub fn counters(&self) -> Counters {
        let (wrong_guesses, plans) = (self.streams.wrong_guesses(), self.replanner.plans());
        Counters { wrong_guesses, plans, ..self.memory.counters() }
    }

    /// Puts a plan in force for good, so that a test can time it.
    #[cfg(test)]
    fn impose_plan(&mut self, members: &[GroupId], resident: Vec<bool>, window: u64) {
        let decision = self.replanner.impose(members, resident, window, &self.groups);
        self.apply(decision);
    }

    fn add_groups(&mut self, model: ModelId, specs: &[GroupSpec]) -> Vec<GroupId> {
        let added = self.groups.add(model, specs);
        added.iter().for_each(|&group| self.families.add(group, &mut self.groups));
        added
    }

    /// Learns from a use whether the group is sparse, and if so counts the use for the cache.
    fn classify(&mut self, stream: Stream, group: GroupId) {
        if self.everything_fits && self.groups[group].is_resident() {
            return;
        }
        self.groups[group].note_whole_use();
        if self.streaming == Streaming::OnDemand {
            return;
        }
        let Some(has_changed) = self.families.note_use(stream, group, &mut self.groups) else {
            return;
        };
        if has_changed {
            self.groups.request_purge();
            self.replanner.invalidate();
        }
        if !self.groups[group].is_sparse && self.alternation.observe(group, &self.groups) {
            self.replanner.invalidate();
        }
        if self.groups[group].is_sparse && self.memory.note_sparse_use(group, &self.groups) {
            self.replanner.note_lap();
            if !self.streams.is_looping(stream) {
                self.traffic.step_ended();
            }
        }
    }

    fn replan_if_invalid(&mut self) {
        if !self.replanner.is_valid() {
            self.purge();
            self.alternation.lock(self.memory.budget(), &mut self.groups);
            self.purge();
        }
        if let Some(decision) = self.replanner.replan_if_invalid(inputs!(self)) {
            self.apply(decision);
        }
    }

    /// Puts a plan in force. Weights move only later, as ops need them.
    fn apply(&mut self, decision: Decision) {
        let (budget, is_on_demand) = (self.memory.budget(), self.streaming == Streaming::OnDemand);
        self.everything_fits = !is_on_demand && self.groups.total_bytes() <= budget;
        let window_bytes =
            decision.assign(&mut self.groups, budget, is_on_demand, self.everything_fits);
        self.memory.follow_plan(window_bytes, &self.groups);
        self.streams.cancel_prefetches(&mut self.groups);
        tracing::debug!(budget, window = window_bytes, "new residency plan");
    }

    fn wake(&mut self, stream: Stream, now: Duration) {
        self.purge();
        if let Some(forgotten) = self.streams.wake(stream, now, &mut self.groups) {
            self.timing.forget_stream(forgotten);
            self.families.forget_stream(forgotten);
            // Resident groups would otherwise list every thread that ever read them.
            self.memory.fence(forgotten);
        }
    }

    /// Takes removed and unplanned groups out of the histories. Dropping a model removes its groups
    /// one by one, so this waits for the next call that needs it.
    fn purge(&mut self) {
        if self.groups.needs_purge() {
            self.families.purge(&self.groups);
            self.alternation.purge(&self.groups);
            self.streams.purge(&mut self.groups);
            self.groups.purge();
            self.timing.forget_spans();
            self.replanner.purge(&self.groups);
        }
    }
}
