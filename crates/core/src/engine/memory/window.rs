//! The allocation that streamed groups take turns in.

use std::ops::Range;

use crate::engine::GroupId;

/// A place in the window. It is valid only until the window changes.
pub(in crate::engine) struct Slot {
    pub offset: u64,
    /// The entries that must be evicted from it first.
    entries: Range<usize>,
}

struct Entry {
    place: Range<u64>,
    group: GroupId,
}

/// The ring buffer that streamed groups take turns in. Unlike a plain ring, it can skip over groups
/// that may not be evicted yet.
pub(in crate::engine) struct Window {
    pub bytes: u64,
    /// In the order of their places.
    entries: Vec<Entry>,
    /// The end of the newest entry. The oldest lie just beyond it.
    head: u64,
}

impl Window {
    pub fn new(bytes: u64) -> Self {
        Self { bytes, entries: Vec::new(), head: 0 }
    }

    pub fn groups(&self) -> impl Iterator<Item = GroupId> + '_ {
        self.entries.iter().map(|entry| entry.group)
    }

    /// The first place after the head, going round, where every entry may be evicted.
    pub fn find_slot(&self, bytes: u64, may_evict: impl Fn(GroupId) -> bool) -> Option<Slot> {
        self.slot_from(self.head, bytes, &may_evict)
            .or_else(|| self.slot_from(0, bytes, &may_evict))
    }

    fn slot_from(
        &self,
        offset: u64,
        bytes: u64,
        may_evict: impl Fn(GroupId) -> bool,
    ) -> Option<Slot> {
        let first = self.entries.partition_point(|entry| entry.place.start < offset);
        let mut slot = Slot { offset, entries: first..first };
        for Entry { place, group } in &self.entries[first..] {
            if place.start >= slot.offset + bytes {
                break;
            }
            slot.entries.end += 1;
            if !may_evict(*group) {
                (slot.offset, slot.entries.start) = (place.end, slot.entries.end);
            }
        }
        (slot.offset + bytes <= self.bytes).then_some(slot)
    }

    /// Returns the groups that are evicted.
    pub fn insert(
        &mut self,
        slot: Slot,
        bytes: u64,
        group: GroupId,
    ) -> impl Iterator<Item = GroupId> + '_ {
        self.head = slot.offset + bytes;
        let entry = Entry { place: slot.offset..self.head, group };
        self.entries.splice(slot.entries, [entry]).map(|entry| entry.group)
    }

    /// A copy in which groups have other ids. Those that get none are left out.
    pub fn renumbered(&self, new_id: impl Fn(GroupId) -> Option<GroupId>) -> Self {
        let entry = |it: &Entry| Some(Entry { place: it.place.clone(), group: new_id(it.group)? });
        Self { entries: self.entries.iter().filter_map(entry).collect(), ..*self }
    }

    pub fn remove(&mut self, group: GroupId) {
        self.entries.retain(|entry| entry.group != group);
    }

    /// Makes the next search begin at the start, so that groups pack without a gap.
    pub fn rewind(&mut self) {
        self.head = 0;
    }
}
