//! Turns a plan for one cycle into a residency for every group.

use super::Plan;
use crate::engine::groups::{Group, Groups, Residency};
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
            // If everything fits, ops take their slices from the whole group on the device. A
            // packed group is the exception, as it would have to be expanded whole for that.
            let moves_in_parts =
                group.is_oversized || group.is_banked || (group.is_packed && group.was_sliced());
            let is_wanted_whole = group.kind != Kind::Slice && !moves_in_parts;
            group.residency = match group.residency {
                Residency::Locked => Residency::Locked,
                _ if everything_fits && is_wanted_whole => Residency::Resident,
                _ => Residency::Streamed,
            };
        }
        groups.cycle = members.iter().copied().collect();
        if everything_fits {
            return 0;
        }
        if is_on_demand {
            return groups.largest().max(widest_op).min(budget);
        }
        for (&id, _) in members.iter().zip(&plan.resident).filter(|(_, resident)| **resident) {
            groups[id].residency = Residency::Resident;
        }
        if plan.resident.contains(&false) {
            plan.window
        } else {
            spend_spare_budget(&members, groups, budget)
        }
    }
}

/// Spends what is left once the whole cycle is resident, and returns the window's size. First comes
/// a window for other models, then the cache, and then the looping models' groups that this cycle
/// did not use.
fn spend_spare_budget(members: &[GroupId], groups: &mut Groups, budget: u64) -> u64 {
    let taken = groups.locked_bytes() + members.iter().map(|&id| groups[id].bytes).sum::<u64>();
    let mut spare = budget - taken;
    let is_waiting = |group: &Group| group.is_guessed() && !group.is_resident();
    let window_bytes = match groups.cache_reserve(budget) {
        0 => groups.min_streaming_budget().min(spare),
        reserve => (3 * groups.largest_of(is_waiting)).min(spare.saturating_sub(reserve)),
    };
    spare = (spare - window_bytes).saturating_sub(groups.cacheable_bytes());
    let looping = groups.models_of(members);
    for group in groups.iter_mut().filter(|group| group.is_planned()) {
        if looping.contains(&group.model) && !group.is_resident() && group.bytes <= spare {
            group.residency = Residency::Resident;
            spare -= group.bytes;
        }
    }
    window_bytes
}
