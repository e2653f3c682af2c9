//! Permission to wait for other threads' leases.

use std::time::Duration;

use burn_backend::Backend;
use parking_lot::MutexGuard;

use super::{Runtime, State, lease};

/// A rayon worker that an op may need stops waiting once no lease has ended for this long.
const PATIENCE: Duration = Duration::from_millis(250);

/// A thread without it never waits, and goes beyond the budget instead. One that holds a lease
/// never gets it, so no two threads can wait for each other.
pub(super) type Turn<'a> = Option<MutexGuard<'a, ()>>;

impl<B: Backend> Runtime<B> {
    pub(super) fn take_turn(&self) -> Turn<'_> {
        self.rayon.note_caller();
        while !lease::is_held_by_this_thread() {
            match self.turnstile.try_lock_for(PATIENCE) {
                None if self.rayon.may_be_needed() => break,
                None => {}
                turn => return turn,
            }
        }
        None
    }

    /// Waits until a lease ends, or a while. The turn is given up if waiting on could deadlock.
    pub(super) fn wait_for_a_lease(&self, state: &mut MutexGuard<State<B>>, turn: &mut Turn) {
        if self.lease_ended.wait_for(state, PATIENCE).timed_out() && self.rayon.may_be_needed() {
            *turn = None;
        }
    }
}
