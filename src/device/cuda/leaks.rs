//! Takes blocks back from Fusion after a panic.
//!
//! Fusion never drops the operands of an op that panics, as a matmul of unequal shapes does. One
//! such view of a weight would hold its whole block for as long as the process lives.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cubecl::server::Handle;
use parking_lot::Mutex;

use super::{ALLOCATING_STREAM, Cuda};

#[derive(Default)]
pub(super) struct Leaks {
    has_panicked: AtomicBool,
    /// The handle keeps the addresses from going to a new block meanwhile.
    dropped: Mutex<Vec<(Handle, Range<u64>)>>,
}

impl Leaks {
    pub fn note_panic(&self) {
        self.has_panicked.store(true, Relaxed);
    }

    pub fn note_drop(&self, block: &Handle, addresses: Range<u64>) {
        if self.has_panicked.load(Relaxed) {
            self.dropped.lock().push((block.clone(), addresses));
        }
    }
}

impl Cuda {
    /// Every op that read a dropped block has run by now, so a tensor of Fusion's that still lies
    /// in one has leaked.
    pub(super) fn drop_leaked_tensors(&self) {
        let dropped = std::mem::take(&mut *self.leaks.dropped.lock());
        if dropped.is_empty() {
            return;
        }
        let client = self.client.clone();
        self.kind.forget_tensors(move |tensor| {
            let is_dropped = |address| dropped.iter().any(|(_, block)| block.contains(&address));
            tensor.stream == ALLOCATING_STREAM
                && client.get_resource(tensor.clone()).is_ok_and(|it| is_dropped(it.resource().ptr))
        });
    }
}
