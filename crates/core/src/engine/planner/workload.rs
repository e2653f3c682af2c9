//! Describes what has been observed in the terms that the search works in.

use std::collections::{BTreeSet, HashMap};

use super::{Plan, Use, Workload};
use crate::engine::alternation::Alternation;
use crate::engine::groups::Groups;
use crate::engine::memory::Memory;
use crate::engine::timing::Timing;
use crate::engine::{GroupId, ModelId, Streaming};

/// The uses that streams have been seen to repeat.
#[derive(Default)]
pub(in crate::engine) struct Cycle {
    pub uses: Vec<GroupId>,
    /// The models of those uses, and any that run between two rounds of the cycle.
    pub models: BTreeSet<ModelId>,
}

/// The parts of the engine that planning reads.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Inputs<'a> {
    pub streaming: Streaming,
    pub groups: &'a Groups,
    pub memory: &'a Memory,
    pub timing: &'a Timing,
    pub alternation: &'a Alternation,
}

impl Inputs<'_> {
    /// Also returns the groups that the workload's indices stand for.
    pub(super) fn workload(self, uses: &[GroupId], widest_op: u64) -> (Workload, Vec<GroupId>) {
        let (mut members, mut index_of) = (Vec::new(), HashMap::new());
        let before = uses.last().into_iter().chain(uses).copied();
        let describe = |(&id, before): (&GroupId, GroupId)| Use {
            group: *index_of.entry(id).or_insert_with(|| {
                members.push(id);
                members.len() - 1
            }),
            compute: self.groups[id]
                .compute
                .typical(Some(before))
                .unwrap_or_default()
                .as_secs_f64(),
        };
        let for_outer = self.alternation.streamed_loop(self.groups).map(|it| it.min_window);
        let workload = Workload {
            uses: uses.iter().zip(before).map(describe).collect(),
            sizes: members.iter().map(|&id| self.groups[id].bytes).collect(),
            link_speed: self.timing.link_speed(),
            latency: self.timing.latency().as_secs_f64(),
            overlaps: self.streaming != Streaming::Serial,
            min_window: widest_op.max(for_outer.unwrap_or(0)).min(self.memory.budget()),
            needs_window: for_outer.is_some(),
        };
        (workload, members)
    }

    /// The plan in force, as far as it concerns `members`.
    pub(super) fn plan_over(self, members: &[GroupId]) -> Plan {
        let resident = members.iter().map(|&id| self.groups[id].is_resident()).collect();
        Plan { resident, window: self.memory.window_bytes() }
    }
}
