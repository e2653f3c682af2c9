//! What each stream is expected to use next.

use std::collections::VecDeque;
use std::time::Duration;

use super::GroupId;
use super::groups::Groups;
use super::order::{Observed, Order};

/// Bounds the work that a wrong guess throws away.
pub(super) const FARTHEST: usize = 1024;
/// The history holds this many uses of every group: enough for a loop within a pipeline.
const HISTORY_PER_GROUP: usize = 64;

#[derive(Default)]
pub(super) struct Lookahead {
    pub order: Order,
    /// The group in use, which may well be used again at once.
    current: Option<GroupId>,
    /// The coming uses that have been provided for, each with the window bytes that it holds.
    /// These and `current` count towards their groups' `wanted`.
    arranged: VecDeque<(GroupId, u64)>,
    pub window_bytes_held: u64,
    pub leases: u32,
    /// The group that it is holding back for another stream to bring in.
    pub awaits: Option<GroupId>,
    /// The current use is being timed on its own.
    is_probing: bool,
    pub probe_needs_fence: bool,
    pub last_active: Duration,
    pub last_fenced: Duration,
    /// Window bytes read since the last fence.
    pub unfenced_bytes: u64,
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

    pub fn is_active(&self) -> bool {
        self.current.is_some()
    }

    /// Moves on to `group`. Returns nothing if the stream is there already.
    pub fn advance(&mut self, group: GroupId, groups: &mut Groups) -> Option<Advance> {
        if self.current == Some(group) {
            return None;
        }
        let guess = match self.arranged.front() {
            Some(&(next, _)) => Some(next),
            None => self.next_unarranged(groups),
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
        self.unarrange(if still_valid { 1 } else { usize::MAX }, groups);
        Some(Advance { observed, guessed_wrong: guess.is_some_and(|guess| guess != group) })
    }

    /// Says whether the use just begun is to be timed on its own, between two fences.
    pub fn probe(&mut self, probes: bool) {
        self.probe_needs_fence |= std::mem::replace(&mut self.is_probing, probes) || probes;
    }

    /// The first coming use that has not been provided for, up to one cycle ahead.
    pub fn next_unarranged(&self, groups: &Groups) -> Option<GroupId> {
        let horizon = self.order.period().unwrap_or(groups.count()).min(FARTHEST);
        if self.arranged.len() >= horizon {
            return None;
        }
        let last = self.arranged.back().map(|&(group, _)| group).or(self.current);
        self.order.predict(self.arranged.len()).or_else(|| groups[last?].successor)
    }

    pub fn arrange(&mut self, group: GroupId, window_bytes: u64, groups: &mut Groups) {
        groups[group].wanted += 1;
        self.window_bytes_held += window_bytes;
        self.arranged.push_back((group, window_bytes));
    }

    /// Gives up every claim. What the stream has learned stays.
    pub fn stand_down(&mut self, groups: &mut Groups) {
        self.unarrange(usize::MAX, groups);
        if let Some(current) = self.current.take().and_then(|group| groups.get_mut(group)) {
            current.wanted -= 1;
        }
    }

    pub fn unarrange(&mut self, count: usize, groups: &mut Groups) {
        for (group, window_bytes) in self.arranged.drain(..count.min(self.arranged.len())) {
            self.window_bytes_held -= window_bytes;
            if let Some(group) = groups.get_mut(group) {
                group.wanted -= 1;
            }
        }
    }
}
