//! The changes to the state that concern banks.

use super::State;
use crate::device::{Device, Fault, Tensor};
use crate::engine::{GroupId, Stream, Streaming};
use crate::runtime::banks::{BankId, Banks, Grant};

impl<T: Tensor> State<T> {
    pub fn banks(&self) -> &Banks<T> {
        &self.banks
    }

    /// Returns `None` if prefetch is off, as the device then caches nothing.
    pub fn add_bank(
        &mut self,
        groups: Vec<GroupId>,
        experts: usize,
        slot_bytes: usize,
    ) -> Option<BankId> {
        (self.engine.streaming() != Streaming::OnDemand).then_some(())?;
        let id = self.banks.add(groups, experts, slot_bytes);
        self.apply_budget();
        self.execute_or_defer();
        Some(id)
    }

    pub fn remove_bank(&mut self, id: BankId) {
        self.change_banks(|banks, device| banks.remove(id, device));
        self.apply_budget();
        self.execute_or_defer();
    }

    pub fn refuse_host_copies(&mut self) {
        self.banks.refuse_host_copies();
        self.apply_budget();
        self.execute_or_defer();
    }

    /// The first stage of a bank's lease. `group` is any of its groups.
    pub fn announce_bank(&mut self, group: GroupId, input_bytes: u64) {
        self.poll();
        self.follow_free_memory(&[group], input_bytes);
        // A new plan may have found that a step needs more than was known, such as a tied head.
        if self.plans_at_division != self.engine.counters().plans {
            let for_engine = self.divide_budget();
            if for_engine != self.engine.memory().budget() {
                self.engine.set_budget(for_engine);
            }
            self.plans_at_division = self.engine.counters().plans;
        }
        self.execute_or_defer();
    }

    /// Whether a lease on the bank must wait for others. Memory is allocated only while there are
    /// none, so that whatever must give way to it can.
    pub fn is_bank_blocked(&self, id: BankId) -> bool {
        self.banks.is_leased(id) || (self.banks.needs_memory(id) && self.has_leases())
    }

    /// Also gives as much of `staging_bytes` as the scratch memory has. Returns `None` if banks are
    /// not in use.
    pub fn grant_bank(
        &mut self,
        id: BankId,
        stream: Stream,
        staging_bytes: u64,
    ) -> Result<Option<(Grant<T>, u64)>, Fault> {
        let mut attempts = 0;
        let grant = loop {
            match self.banks.grant(id, stream, self.executor.device()) {
                Ok(Some(grant)) => break grant,
                Ok(None) => return Ok(None),
                Err(fault) => {
                    attempts += 1;
                    self.lower_budget(fault, attempts)?;
                }
            }
        };
        let spare_scratch = self.scratch.reserved().saturating_sub(self.scratch.in_use());
        let staging_bytes = staging_bytes.min(spare_scratch);
        self.scratch.take(staging_bytes);
        self.note_peak();
        Ok(Some((grant, staging_bytes)))
    }

    pub fn release_bank(&mut self, id: BankId, grant: &Grant<T>, staging_bytes: u64) {
        self.banks.release(id, grant);
        self.scratch.give_back(staging_bytes);
        if self.banks.device_bytes() > self.banks.share() && !std::thread::panicking() {
            self.change_banks(Banks::trim);
        }
    }

    /// Gives the banks their share of the budget, and returns the engine's.
    pub(super) fn divide_budget(&mut self) -> u64 {
        let budget = self.budget_for_groups();
        let host_room =
            || self.executor.host().quota.capacity().saturating_sub(self.registry.unbacked_bytes());
        self.banks.divide(budget, host_room, &mut self.engine);
        self.change_banks(Banks::trim);
        // Groups that have just left the engine or joined it can change what streaming needs.
        self.budget_for_groups().saturating_sub(self.banks.share())
    }

    pub(super) fn change_banks(
        &mut self,
        change: impl FnOnce(&mut Banks<T>, &dyn Device<T>) -> Result<(), Fault>,
    ) {
        if let Err(fault) = change(&mut self.banks, self.executor.device()) {
            self.defer(fault);
        }
    }
}
