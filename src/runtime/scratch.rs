//! The part of the budget that packed weights are expanded into.
//!
//! An expansion is an ordinary tensor, so the backend orders its reuse and no fence is needed.
//! This only keeps room for it.

use burn_backend::Backend;
use parking_lot::MutexGuard;

use super::turn::Turn;
use super::{Runtime, State};
use crate::engine::GroupId;

#[derive(Default)]
pub(super) struct Scratch {
    pub reserved: u64,
    /// By the ops that hold leases.
    pub in_use: u64,
    /// Ops that took more than was reserved.
    pub overflows: u64,
}

impl<B: Backend> State<B> {
    /// Forgets what ops have asked for beyond their groups' known needs.
    pub(super) fn reset_scratch(&mut self) {
        self.scratch.reserved = self.commitments(None).scratch_bytes;
    }
}

impl<B: Backend> Runtime<B> {
    /// Returns once an op on `groups` can expand `bytes`, or must go beyond the budget to do so.
    pub(super) fn make_room_to_expand(
        &self,
        state: &mut MutexGuard<State<B>>,
        groups: &[GroupId],
        bytes: u64,
        turn: &mut Turn,
    ) {
        let must_grow = bytes > state.scratch.reserved && state.can_afford(groups, bytes);
        // The other weights can give way only while none is leased.
        while must_grow && turn.is_some() && state.engine.has_leases() {
            self.wait_for_a_lease(state, turn);
        }
        if must_grow && turn.is_some() {
            state.scratch.reserved = bytes;
            self.apply_budget(state);
            self.carry_out_quietly(state);
        }
        let is_short = |it: &Scratch| bytes > 0 && it.in_use + bytes > it.reserved;
        while turn.is_some() && state.scratch.in_use > 0 && is_short(&state.scratch) {
            self.wait_for_a_lease(state, turn);
        }
        state.scratch.overflows += u64::from(is_short(&state.scratch));
    }
}

impl<B: Backend> State<B> {
    fn can_afford(&self, groups: &[GroupId], scratch_bytes: u64) -> bool {
        let Some(budget) = self.budget.fixed() else { return true };
        let own: u64 = groups.iter().map(|group| self.groups[group].spec.bytes).sum();
        self.kept_bytes + scratch_bytes + own.max(self.commitments(None).largest.0) <= budget
    }
}
