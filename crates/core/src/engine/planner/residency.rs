//! Turns a plan for one cycle into a residency for every group.

use super::Plan;
use crate::engine::groups::{Group, Groups};
use crate::engine::{GroupId, Kind};

/// A plan that is to be put in force.
#[must_use]
pub(in crate::engine) struct Decision {
    /// The groups that the plan's indices stand for.
    members: Vec<GroupId>,
    plan: Plan,
    /// The most bytes that one op has needed from several groups.
    widest_op: u64,
}

impl Decision {
    pub(super) fn new(members: Vec<GroupId>, plan: Plan, widest_op: u64) -> Self {
        Self { members, plan, widest_op }
    }

    /// Marks the resident groups, and returns the window's size.
    pub fn assign(
        self,
        groups: &mut Groups,
        budget: u64,
        is_on_demand: bool,
        everything_fits: bool,
    ) -> u64 {
        let Self { members, plan, widest_op } = self;
        for group in groups.iter_mut() {
            // Slices are then taken on the device, except of a group that would be expanded whole.
            let is_wanted_whole =
                group.kind != Kind::Slice && !(group.is_packed && group.is_sliced);
            group.resident = group.is_held || (everything_fits && is_wanted_whole);
            group.is_in_cycle = false;
        }
        members.iter().for_each(|&id| groups[id].is_in_cycle = true);
        if everything_fits {
            return 0;
        }
        if is_on_demand {
            return groups.largest().max(widest_op).min(budget);
        }
        members
            .iter()
            .zip(&plan.resident)
            .for_each(|(&id, &resident)| groups[id].resident = resident);
        if plan.resident.contains(&false) {
            plan.window
        } else {
            spend_spare_budget(&members, groups, budget)
        }
    }
}

/// The whole cycle is resident. What is left gives other models a window, whose size is returned.
/// The cache comes next, and then the branches of the looping models that this cycle did not take.
fn spend_spare_budget(members: &[GroupId], groups: &mut Groups, budget: u64) -> u64 {
    let taken = groups.held_bytes() + members.iter().map(|&id| groups[id].bytes).sum::<u64>();
    let mut spare = budget - taken;
    let is_waiting = |group: &Group| group.is_guessed() && !group.resident;
    let window_bytes = match groups.cache_reserve(budget) {
        0 => groups.least_streaming_budget().min(spare),
        reserve => (3 * groups.largest_of(is_waiting)).min(spare.saturating_sub(reserve)),
    };
    spare = (spare - window_bytes).saturating_sub(groups.cacheable_bytes());
    let looping = groups.models_of(members);
    for group in groups.iter_mut().filter(|group| group.is_planned()) {
        if looping.contains(&group.model) && !group.resident && group.bytes <= spare {
            group.resident = true;
            spare -= group.bytes;
        }
    }
    window_bytes
}
