//! Works out the cycle that a plan is for, from what the streams have been seen to do.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::plan::{Use, Workload};
use super::{Engine, GroupId, ModelId, Stream, Streaming};

/// How often one turn of a loop may use a group and still be recognised.
const MOST_USES_IN_A_TURN: usize = 8;
/// Streams that were active this recently share the plan.
const CONCURRENT: Duration = Duration::from_secs(2);

impl Engine {
    /// The stream's loop, then those of streams that are running other models; and every model
    /// that those streams come back to.
    pub(super) fn concurrent_cycles(
        &self,
        stream: Stream,
        now: Duration,
    ) -> (Vec<GroupId>, BTreeSet<ModelId>) {
        let (mut cycle, mut models) = (Vec::new(), BTreeSet::new());
        let recent = self.streams.values().filter(|it| now < it.last_active + CONCURRENT);
        for lookahead in [&self.streams[&stream]].into_iter().chain(recent) {
            let round = lookahead.order.round();
            let mut round: Vec<_> =
                round.filter(|&id| !models.contains(&self.groups[id].model)).collect();
            // Like a new window, the forecast starts at the present use.
            let present = round.len().min(1);
            round.rotate_right(present);
            models.extend(self.models_of(&round));
            cycle.extend(main_loop(&round));
        }
        (cycle, models)
    }

    pub(super) fn models_of(&self, groups: &[GroupId]) -> BTreeSet<ModelId> {
        groups.iter().map(|&id| self.groups[id].model).collect()
    }

    /// Describes a cycle to the planner, with the groups that its indices stand for.
    pub(super) fn workload(&self, cycle: &[GroupId]) -> (Workload, Vec<GroupId>) {
        let mut members = Vec::new();
        let mut index_of = HashMap::new();
        let before = cycle.last().into_iter().chain(cycle).copied();
        let mut describe = |(&id, before): (&GroupId, GroupId)| Use {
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
        let workload = Workload {
            uses: cycle.iter().zip(before).map(&mut describe).collect(),
            sizes: members.iter().map(|&id| self.groups[id].bytes).collect(),
            link_speed: self.timing.link_speed(),
            latency: self.timing.latency.as_secs_f64(),
            overlaps: self.streaming != Streaming::Serial,
            least_window: self.review.widest_op().min(self.budget),
        };
        (workload, members)
    }
}

/// A pipeline that is run again is one long cycle. If most of it is a loop, gives one turn of that.
fn main_loop(cycle: &[GroupId]) -> &[GroupId] {
    // Unless the cycle begins inside that loop, its middle does. If it does, so does its start.
    let starts = [cycle.len() / 2, 0];
    let repeats = |&period: &usize| {
        let alike = cycle.iter().zip(&cycle[period..]).filter(|(a, b)| a == b).count();
        4 * alike >= 3 * cycle.len()
    };
    let turn_from = |start: usize| {
        let periods =
            (1..cycle.len() - start).filter(|period| cycle[start + period] == cycle[start]);
        Some(&cycle[start..][..periods.take(MOST_USES_IN_A_TURN).find(repeats)?])
    };
    starts.into_iter().find_map(turn_from).unwrap_or(cycle)
}
