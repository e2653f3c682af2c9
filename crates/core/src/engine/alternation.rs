//! Notices a small model that loops between the passes of a larger one, as the draft model of
//! speculative decoding does.
//!
//! Planning for whichever of the two is running would move the resident groups twice a round. But
//! the small *inner* model runs several times a round, so memory always saves more there than in
//! the large *outer* one. If the inner model fits beside a window for the outer, it is *locked*: it
//! stays resident and is left out of orders and plans, which then see a single model that loops.
//! Otherwise plans are made for the inner model alone, with a window that the outer can stream
//! through.

use std::collections::BTreeSet;

use super::groups::{Groups, Residency};
use super::{GroupId, ModelId};

/// The alternation is over once the other models have made this many passes in a row.
const PASSES_THAT_END_IT: usize = 4;

#[derive(Default)]
pub(super) struct Alternation {
    last: Option<GroupId>,
    /// The latest uses that are all of one model.
    run: Option<Run>,
    /// The latest run that looped, and the groups used after it.
    candidate: Option<(Run, BTreeSet<GroupId>)>,
    found: Option<Found>,
}

struct Run {
    model: ModelId,
    groups: BTreeSet<GroupId>,
    uses: usize,
}

struct Found {
    model: ModelId,
    inner: BTreeSet<GroupId>,
    outer: BTreeSet<GroupId>,
    outer_uses_in_a_row: usize,
    is_locked: bool,
}

/// An inner model that is too large to be locked.
#[derive(Clone, Copy)]
pub(super) struct StreamedLoop {
    pub model: ModelId,
    /// The outer model's largest group.
    pub min_window: u64,
}

impl Alternation {
    /// Records a use of a group that is not sparse. If this returns true, plan again.
    pub fn observe(&mut self, group: GroupId, groups: &Groups) -> bool {
        if self.last.replace(group) == Some(group) {
            return false;
        }
        let model = groups[group].model;
        // A single pass may use a few groups twice.
        let has_looped = |run: &Run| 2 * run.uses > 3 * run.groups.len();
        if let Some(ended) = self.run.take_if(|run| run.model != model).filter(has_looped) {
            self.candidate = Some((ended, BTreeSet::new()));
        }
        let run = self.run.get_or_insert(Run { model, groups: BTreeSet::new(), uses: 0 });
        run.groups.insert(group);
        run.uses += 1;

        if let Some((inner, outer)) = self.candidate.take_if(|(inner, _)| inner.model == model)
            && self.found.as_ref().is_none_or(|found| found.model != model)
            && bytes(&inner.groups, groups) < bytes(&outer, groups)
        {
            let inner = inner.groups;
            self.found =
                Some(Found { model, inner, outer, outer_uses_in_a_row: 0, is_locked: false });
            return true;
        }
        if let Some((_, outer)) = &mut self.candidate {
            outer.insert(group);
        }
        let is_over = |found: &mut Found| {
            found.outer_uses_in_a_row =
                if found.model == model { 0 } else { found.outer_uses_in_a_row + 1 };
            found.outer_uses_in_a_row > PASSES_THAT_END_IT * found.outer.len()
        };
        self.found.take_if(is_over).is_some()
    }

    /// Marks the groups that are locked within `budget`. Call it before each plan.
    pub fn lock(&mut self, budget: u64, groups: &mut Groups) {
        let mut locked = &BTreeSet::new();
        if let Some(found) = &mut self.found {
            let minimum = bytes(&found.inner, groups) + largest(&found.outer, groups);
            found.is_locked =
                minimum + groups.cache_reserve(budget) <= budget && budget < groups.total_bytes();
            locked = if found.is_locked { &found.inner } else { locked };
        }
        for id in Vec::from_iter(groups.ids()) {
            groups[id].residency = match (groups[id].residency, locked.contains(&id)) {
                (Residency::Locked, false) => Residency::Resident,
                (Residency::Streamed | Residency::Resident, true) => Residency::Locked,
                _ => continue,
            };
            groups.request_purge();
        }
    }

    pub fn streamed_loop(&self, groups: &Groups) -> Option<StreamedLoop> {
        let found = self.found.as_ref().filter(|found| !found.is_locked)?;
        Some(StreamedLoop { model: found.model, min_window: largest(&found.outer, groups) })
    }

    /// Forgets the groups that have been removed, or that no longer move whole and in order.
    pub fn purge(&mut self, groups: &Groups) {
        let stays = |&id: &GroupId| groups.contains(id) && groups[id].is_regular();
        self.last = self.last.filter(stays);
        self.run.iter_mut().for_each(|run| run.groups.retain(stays));
        if let Some((inner, outer)) = &mut self.candidate {
            inner.groups.retain(stays);
            outer.retain(stays);
        }
        self.found.take_if(|Found { inner, outer, .. }| {
            inner.retain(stays);
            outer.retain(stays);
            inner.is_empty() || outer.is_empty()
        });
    }
}

fn bytes(ids: &BTreeSet<GroupId>, groups: &Groups) -> u64 {
    ids.iter().map(|&id| groups[id].bytes).sum()
}

fn largest(ids: &BTreeSet<GroupId>, groups: &Groups) -> u64 {
    ids.iter().map(|&id| groups[id].bytes).max().unwrap_or(0)
}
