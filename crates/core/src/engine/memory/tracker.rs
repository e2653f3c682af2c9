//! The lifetime tracker: knows what lies in device memory and when that memory may be reused.
//!
//! ```text
//! free ──fill──▶ filling ──copy ends──▶ ready ──lease──▶ in use
//!   ▲                                     ▲                │ release
//!   └────── evict, behind the fence ── draining ◀──────────┘
//! ```
//!
//! 1. A lease names the copy that fills its group, and the op waits for that copy.
//! 2. Eviction is the only way out of memory. It needs the group to be unleased, fences every
//!    stream that has read it since that stream's last fence, and raises the *barrier* to the
//!    latest fence over its reads. Every later fill or free waits for the barrier.
//! 3. Copies run in order, so a fill never overtakes an earlier one into the same bytes.
//!
//! A read counts from the *end* of its lease: until then the op may not have been queued, and a
//! fence made by another thread could come before it.

use std::collections::BTreeMap;

use super::window::{Slot, Window};
use crate::engine::{Action, BlockId, CopyId, FenceId, GroupId, Location, Stream};

pub(super) struct Placement {
    pub location: Location,
    /// The size of its block if it has one to itself, and otherwise its own.
    pub bytes: u64,
    pub copy: CopyId,
    pub in_window: bool,
    pub ever_leased: bool,
    leases: u32,
    /// Streams whose last read of this group no fence covers yet.
    unfenced: Vec<Stream>,
    /// The fence that covers its reads on all other streams.
    fenced_by: FenceId,
}

#[derive(Default)]
pub(super) struct Tracker {
    placements: Vec<Option<Placement>>,
    window: Option<(BlockId, Window)>,
    /// What each stream has read since its last fence.
    unfenced: BTreeMap<Stream, Vec<GroupId>>,
    barrier: FenceId,
    allocated: u64,
    leases: usize,
    /// Groups that were evicted without ever being used.
    wasted_copies: u64,
    last_block: u64,
    last_fence: FenceId,
    last_copy: CopyId,
    last_window_copy: CopyId,
    actions: Vec<Action>,
}

impl Tracker {
    pub fn placement(&self, group: GroupId) -> Option<&Placement> {
        self.placements.get(group.0)?.as_ref()
    }

    pub fn window(&self) -> Option<&Window> {
        self.window.as_ref().map(|(_, window)| window)
    }

    pub fn allocated(&self) -> u64 {
        self.allocated
    }

    pub fn last_copy(&self) -> CopyId {
        self.last_copy
    }

    pub fn wasted_copies(&self) -> u64 {
        self.wasted_copies
    }

    pub fn has_leases(&self) -> bool {
        self.leases > 0
    }

    pub fn is_leased(&self, group: GroupId) -> bool {
        self.placement(group).is_some_and(|placed| placed.leases > 0)
    }

    /// Whether evicting the group would take a new fence.
    pub fn needs_fence(&self, group: GroupId) -> bool {
        self.placement(group).is_some_and(|placed| !placed.unfenced.is_empty())
    }

    /// Groups that have an allocation to themselves.
    pub fn block_owners(&self) -> impl DoubleEndedIterator<Item = GroupId> + '_ {
        (0..self.placements.len())
            .map(GroupId)
            .filter(|&group| self.placement(group).is_some_and(|placed| !placed.in_window))
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub fn lease(&mut self, group: GroupId) -> (Location, CopyId) {
        self.leases += 1;
        let placed = self.placed(group);
        placed.leases += 1;
        placed.ever_leased = true;
        (placed.location, placed.copy)
    }

    pub fn release(&mut self, group: GroupId, stream: Stream) {
        self.leases -= 1;
        let placed = self.placed(group);
        placed.leases -= 1;
        if !placed.unfenced.contains(&stream) {
            placed.unfenced.push(stream);
            self.unfenced.entry(stream).or_default().push(group);
        }
    }

    /// Adds a fence after the stream's reads so far, unless an earlier fence covers them all.
    pub fn fence(&mut self, stream: Stream) {
        let Some(groups) = self.unfenced.remove(&stream) else { return };
        self.last_fence.0 += 1;
        let fence = self.last_fence;
        for group in groups {
            let placed = self.placed(group);
            placed.unfenced.retain(|&reader| reader != stream);
            placed.fenced_by = fence;
        }
        self.actions.push(Action::Fence { stream, fence });
    }

