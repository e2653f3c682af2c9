//! Tells the user how far a load has come.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// How far a load has come, counted in the elements of the model's float weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadProgress {
    /// Elements on the host so far.
    pub done: u64,
    /// Elements in all. The last call has `done == total`.
    pub total: u64,
}

pub type ProgressCallback = Arc<dyn Fn(LoadProgress) + Send + Sync>;

/// Clones share their count.
#[derive(Clone)]
pub struct Progress {
    callback: ProgressCallback,
    done: Arc<AtomicU64>,
    total: u64,
}

impl Progress {
    pub fn new(callback: ProgressCallback, total: u64) -> Self {
        Self { callback, total, done: Arc::default() }
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn add(&self, elements: u64) {
        let done = self.done.fetch_add(elements, Ordering::Relaxed) + elements;
        (self.callback)(LoadProgress { done: done.min(self.total), total: self.total });
    }

    pub fn finish(&self) {
        self.add(self.total);
    }
}
