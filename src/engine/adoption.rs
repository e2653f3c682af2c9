//! Puts a plan in force. Memory follows as ops need it.

use super::plan::Plan;
use super::{Engine, GroupId, Streaming};

impl Engine {
    /// The plan in force, as far as it concerns `members`.
    pub(super) fn plan_over(&self, members: &[GroupId]) -> Plan {
        let resident = members.iter().map(|&id| self.groups[id].resident).collect();
        Plan { resident, window: self.window_bytes }
    }

    pub(super) fn adopt(&mut self, members: &[GroupId], plan: Plan) {
        let is_on_demand = self.streaming == Streaming::OnDemand;
        let everything_fits = !is_on_demand && self.groups.total_bytes() <= self.budget;
        self.groups
            .iter_mut()
            .for_each(|it| (it.resident, it.is_in_cycle) = (everything_fits, false));
        members.iter().for_each(|&id| self.groups[id].is_in_cycle = true);
        if everything_fits {
            self.window_bytes = 0;
        } else if is_on_demand {
            self.window_bytes = self.groups.largest().max(self.review.widest_op()).min(self.budget);
        } else {
            for (&id, &resident) in members.iter().zip(&plan.resident) {
                self.groups[id].resident = resident;
            }
            self.window_bytes = plan.window;
            if plan.resident.iter().all(|&resident| resident) {
                self.spend_spare_budget(members);
            }
        }

        let owners = self.tracker.block_owners();
        self.strays = owners.filter(|&id| !self.groups[id].resident).collect();
        (self.is_tidy, self.link_has_slack) = (false, false);
        for lookahead in self.streams.values_mut() {
            lookahead.unarrange(usize::MAX, &mut self.groups);
        }
        self.counters.plans += 1;
        tracing::debug!(budget = self.budget, window = self.window_bytes, "new residency plan");
    }

    /// The whole cycle is resident. What is left gives other models a window, and then keeps the
    /// branches of the looping models that this cycle did not take.
    fn spend_spare_budget(&mut self, members: &[GroupId]) {
        let taken: u64 = members.iter().map(|&id| self.groups[id].bytes).sum();
        let mut spare = self.budget - taken;
        self.window_bytes = self.lean_budget().min(spare);
        spare -= self.window_bytes;
        let looping = self.models_of(members);
        for group in self.groups.iter_mut() {
            if looping.contains(&group.model) && !group.resident && group.bytes <= spare {
                group.resident = true;
                spare -= group.bytes;
            }
        }
    }
}
