//! The ring of small pinned buffers that uncached weights pass through.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex};

use crate::storage::{Host, Pages, Pinning};

#[derive(Default)]
struct Slots {
    free: Vec<Pages>,
    made: usize,
}

#[derive(Default)]
pub(in crate::runtime) struct Staging {
    slots: Mutex<Slots>,
    returned: Condvar,
    /// The size of the slots made so far.
    bytes: AtomicU64,
    /// The part that could not be pinned.
    refused_bytes: AtomicU64,
}

impl Staging {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn refused_bytes(&self) -> u64 {
        self.refused_bytes.load(Relaxed)
    }

    /// Waits for a slot, and makes one while there are too few.
    pub(super) fn take(
        self: &Arc<Self>,
        host: &Host,
        pin: impl FnOnce(&Pages),
    ) -> io::Result<Slot> {
        let mut slots = self.slots.lock();
        self.returned
            .wait_while(&mut slots, |it| it.free.is_empty() && it.made == Host::STAGING_SLOTS);
        if slots.free.is_empty() {
            let slot_bytes = host.reads.piece_bytes();
            let pages = host.pages(slot_bytes, None)?;
            pin(&pages);
            if matches!(pages.pinning(), Some(Pinning::Refused)) {
                self.refused_bytes.fetch_add(slot_bytes as u64, Relaxed);
            }
            slots.free.push(pages);
            slots.made += 1;
            self.bytes.fetch_add(slot_bytes as u64, Relaxed);
        }
        Ok(Slot { pages: slots.free.pop(), ring: self.clone() })
    }
}

/// Goes back to the ring when dropped.
pub(super) struct Slot {
    pages: Option<Pages>,
    ring: Arc<Staging>,
}

impl Slot {
    pub fn pages(&mut self) -> &mut Pages {
        self.pages.as_mut().expect("only a drop takes the pages")
    }
}

impl AsRef<[u8]> for Slot {
    fn as_ref(&self) -> &[u8] {
        self.pages.as_deref().expect("only a drop takes the pages")
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.ring.slots.lock().free.extend(self.pages.take());
        self.ring.returned.notify_one();
    }
}
