//! Says which threads may wait for others' leases, so that no two wait for each other.

use std::cell::Cell;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::op_pool::{OpKind, Placement, RayonGuard};

/// A rayon worker that an op may need stops waiting once no lease has ended for this long.
const MAX_WAIT: Duration = Duration::from_millis(250);
/// How often a thread that waits for another stream looks whether that has gone idle.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

thread_local! {
    static LEASES_HELD: Cell<u32> = const { Cell::new(0) };
}

/// Permission to wait for leases to end. A thread without it goes beyond the budget instead.
pub(super) type Permit<'a> = Option<MutexGuard<'a, ()>>;

pub(super) struct Waiting {
    /// Held while waiting for leases to end, so that new ones cannot starve the waiter.
    wait_lock: Mutex<()>,
    lease_ended: Condvar,
    rayon: RayonGuard,
}

impl Waiting {
    pub fn new(computes_on_host: bool) -> Self {
        Self {
            wait_lock: Mutex::new(()),
            lease_ended: Condvar::new(),
            rayon: RayonGuard::new(computes_on_host),
        }
    }

    /// Returns `None` on a thread that holds a lease, since it would wait for itself.
    pub fn permit(&self) -> Permit<'_> {
        self.rayon.note_caller();
        while LEASES_HELD.get() == 0 {
            match self.wait_lock.try_lock_for(MAX_WAIT) {
                None if self.rayon.may_be_needed() => break,
                None => {}
                permit => return permit,
            }
        }
        None
    }

    /// Waits until a lease ends, or a while. The permit is given up if waiting on could deadlock.
    pub fn wait_for_a_lease<S>(&self, state: &mut MutexGuard<S>, permit: &mut Permit) {
        if self.lease_ended.wait_for(state, MAX_WAIT).timed_out() && self.rayon.may_be_needed() {
            *permit = None;
        }
    }

    pub fn wait_briefly<S>(&self, state: &mut MutexGuard<S>) {
        self.lease_ended.wait_for(state, POLL_INTERVAL);
    }

    pub fn wake_all(&self) {
        self.lease_ended.notify_all();
    }

    /// Says where the lease's op must run. Pair it with [`end_lease`](Self::end_lease).
    pub fn begin_lease(&self, kind: OpKind) -> Placement {
        LEASES_HELD.set(LEASES_HELD.get() + 1);
        self.rayon.begin(kind)
    }

    pub fn end_lease(&self, placement: Placement) {
        LEASES_HELD.set(LEASES_HELD.get() - 1);
        self.rayon.end(placement);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_holds_a_lease_of_any_runtime_may_not_wait() {
        let [first, second] = [false; 2].map(Waiting::new);
        let placement = first.begin_lease(OpKind::Builtin);
        assert!(first.permit().is_none() && second.permit().is_none());
        first.end_lease(placement);
        assert!(first.permit().is_some() && second.permit().is_some());
    }
}
