//! Decides what lies on the device and when. It is told "these groups are needed now" and answers
//! with [`Action`]s. It has no clock, thread or device of its own.

mod action;
mod admission;
mod adoption;
mod convoy;
mod cycle;
mod groups;
mod inquiry;
mod lookahead;
mod order;
mod outlook;
mod plan;
mod review;
mod samples;
mod streams;
#[cfg(test)]
mod tests;
mod timing;
mod tracker;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(crate) use action::{Action, BlockId, CopyId, FenceId, GroupId, ModelId, Site, Stream};
pub(crate) use groups::GroupSpec;
pub(crate) use inquiry::{Inquiry, Proposal};
pub(crate) use outlook::Outlook;
pub(crate) use timing::Stretch;

use groups::Groups;
use lookahead::Lookahead;
use review::Review;
use timing::Timing;
use tracker::Tracker;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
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

/// Leave to read some groups once `ready_after` has finished.
#[derive(Debug)]
pub(crate) struct Grant {
    /// One for each group asked for, with whether it lies in the window.
    pub sites: Vec<(Site, bool)>,
    pub ready_after: CopyId,
}

/// How copies relate to compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Streaming {
    /// Copies run ahead of their ops, beside the compute.
    #[default]
    Overlapped,
    /// The device cannot do both at once, so only residency saves time.
    Serial,
    /// One op's groups are on the device at a time, whatever the budget.
    OnDemand,
}

#[derive(Default)]
pub(crate) struct Engine {
    budget: u64,
    streaming: Streaming,
    groups: Groups,
    /// Groups have been removed, and histories still name them.
    needs_purge: bool,
    tracker: Tracker,
    streams: BTreeMap<Stream, Lookahead>,
    timing: Timing,
    review: Review,
    inquiry: inquiry::Progress,
    /// The window's planned size. The rest of the plan is each group's `resident`.
    window_bytes: u64,
    /// Whether the link is idle for most of a step, so that copies can wait for a later fence.
    link_has_slack: bool,
    /// Groups with an allocation of their own that the plan does not give them. They stay until
    /// their memory is needed.
    strays: BTreeSet<GroupId>,
    is_tidy: bool,
    last_finished_copy: CopyId,
    counters: Counters,
}

impl Engine {
    pub fn new(budget: u64, streaming: Streaming) -> Self {
        Self { budget, streaming, ..Self::default() }
    }

    /// Adds a model's groups, given in the order in which it declares them.
    pub fn add_model(&mut self, model: ModelId, specs: &[GroupSpec]) -> Vec<GroupId> {
        self.purge();
        self.review.invalidate();
        self.groups.add(model, specs)
    }

    /// The group must not be leased.
    pub fn remove_group(&mut self, group: GroupId) {
        self.evict(group);
        self.groups.remove(group);
        self.needs_purge = true;
        self.review.invalidate();
        if self.tracker.window().is_some_and(|window| window.tenants().next().is_none()) {
            self.tracker.close_window();
        }
    }

    /// Frees at once what exceeds the new budget, except for what is leased.
    pub fn set_budget(&mut self, budget: u64) {
        self.budget = budget;
        self.review.invalidate();
        self.purge();
        self.replan_if_invalid();
        self.tidy(&[]);
    }

    /// Takes note that the stream's next op needs these distinct groups. Carry out the actions, and
    /// then call [`review`](Self::review).
    pub fn announce(&mut self, stream: Stream, needed: &[GroupId], now: Duration) {
        self.purge();
        self.wake(stream, now);
        self.note_width(needed);
        self.replan_if_invalid();
        for &group in needed {
            self.observe(stream, group, now);
        }
        if std::mem::take(&mut self.lookahead(stream).probe_needs_fence) {
            self.tracker.fence(stream);
        }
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
        self.purge();
        self.wake(stream, now);
        self.replan_if_invalid();
        if !self.is_tidy {
            self.tidy(needed);
        }
        let copies_before = self.tracker.last_copy();
        if !self.admit(needed, may_wait) {
            return None;
        }

        let mut grant = Grant { sites: Vec::new(), ready_after: CopyId::default() };
        for &group in needed {
            let placed = self.tracker.placement(group).expect("the group was admitted");
            let in_window = placed.in_window;
            self.counters.misses += u64::from(placed.copy > copies_before);
            self.counters.hits += u64::from(placed.copy <= copies_before && !placed.ever_leased);
            let (site, copy) = self.tracker.lease(group);
            grant.sites.push((site, in_window));
            grant.ready_after = grant.ready_after.max(copy);
        }
        self.lookahead(stream).leases += 1;

        // A backend queues ops lazily. Unless a fence sends them off, they would sit out the stall.
        let will_stall = grant.ready_after > self.last_finished_copy;
        if will_stall || self.fences_for_company(stream) {
            self.tracker.fence(stream);
        }
        if self.streaming != Streaming::OnDemand {
            self.prefetch(stream, now);
        }
        Some(grant)
    }

