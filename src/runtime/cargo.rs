//! A group's weights on the host, and the copies of them that are kept in RAM.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::storage::{HostWeight, Pages};

pub(super) struct Cargo {
    pub name: Arc<str>,
    pub items: Vec<Arc<Item>>,
}

pub(super) struct Item {
    /// From the group's start.
    pub offset: u64,
    pub weight: Arc<HostWeight>,
    pub cache: Mutex<Cache>,
}

/// Whether a weight that is in a file has a copy in RAM.
#[derive(Clone, Default)]
pub(super) enum Cache {
    #[default]
    Unwanted,
    /// It gets one when it next streams.
    Wanted,
    Held(Arc<Pages>),
}

impl Item {
    pub fn bytes(&self) -> u64 {
        self.weight.form().len() as u64
    }

    pub fn pages(&self) -> Option<Arc<Pages>> {
        match &*self.cache.lock() {
            Cache::Held(pages) => Some(pages.clone()),
            _ => self.weight.pages().cloned(),
        }
    }
}

impl Cargo {
    pub fn bytes(&self) -> u64 {
        self.items.iter().map(|item| item.bytes()).sum()
    }

    fn in_files(&self) -> impl Iterator<Item = &Arc<Item>> {
        self.items.iter().filter(|item| item.weight.pages().is_none())
    }

    pub fn file_bytes(&self) -> u64 {
        self.in_files().map(|item| item.bytes()).sum()
    }

    pub fn is_cached(&self) -> bool {
        self.in_files().any(|item| !matches!(*item.cache.lock(), Cache::Unwanted))
    }

    pub fn set_cached(&self, is_cached: bool) {
        for item in self.in_files() {
            let mut cache = item.cache.lock();
            match (&*cache, is_cached) {
                (Cache::Unwanted, true) => *cache = Cache::Wanted,
                (_, false) => *cache = Cache::Unwanted,
                _ => {}
            }
        }
    }
}
