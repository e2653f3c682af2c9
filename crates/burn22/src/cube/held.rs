//! Counts the weights that the program holds beyond the budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cubecl::server::Handle;
use parking_lot::Mutex;

pub(crate) struct Held {
    /// Each handle, with whether a sweep has already found the program holding it.
    watched: Mutex<Vec<(Handle, bool)>>,
    count: Arc<AtomicU64>,
}

impl Held {
    pub fn new(count: Arc<AtomicU64>) -> Self {
        Self { watched: Mutex::default(), count }
    }

    /// The program should be done with this by the time it asks for the next weight.
    pub fn watch(&self, handle: Handle) {
        self.watched.lock().push((handle, false));
    }

    /// Counts the weights that the program still holds. Call it from Fusion's queue as each weight
    /// arrives. The op on the last weight may not have dropped it yet, so a weight counts only when
    /// a second sweep finds it held.
    pub fn sweep(&self) {
        self.watched.lock().retain_mut(|(handle, was_held)| {
            let (is_held, was_held) = (!handle.can_mut(), std::mem::replace(was_held, true));
            self.count.fetch_add(u64::from(is_held && was_held), Relaxed);
            is_held && !was_held
        });
    }

    /// Counts it at once, if it is held.
    pub fn count(&self, handle: &Handle) {
        self.count.fetch_add(u64::from(!handle.can_mut()), Relaxed);
    }

    pub fn clear(&self) {
        self.watched.lock().clear();
    }
}