    /// Ends a lease whose op has been queued, or never will be. The op had its weights at `began`.
    ///
    /// A front end that is not told when ops end can call this just before the stream's next
    /// `announce`.
    pub fn release(&mut self, stream: Stream, groups: &[GroupId], began: Duration, now: Duration) {
        let mut window_bytes = 0;
        for &group in groups {
            self.tracker.release(group, stream);
            self.timing.used(stream, group, began, self.last_finished_copy);
            let placed = self.tracker.placement(group).filter(|placed| placed.in_window);
            window_bytes += placed.map_or(0, |placed| placed.bytes);
        }
        let lookahead = self.lookahead(stream);
        lookahead.leases -= 1;
        lookahead.last_active = now;
        lookahead.unfenced_bytes += window_bytes;
    }

    /// Gives back what an op took beyond the budget, once its lease has ended.
    pub fn repay(&mut self) {
        if self.tracker.allocated() > self.budget {
            self.tidy(&[]);
        }
    }

    /// What the calls so far have decided. Take it after each call.
    pub fn take_actions(&mut self, now: Duration) -> Vec<Action> {
        let actions = std::mem::take(&mut self.tracker.actions);
        for action in &actions {
            if let Action::Fence { stream, fence } = *action {
                self.timing.fenced(stream, fence);
                if let Some(lookahead) = self.streams.get_mut(&stream) {
                    lookahead.last_fenced = now;
                    lookahead.unfenced_bytes = 0;
                }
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
    ) -> Option<Stretch> {
        self.timing.passed(fence, launched, at, &mut self.groups)
    }

    /// `took` is absent where the copy says nothing about the link.
    pub fn copy_finished(&mut self, copy: CopyId, bytes: u64, took: Option<Duration>) {
        self.last_finished_copy = copy;
        if let Some(took) = took {
            self.timing.copied(bytes, took);
        }
    }

    /// This copy has to pin its host memory first.
    pub fn expect_pinning(&mut self, copy: CopyId) {
        self.timing.last_pinning = copy;
    }

    /// Whether the group is on the device, or is meant to stay there.
    pub fn is_at_hand(&mut self, group: GroupId) -> bool {
        self.purge();
        self.replan_if_invalid();
        self.groups[group].resident || self.tracker.placement(group).is_some()
    }

    pub fn is_resident(&self, group: GroupId) -> bool {
        self.groups[group].resident
    }

    pub fn is_in_cycle(&self, group: GroupId) -> bool {
        self.groups[group].is_in_cycle
    }

    /// Some copies will wait for a disk, which any device can overlap with its compute.
    pub fn expect_slow_reads(&mut self) {
        if self.streaming == Streaming::Serial {
            self.streaming = Streaming::Overlapped;
        }
    }

    pub fn has_leases(&self) -> bool {
        self.tracker.has_leases()
    }

    pub fn streaming(&self) -> Streaming {
        self.streaming
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// The least memory that lets copies overlap compute: one group in use and two on their way.
    pub fn lean_budget(&self) -> u64 {
        (3 * self.groups.largest()).min(self.groups.total_bytes())
    }

    pub fn window_bytes(&self) -> u64 {
        self.window_bytes
    }

    pub fn counters(&self) -> Counters {
        Counters { wasted_copies: self.tracker.wasted_copies(), ..self.counters }
    }

    pub fn measured_step(&self) -> Option<Duration> {
        self.timing.step.typical()
    }

    pub fn measured_link_speed(&self) -> Option<f64> {
        self.timing.measured_link_speed()
    }

    /// Done once for a run of removals, since dropping a model removes its groups one by one.
    fn purge(&mut self) {
        if !std::mem::take(&mut self.needs_purge) {
            return;
        }
        for lookahead in self.streams.values_mut() {
            lookahead.stand_down(&mut self.groups);
            lookahead.order.retain(|group| self.groups.contains(group));
        }
        self.groups.purge();
        self.timing.forget_stretches();
        self.review.retain(|group| self.groups.contains(group));
    }
}