    pub fn fill_own_block(&mut self, group: GroupId, bytes: u64) {
        let block = self.allocate(bytes);
        self.fill(group, bytes, Location { block, offset: 0 }, false);
    }

    pub fn fill_window(&mut self, group: GroupId, bytes: u64, slot: Slot) {
        let (block, window) = self.window.as_mut().expect("a slot comes from the window");
        let location = Location { block: *block, offset: slot.offset };
        for other in window.insert(slot, bytes, group).collect::<Vec<_>>() {
            self.evict(other);
        }
        self.fill(group, bytes, location, true);
        self.last_window_copy = self.last_copy;
    }

    /// Evicts a group that has a block to itself, and puts one that is no larger in that block.
    pub fn replace(&mut self, evicted: GroupId, group: GroupId, bytes: u64) {
        let placed = self.take(evicted).expect("the evicted group is on the device");
        assert!(!placed.in_window && bytes <= placed.bytes, "the block must hold the group");
        self.fill(group, placed.bytes, placed.location, false);
    }

    /// Takes the group off the device, if it is there.
    pub fn evict(&mut self, group: GroupId) {
        let Some(placed) = self.take(group) else { return };
        match &mut self.window {
            Some((_, window)) if placed.in_window => window.remove(group),
            _ => self.free(placed.location.block, placed.bytes, placed.copy),
        }
    }

    pub fn open_window(&mut self, bytes: u64) {
        assert!(self.window.is_none(), "there is one window at a time");
        self.window = Some((self.allocate(bytes), Window::new(bytes)));
    }

    /// Evicts every group in the window that is not leased.
    pub fn clear_window(&mut self) {
        let Some((_, window)) = &mut self.window else { return };
        window.rewind();
        for other in window.groups().collect::<Vec<_>>() {
            if !self.is_leased(other) {
                self.evict(other);
            }
        }
    }

    /// Frees the window unless a group in it is leased.
    pub fn close_window(&mut self) {
        let is_idle = |window: &Window| !window.groups().any(|other| self.is_leased(other));
        if self.window().is_some_and(is_idle) {
            self.clear_window();
            if let Some((block, window)) = self.window.take() {
                self.free(block, window.bytes, self.last_window_copy);
            }
        }
    }

    /// Removes the group, and makes the next fill or free wait for a fence that covers all its
    /// reads.
    fn take(&mut self, group: GroupId) -> Option<Placement> {
        while let Some(&reader) = self.placement(group)?.unfenced.first() {
            self.fence(reader);
        }
        let placed = self.placements[group.0].take()?;
        assert_eq!(placed.leases, 0, "a leased group must not be evicted");
        self.barrier = self.barrier.max(placed.fenced_by);
        self.wasted_copies += u64::from(!placed.ever_leased);
        Some(placed)
    }

    fn placed(&mut self, group: GroupId) -> &mut Placement {
        self.placements[group.0].as_mut().expect("a leased or unfenced group is on the device")
    }

    fn allocate(&mut self, bytes: u64) -> BlockId {
        self.last_block += 1;
        self.allocated += bytes;
        let block = BlockId(self.last_block);
        self.actions.push(Action::Allocate { block, bytes });
        block
    }

    fn free(&mut self, block: BlockId, bytes: u64, last_copy: CopyId) {
        self.allocated -= bytes;
        self.actions.push(Action::Free { block, after: self.barrier, last_copy });
    }

    fn fill(&mut self, group: GroupId, bytes: u64, location: Location, in_window: bool) {
        self.last_copy.0 += 1;
        let copy = self.last_copy;
        if self.placements.len() <= group.0 {
            self.placements.resize_with(group.0 + 1, || None);
        }
        self.placements[group.0] = Some(Placement {
            location,
            bytes,
            copy,
            in_window,
            ever_leased: false,
            leases: 0,
            unfenced: Vec::new(),
            fenced_by: FenceId::default(),
        });
        self.actions.push(Action::Fill { copy, group, location, after: self.barrier });
    }
}
