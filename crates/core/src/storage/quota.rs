//! Counts the host memory that weights take.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Quota {
    capacity: u64,
    used: AtomicU64,
    peak: AtomicU64,
}

impl Quota {
    pub fn new(capacity: u64) -> Arc<Self> {
        Arc::new(Self { capacity, ..Self::default() })
    }

    /// Returns `None` if it would go over the capacity.
    pub fn reserve(self: &Arc<Self>, bytes: u64) -> Option<Reservation> {
        let add = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= self.capacity);
        let before = self.used.fetch_update(Relaxed, Relaxed, add).ok()?;
        self.peak.fetch_max(before + bytes, Relaxed);
        Some(Reservation { quota: self.clone(), bytes })
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
    }
}

pub struct Reservation {
    quota: Arc<Quota>,
    bytes: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.quota.used.fetch_sub(self.bytes, Relaxed);
    }
}
