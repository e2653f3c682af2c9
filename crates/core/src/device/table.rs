//! A block of the portable transport. It is no allocation: each weight in it becomes an ordinary
//! tensor, which the backend keeps alive for as long as an op needs it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{Chunk, Signal, signalled};

/// `U` is an uploaded weight. Those are made and dropped on the threads of ops, since a backend may
/// queue by thread.
pub struct Table<U> {
    slots: Mutex<BTreeMap<u64, Arc<Slot<U>>>>,
    overwritten: Mutex<Vec<Arc<Slot<U>>>>,
}

pub struct Slot<U> {
    len: u64,
    /// The weight's bytes, until it is uploaded. Dropping them then keeps a weight from being held
    /// twice.
    bytes: Mutex<Bytes>,
    uploaded: OnceLock<U>,
}

impl<U> Default for Table<U> {
    fn default() -> Self {
        Self { slots: Mutex::default(), overwritten: Mutex::default() }
    }
}

impl<U> Table<U> {
    pub fn write(&self, Chunk { offset, bytes }: Chunk) -> Signal {
        let (mut slots, len) = (self.slots.lock(), bytes.len() as u64);
        while let Some((&start, slot)) = slots.range(..offset + len).next_back()
            && start + slot.len > offset
        {
            self.overwritten.lock().extend(slots.remove(&start));
        }
        let slot = Slot { len, bytes: Mutex::new(bytes), uploaded: OnceLock::new() };
        slots.insert(offset, Arc::new(slot));
        signalled(())
    }

    /// Also drops what has been overwritten, so call it on an op's thread.
    pub fn slot(&self, offset: u64) -> Arc<Slot<U>> {
        drop(std::mem::take(&mut *self.overwritten.lock()));
        self.slots.lock()[&offset].clone()
    }
}

impl<U> Slot<U> {
    /// Empty once the weight has been uploaded.
    pub fn bytes(&self) -> Bytes {
        self.bytes.lock().clone()
    }

    pub fn get(&self) -> Option<&U> {
        self.uploaded.get()
    }

    pub fn uploaded(&self, upload: impl FnOnce(Bytes) -> U) -> &U {
        let uploaded = self.uploaded.get_or_init(|| upload(self.bytes()));
        *self.bytes.lock() = Bytes::new();
        uploaded
    }
}
