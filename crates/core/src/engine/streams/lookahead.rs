//! What each stream is expected to use next.

use std::collections::VecDeque;

use super::order::{Observed, Order};
use crate::engine::GroupId;
use crate::engine::groups::Groups;

/// Bounds the work that a wrong guess throws away.
pub(in crate::engine) const MAX_LOOKAHEAD: usize = 1024;
/// The history holds this many uses of every group: enough for a loop within a pipeline.
const HISTORY_PER_GROUP: usize = 64;

#[derive(Default)]
pub(super) struct Lookahead {
    order: Order,
    /// The group in use, which may well be used again at once.
    current: Option<GroupId>,
    /// The coming uses that have been prefetched, each with the window bytes that it holds.
    /// These and `current` count towards their groups' `wanted`.
    prefetched: VecDeque<(GroupId, u64)>,
    prefetched_window_bytes: u64,
}

pub(super) struct Advance {
    pub observed: Observed,
    pub guessed_wrong: bool,
}

impl Lookahead {
    /// Starts from another stream's history, since a new thread mostly repeats an old one's work.
    pub fn after(earlier: Option<&Lookahead>) -> Self {
        Self { order: earlier.map(|it| it.order.clone()).unwrap_or_default(), ..Self::default() }
    }

    pub fn order(&self) -> &Order {
        &self.order
    }

    pub fn prefetched_window_bytes(&self) -> u64 {
        self.prefetched_window_bytes
    }

    /// Forgets the groups that have been removed, or are no longer planned.
    pub fn purge(&mut self, groups: &mut Groups) {
        self.deactivate(groups);
        self.order.retain(|group| groups.is_planned(group));
    }

    pub fn is_active(&self) -> bool {
        self.current.is_some()
    }

    /// Moves on to `group`. Returns `None` if the stream is there already.
    pub fn advance(&mut self, group: GroupId, groups: &mut Groups) -> Option<Advance> {
        if self.current == Some(group) {
            return None;
        }
        let guess = match self.prefetched.front() {
            Some(&(next, _)) => Some(next),
            None => self.next_to_prefetch(groups),
        };
        groups[group].wanted += 1;
        if let Some(previous) = self.current.replace(group) {
            groups[previous].wanted -= 1;
            groups[previous].successor = Some(group);
        }
        if self.order.last() == Some(group) {
            // The stream was idle and has come back to where it stopped.
            return None;
        }
        let observed = self.order.observe(group, HISTORY_PER_GROUP * groups.count());
        let still_valid = guess == Some(group) && observed != Observed::Diverged;
        self.drop_prefetches(if still_valid { 1 } else { usize::MAX }, groups);
        Some(Advance { observed, guessed_wrong: guess.is_some_and(|guess| guess != group) })
    }

    /// The first coming use that has not been prefetched, up to one cycle ahead.
    pub fn next_to_prefetch(&self, groups: &Groups) -> Option<GroupId> {
        let horizon = self.order.period().unwrap_or(groups.count()).min(MAX_LOOKAHEAD);
        if self.prefetched.len() >= horizon {
            return None;
        }
        let last = self.prefetched.back().map(|&(group, _)| group).or(self.current);
        let next = self.order.predict(self.prefetched.len()).or_else(|| groups[last?].successor);
        next.filter(|&group| groups[group].is_planned())
    }

    pub fn note_prefetched(&mut self, group: GroupId, window_bytes: u64, groups: &mut Groups) {
        groups[group].wanted += 1;
        self.prefetched_window_bytes += window_bytes;
        self.prefetched.push_back((group, window_bytes));
    }

    /// Stops wanting any group. What the stream has learned stays.
    pub fn deactivate(&mut self, groups: &mut Groups) {
        self.drop_prefetches(usize::MAX, groups);
        if let Some(current) = self.current.take().and_then(|group| groups.get_mut(group)) {
            current.wanted -= 1;
        }
    }

    pub fn drop_prefetches(&mut self, count: usize, groups: &mut Groups) {
        for (group, window_bytes) in self.prefetched.drain(..count.min(self.prefetched.len())) {
            self.prefetched_window_bytes -= window_bytes;
            if let Some(group) = groups.get_mut(group) {
                group.wanted -= 1;
            }
        }
    }
}
