//! Turns a plan for one cycle into a residency for every group.

use super::Plan;
use crate::engine::groups::Groups;
use crate::engine::{GroupId, Streaming};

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
    pub fn assign(self, groups: &mut Groups, budget: u64, streaming: Streaming) -> u64 {
        let Self { members, plan, widest_op } = self;
        let is_on_demand = streaming == Streaming::OnDemand;
        let everything_fits = !is_on_demand && groups.total_bytes() <= budget;
        groups.iter_mut().for_each(|it| (it.resident, it.is_in_cycle) = (everything_fits, false));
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

/// The whole cycle is resident. What is left gives other models a window, whose size is returned,
/// and then keeps the branches of the looping models that this cycle did not take.
fn spend_spare_budget(members: &[GroupId], groups: &mut Groups, budget: u64) -> u64 {
    let mut spare = budget - members.iter().map(|&id| groups[id].bytes).sum::<u64>();
    let window_bytes = groups.least_streaming_budget().min(spare);
    spare -= window_bytes;
    let looping = groups.models_of(members);
    for group in groups.iter_mut() {
        if looping.contains(&group.model) && !group.resident && group.bytes <= spare {
            group.resident = true;
            spare -= group.bytes;
        }
    }
    window_bytes
}
