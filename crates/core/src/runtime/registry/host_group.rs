//! A group's weights on the host, and the copies in RAM of those that are in files.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::storage::{HostWeight, InMemory, Pages};

pub(in crate::runtime) struct HostGroup {
    name: Arc<str>,
    members: Vec<Arc<Member>>,
    device_bytes: u64,
    /// Every op on a weight asks this, so it is kept outside the state's lock.
    is_oversized: AtomicBool,
}

pub(in crate::runtime) struct Member {
    /// From the group's start on the device.
    offset: u64,
    weight: Arc<HostWeight>,
    cache: Mutex<Cache>,
}

/// Whether a weight that is in a file has a copy in RAM.
#[derive(Default)]
enum Cache {
    #[default]
    Unwanted,
    /// It gets one when it next streams.
    Wanted,
    Held(Arc<Pages>),
}

impl Member {
    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn weight(&self) -> &Arc<HostWeight> {
        &self.weight
    }

    pub fn bytes(&self) -> u64 {
        self.weight.form().byte_len() as u64
    }

    /// The memory that it has to itself, if any.
    pub fn pages(&self) -> Option<Arc<Pages>> {
        match &*self.cache.lock() {
            Cache::Held(pages) => Some(pages.clone()),
            _ => self.weight.pages().cloned(),
        }
    }

    /// Returns `None` if its bytes must be read or gathered first.
    pub fn in_memory(&self) -> Option<InMemory> {
        match &*self.cache.lock() {
            Cache::Held(pages) => Some((pages.clone(), vec![(0, pages.share())])),
            _ => self.weight.in_memory(),
        }
    }

    pub fn wants_cache(&self) -> bool {
        matches!(*self.cache.lock(), Cache::Wanted)
    }

    /// Keeps `pages` as its copy in RAM, if one is still wanted.
    pub fn offer_cache(&self, pages: &Arc<Pages>) {
        if let cache @ Cache::Wanted = &mut *self.cache.lock() {
            *cache = Cache::Held(pages.clone());
        }
    }
}

impl HostGroup {
    /// Lays the weights end to end.
    pub(super) fn new<'a>(name: &str, weights: impl Iterator<Item = &'a Arc<HostWeight>>) -> Self {
        let mut device_bytes = 0;
        let place = |weight: &Arc<HostWeight>| {
            let offset = device_bytes;
            device_bytes += weight.form().device_bytes();
            Arc::new(Member { offset, weight: weight.clone(), cache: Mutex::default() })
        };
        let members = weights.map(place).collect();
        Self { name: name.into(), members, device_bytes, is_oversized: false.into() }
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn members(&self) -> &[Arc<Member>] {
        &self.members
    }

    pub fn is_oversized(&self) -> bool {
        self.is_oversized.load(Relaxed)
    }

    pub(super) fn set_oversized(&self, is_oversized: bool) {
        self.is_oversized.store(is_oversized, Relaxed);
    }

    pub(super) fn device_bytes(&self) -> u64 {
        self.device_bytes
    }

    pub fn bytes(&self) -> u64 {
        self.members.iter().map(|member| member.bytes()).sum()
    }

    pub(super) fn file_bytes(&self) -> u64 {
        self.in_files().map(|member| member.bytes()).sum()
    }

    pub(super) fn is_cached(&self) -> bool {
        self.in_files().any(|member| !matches!(*member.cache.lock(), Cache::Unwanted))
    }

    pub(super) fn set_cached(&self, is_cached: bool) {
        for member in self.in_files() {
            let mut cache = member.cache.lock();
            match (&*cache, is_cached) {
                (Cache::Unwanted, true) => *cache = Cache::Wanted,
                (_, false) => *cache = Cache::Unwanted,
                _ => {}
            }
        }
    }

    fn in_files(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.members.iter().filter(|member| member.weight.is_in_file())
    }
}
