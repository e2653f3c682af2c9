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
    /// Whether no more slots will be made.
    is_complete: bool,
    has_a_pinned_one: bool,
}

#[derive(Default)]
pub(in crate::runtime) struct Staging {
    slots: Mutex<Slots>,
    returned: Condvar,
    /// The size of the slots made so far.
    bytes: AtomicU64,
    /// The size of the slots that could not be pinned, whether or not they were kept.
    refused_bytes: AtomicU64,
}

impl Staging {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn refused_bytes(&self) -> u64 {
        self.refused_bytes.load(Relaxed)
    }

    /// Makes every slot now.
    pub(super) fn fill(&self, host: &Host, pin: impl Fn(&Pages)) -> io::Result<()> {
        let mut slots = self.slots.lock();
        while !slots.is_complete {
            self.grow(&mut slots, host, &pin)?;
        }
        Ok(())
    }

    /// Waits for a slot, and makes one while there are too few.
    pub(super) fn take(
        self: &Arc<Self>,
        host: &Host,
        pin: impl FnOnce(&Pages),
    ) -> io::Result<Slot> {
        let mut slots = self.slots.lock();
        if slots.free.is_empty() && !slots.is_complete {
            self.grow(&mut slots, host, pin)?;
        }
        self.returned.wait_while(&mut slots, |it| it.free.is_empty());
        Ok(Slot { pages: slots.free.pop(), ring: self.clone() })
    }

    fn grow(&self, slots: &mut Slots, host: &Host, pin: impl FnOnce(&Pages)) -> io::Result<()> {
        let slot_bytes = host.reads.piece_bytes();
        let pages = host.pages(slot_bytes, None).inspect(pin);
        let is_refused = matches!(pages.as_ref().map(Pages::pinning), Ok(Some(Pinning::Refused)));
        if is_refused {
            self.refused_bytes.fetch_add(slot_bytes as u64, Relaxed);
        }
        // When memory runs out, the ring makes do with the slots that it has. To copy from an
        // unpinned one, a driver needs yet more memory.
        if (is_refused || pages.is_err()) && slots.has_a_pinned_one {
            slots.is_complete = true;
            return Ok(());
        }
        slots.free.push(pages?);
        slots.has_a_pinned_one |= !is_refused;
        slots.made += 1;
        slots.is_complete = slots.made == Host::STAGING_SLOTS;
        self.bytes.fetch_add(slot_bytes as u64, Relaxed);
        Ok(())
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

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;
    use std::thread;

    use super::*;
    use crate::OffloadConfig;

    #[test]
    fn a_ring_that_cannot_pin_another_slot_waits_for_one_that_it_has() {
        let host = Host::new(&OffloadConfig::new(), Default::default()).unwrap();
        let (ring, (refusal, refused)) = (Arc::<Staging>::default(), channel());
        let first = ring.take(&host, |it| it.pin_with(|_| Pinning::Needless)).unwrap();
        let refuse = |pages: &Pages| {
            pages.pin_with(|_| Pinning::Refused);
            refusal.send(()).unwrap();
        };
        thread::scope(|scope| {
            let second = scope.spawn(|| ring.take(&host, refuse).unwrap());
            refused.recv().unwrap();
            drop(first);
            assert!(matches!(second.join().unwrap().pages().pinning(), Some(Pinning::Needless)));
        });
        assert_eq!([ring.bytes(), ring.refused_bytes()], [host.reads.piece_bytes() as u64; 2]);
    }
}
