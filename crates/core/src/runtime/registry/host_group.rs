//! A group's weights on the host, and the copies in RAM of those that are in files.

use std::sync::Arc;

use parking_lot::Mutex;

use super::GroupContents;
use crate::storage::{HostWeight, Pages};

pub(in crate::runtime) struct HostGroup {
    name: Arc<str>,
    members: Vec<Arc<Member>>,
    device_bytes: u64,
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

    pub fn weight(&self) -> &HostWeight {
        &self.weight
    }

    pub fn bytes(&self) -> u64 {
        self.weight.form().byte_len() as u64
    }

    /// Absent if it is only in a file.
    pub fn pages(&self) -> Option<Arc<Pages>> {
        match &*self.cache.lock() {
            Cache::Held(pages) => Some(pages.clone()),
            _ => self.weight.pages().cloned(),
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
    pub(super) fn new(contents: &GroupContents) -> Self {
        let mut device_bytes = 0;
        let place = |(_, weight): &(String, Arc<HostWeight>)| {
            let offset = device_bytes;
            device_bytes += weight.form().device_bytes();
            Arc::new(Member { offset, weight: weight.clone(), cache: Mutex::default() })
        };
        let members = contents.weights.iter().map(place).collect();
        Self { name: contents.name.as_str().into(), members, device_bytes }
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn members(&self) -> &[Arc<Member>] {
        &self.members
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
        self.members.iter().filter(|member| member.weight.pages().is_none())
    }
}
