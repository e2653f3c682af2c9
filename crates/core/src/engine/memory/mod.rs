//! Finds room for groups within the budget, and chooses what to evict for them.

mod cache;
mod ranking;
mod tracker;
mod window;

use std::collections::BTreeSet;

pub use cache::CacheSummary;
pub use ranking::Ranking;
pub(super) use window::Window;

use super::families::Families;
use super::groups::Groups;
use super::{Action, CopyId, Grant, GroupId, Stream};
use cache::Cache;
use tracker::Tracker;

/// A miss picks its victim among the `1 + cached / 32` coldest groups, at most 12. Having a choice
/// lets it take one whose reads are fenced already, and whose block has the right size.
const CACHED_FOR_A_CANDIDATE: usize = 32;
const MAX_CANDIDATES: usize = 12;
/// A miss reuses its victim's block if at most an eighth of it would be wasted.
const WASTE_DIVISOR: u64 = 8;
/// With a sparse group, at most this many that are sure to follow it are copied too.
const MAX_FOLLOWERS: usize = 3;
/// A fence may block its caller until the backend has launched all that is queued, which can take
/// this many seconds. A shorter copy is better made during those launches.
const STALL_WORTH_A_FENCE: f64 = 500e-6;

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Uses that found their group prefetched.
    pub hits: u64,
    /// Uses that had to ask for their group.
    pub misses: u64,
    pub wrong_guesses: u64,
    pub wasted_copies: u64,
    /// Allocations beyond the budget.
    pub overflows: u64,
    pub plans: u64,
}

/// What may be evicted to make room. Nothing that is leased or `needed` by the op ever is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Evictable {
    /// Groups that no stream expects, and whose reads are fenced already.
    FencedOnly,
    /// Groups that no stream expects.
    Unwanted,
    /// Prefetched and resident groups too.
    Anything,
}

#[derive(Default)]
pub struct Memory {
    budget: u64,
    /// Whether only the groups of the present op may be on the device.
    is_on_demand: bool,
    /// The window's planned size.
    window_bytes: u64,
    tracker: Tracker,
    /// Groups with an allocation of their own that the plan does not give them. They stay until
    /// their memory is needed.
    unplanned: BTreeSet<GroupId>,
    /// Sparse groups, each with an allocation of its own, in whatever memory the plan leaves free.
    cache: Cache,
    is_trimmed: bool,
    last_finished_copy: CopyId,
    counters: Counters,
}

impl Memory {
    pub fn new(budget: u64, is_on_demand: bool) -> Self {
        Self { budget, is_on_demand, ..Self::default() }
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    pub fn set_budget(&mut self, budget: u64) {
        self.budget = budget;
    }

    pub fn is_over_budget(&self) -> bool {
        self.tracker.allocated() > self.budget
    }

    pub fn window_bytes(&self) -> u64 {
        self.window_bytes
    }

    pub(super) fn window(&self) -> Option<&Window> {
        self.tracker.window()
    }

    pub fn contains(&self, group: GroupId) -> bool {
        self.tracker.placement(group).is_some()
    }

    pub fn has_leases(&self) -> bool {
        self.tracker.has_leases()
    }

    pub fn last_finished_copy(&self) -> CopyId {
        self.last_finished_copy
    }

    pub fn queued_copies(&self) -> u64 {
        self.tracker.last_copy().0 - self.last_finished_copy.0
    }

    pub fn counters(&self) -> Counters {
        Counters { wasted_copies: self.tracker.wasted_copies(), ..self.counters }
    }

    /// The cache's clock, which advances about once a step.
    pub fn lap(&self) -> u64 {
        self.cache.lap()
    }

    /// Returns `None` unless an eighth of the weights or more are sparse.
    pub fn cache_summary(&self, groups: &Groups) -> Option<CacheSummary> {
        let is_in_use = groups.iter().any(|group| group.is_sparse && !group.is_resident())
            && groups.cacheable_bytes() >= groups.total_bytes() / 8;
        self.cache.summary().filter(|_| is_in_use)
    }

    /// Counts a use of a sparse group, and says whether that begins a new lap of the cache.
    pub fn note_sparse_use(&mut self, group: GroupId, groups: &Groups) -> bool {
        let is_hit = self.tracker.placement(group).is_some_and(|placed| placed.ever_leased);
        self.cache.note_use(group, groups[group].bytes, is_hit)
    }

    pub fn copy_finished(&mut self, copy: CopyId) {
        self.last_finished_copy = copy;
    }

    pub fn fence(&mut self, stream: Stream) {
        self.tracker.fence(stream);
    }

    pub fn clear_window(&mut self) {
        self.tracker.clear_window();
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        self.tracker.take_actions()
    }

    /// Takes note of a new plan, whose residents `groups` has already. Nothing moves yet.
    pub fn follow_plan(&mut self, window_bytes: u64, groups: &Groups) {
        self.window_bytes = window_bytes;
        for group in self.tracker.block_owners().collect::<Vec<_>>() {
            self.note_block_owner(group, groups);
        }
        let residents: u64 = groups.iter().filter(|it| it.is_resident()).map(|it| it.bytes).sum();
        self.cache.set_capacity(self.budget.saturating_sub(residents + window_bytes));
        self.is_trimmed = false;
    }

    /// Puts all of `needed` on the device and leases them. Fails only if `may_wait` and another
    /// lease is in the way.
    pub fn lease(&mut self, needed: &[GroupId], may_wait: bool, groups: &Groups) -> Option<Grant> {
        if !self.is_trimmed {
            self.trim(needed, groups);
        }
        let copies_before = self.tracker.last_copy();
        self.admit(needed, may_wait, groups).then_some(())?;

        let mut grant = Grant { locations: Vec::new(), ready_after: CopyId::default() };
        for &group in needed {
            let placed = self.tracker.placement(group).expect("the group was admitted");
            let in_window = placed.in_window;
            self.counters.misses += u64::from(placed.copy > copies_before);
            self.counters.hits += u64::from(placed.copy <= copies_before && !placed.ever_leased);
            let (location, copy) = self.tracker.lease(group);
            grant.locations.push((location, in_window));
            grant.ready_after = grant.ready_after.max(copy);
        }
        Some(grant)
    }

    /// Returns how many of their bytes lie in the window.
    pub fn release(&mut self, stream: Stream, leased: &[GroupId]) -> u64 {
        let release = |&group| {
            self.tracker.release(group, stream);
            self.tracker.placement(group).filter(|it| it.in_window).map_or(0, |it| it.bytes)
        };
        leased.iter().map(release).sum()
    }

    /// Starts copying the group in, if there is room for it.
    pub(super) fn place(
        &mut self,
        group: GroupId,
        evictable: Evictable,
        needed: &[GroupId],
        groups: &Groups,
    ) -> bool {
        let bytes = groups[group].bytes;
        if groups[group].is_sparse
            && !self.unplanned.iter().any(|&it| self.may_evict(it, evictable, needed, groups))
            && self.take_over_block(group, needed, groups)
        {
            return true;
        }
        if groups[group].is_resident() || groups[group].is_sparse || bytes > self.window_bytes {
            let fits = self.make_room(bytes, evictable, needed, groups);
            if fits {
                self.fill_own_block(group, groups);
            }
            return fits;
        }
        if self.tracker.window().is_none() {
            if !self.make_room(self.window_bytes, evictable, needed, groups) {
                return false;
            }
            self.tracker.open_window(self.window_bytes);
        }
        let may_evict = |other| self.may_evict(other, evictable, needed, groups);
        let slot = self.tracker.window().and_then(|window| window.find_slot(bytes, may_evict));
        slot.map(|slot| self.tracker.fill_window(group, bytes, slot)).is_some()
    }

    /// Starts copying the sparse groups that are sure to follow `group`, if that evicts only cold
    /// ones.
    pub(super) fn prefetch_followers(
        &mut self,
        group: GroupId,
        families: &Families,
        groups: &Groups,
    ) {
        if !groups[group].is_sparse {
            return;
        }
        let mut chain = vec![group];
        while chain.len() <= MAX_FOLLOWERS
            && let Some(next) = families.sure_follower(chain[chain.len() - 1], groups)
        {
            let is_coming = self.contains(next)
                || match self.has_room(groups[next].bytes) {
                    true => self.place(next, Evictable::FencedOnly, &chain, groups),
                    false => self.take_over_block(next, &chain, groups),
                };
            if !is_coming {
                return;
            }
            chain.push(next);
        }
    }

    /// Whether to fence the stream before an op waits for this grant. A backend queues ops lazily,
    /// and without a fence they would not start until the wait is over.
    pub fn should_fence_before(
        &self,
        grant: &Grant,
        needed: &[GroupId],
        link_speed: f64,
        groups: &Groups,
    ) -> bool {
        if grant.ready_after <= self.last_finished_copy {
            return false;
        }
        // A planned group always gets the fence, because its timing starts there.
        let bytes: u64 = needed.iter().map(|&group| groups[group].bytes).sum();
        let is_short_miss = needed.iter().all(|&group| groups[group].is_sparse)
            && self.queued_copies() <= 1 + MAX_FOLLOWERS as u64
            && (bytes as f64) < STALL_WORTH_A_FENCE * link_speed;
        // The next misses need victims whose reads are fenced, which a fence now would provide.
        let fenced = self.candidates().filter(|&it| !self.tracker.needs_fence(it)).count();
        !is_short_miss || (fenced < MAX_FOLLOWERS && 2 * fenced < self.candidates().len())
    }

    /// Frees what the plan has no place for, as far as leases allow.
    pub fn trim(&mut self, needed: &[GroupId], groups: &Groups) {
        if self.tracker.window().is_some_and(|window| window.bytes != self.window_bytes) {
            self.tracker.close_window();
        }
        for group in if self.is_on_demand { self.unplanned.clone() } else { BTreeSet::new() } {
            if self.may_evict(group, Evictable::Anything, needed, groups) {
                self.evict(group);
            }
        }
        self.is_trimmed = self.make_room(0, Evictable::Anything, needed, groups)
            && (self.unplanned.is_empty() || !self.is_on_demand)
            && self.tracker.window().is_none_or(|window| window.bytes == self.window_bytes);
    }

    /// Leased groups stay.
    pub fn evict_all(&mut self) {
        self.tracker.close_window();
        for group in self.tracker.block_owners().collect::<Vec<_>>() {
            self.evict_unless_leased(group);
        }
    }

    pub fn evict_unless_leased(&mut self, group: GroupId) {
        if self.contains(group) && !self.tracker.is_leased(group) {
            self.evict(group);
        }
    }

    /// Evicts a group for good, and frees the window if that leaves it empty.
    pub fn remove(&mut self, group: GroupId) {
        self.evict(group);
        self.cache.forget(group);
        if self.tracker.window().is_some_and(|window| window.groups().next().is_none()) {
            self.tracker.close_window();
        }
    }

    fn evict(&mut self, group: GroupId) {
        self.tracker.evict(group);
        self.unplanned.remove(&group);
        self.cache.contents.remove(group);
    }

    fn has_room(&self, bytes: u64) -> bool {
        self.tracker.allocated() + bytes <= self.budget
    }

    /// The cached groups whose blocks a miss may take over.
    fn candidates(&self) -> impl ExactSizeIterator<Item = GroupId> + '_ {
        let coldest = self.cache.contents.coldest();
        let count = (1 + coldest.len() / CACHED_FOR_A_CANDIDATE).min(MAX_CANDIDATES);
        coldest.take(count)
    }

    /// Gives a sparse group that finds the budget full the block of a cold one.
    fn take_over_block(&mut self, group: GroupId, needed: &[GroupId], groups: &Groups) -> bool {
        let bytes = groups[group].bytes;
        if groups[group].is_resident() || self.has_room(bytes) {
            return false;
        }
        let suits = |&other: &GroupId| {
            let sizes = bytes..=bytes + bytes / WASTE_DIVISOR;
            self.tracker.placement(other).is_some_and(|placed| sizes.contains(&placed.bytes))
                && self.may_evict(other, Evictable::Unwanted, needed, groups)
        };
        let evicted =
            self.candidates().filter(suits).min_by_key(|&it| self.tracker.needs_fence(it));
        let Some(evicted) = evicted else { return false };
        self.cache.contents.remove(evicted);
        self.tracker.replace(evicted, group, bytes);
        self.note_block_owner(group, groups);
        true
    }

    /// Records whether a group that has an allocation of its own is resident, cached or unplanned.
    fn note_block_owner(&mut self, group: GroupId, groups: &Groups) {
        self.unplanned.remove(&group);
        self.cache.contents.remove(group);
        let bytes = self.tracker.placement(group).expect("it is on the device").bytes;
        match (groups[group].is_resident(), groups[group].is_sparse) {
            (true, _) => {}
            (false, true) => self.cache.contents.insert(group, bytes),
            (false, false) => {
                self.unplanned.insert(group);
                self.is_trimmed = false;
            }
        }
    }

    fn admit(&mut self, needed: &[GroupId], may_wait: bool, groups: &Groups) -> bool {
        if self.place_all(needed, groups) {
            return true;
        }
        if may_wait && self.tracker.has_leases() {
            return false;
        }
        // One of the op's own groups may be splitting the window's free space.
        self.tracker.clear_window();
        if self.place_all(needed, groups) {
            return true;
        }

        self.tracker.close_window();
        for &group in needed {
            if !self.contains(group) {
                if !self.make_room(groups[group].bytes, Evictable::Anything, needed, groups) {
                    self.counters.overflows += 1;
                }
                self.fill_own_block(group, groups);
            }
        }
        true
    }

    fn place_all(&mut self, needed: &[GroupId], groups: &Groups) -> bool {
        needed.iter().all(|&group| {
            self.contains(group)
                || self.place(group, Evictable::Unwanted, needed, groups)
                || self.place(group, Evictable::Anything, needed, groups)
        })
    }

    fn fill_own_block(&mut self, group: GroupId, groups: &Groups) {
        self.tracker.fill_own_block(group, groups[group].bytes);
        self.note_block_owner(group, groups);
    }

    /// Frees allocations until `bytes` more fit the budget, and says whether they do.
    fn make_room(
        &mut self,
        bytes: u64,
        evictable: Evictable,
        needed: &[GroupId],
        groups: &Groups,
    ) -> bool {
        let fits = |memory: &Self| memory.has_room(bytes);
        if fits(self) {
            return true;
        }
        let mut candidates: Vec<_> = self.unplanned.iter().copied().collect();
        // The runtime can reuse a freed block for a group of the same size, with no driver call.
        candidates.sort_by_key(|&group| groups[group].bytes != bytes);
        let may_go = |&group: &GroupId| self.may_evict(group, evictable, needed, groups);
        let mut lacking = self.tracker.allocated() + bytes - self.budget;
        let is_lacking = |&group: &GroupId| {
            let rest = lacking.saturating_sub(groups[group].bytes);
            std::mem::replace(&mut lacking, rest) > 0
        };
        candidates.extend(self.cache.contents.coldest().filter(may_go).take_while(is_lacking));
        if evictable == Evictable::Anything {
            let owners = self.tracker.block_owners().rev();
            candidates.extend(owners.filter(|&group| groups[group].is_resident()));
        }
        for group in candidates {
            if !fits(self) && self.may_evict(group, evictable, needed, groups) {
                self.evict(group);
            }
        }
        let is_in_window =
            |&group: &GroupId| self.tracker.placement(group).is_some_and(|it| it.in_window);
        if !fits(self) && evictable == Evictable::Anything && !needed.iter().any(is_in_window) {
            self.tracker.close_window();
        }
        fits(self)
    }

    fn may_evict(
        &self,
        group: GroupId,
        evictable: Evictable,
        needed: &[GroupId],
        groups: &Groups,
    ) -> bool {
        let is_unwanted = groups[group].wanted == 0;
        let is_evictable = match evictable {
            Evictable::FencedOnly => is_unwanted && !self.tracker.needs_fence(group),
            Evictable::Unwanted => is_unwanted,
            Evictable::Anything => true,
        };
        is_evictable && !self.tracker.is_leased(group) && !needed.contains(&group)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::FenceId;

    const STREAM: Stream = Stream(0);

    /// With a window for two of the three groups.
    fn memory() -> (Memory, Groups, Vec<GroupId>) {
        let (mut memory, (groups, ids)) = (Memory::new(20, false), Groups::of_sizes(&[10; 3]));
        memory.follow_plan(20, &groups);
        (memory, groups, ids)
    }

    #[test]
    fn a_copy_over_a_group_waits_for_a_fence_after_its_reads() {
        let (mut memory, groups, ids) = memory();
        for group in ids.chunks(1) {
            memory.take_actions();
            memory.lease(group, true, &groups).unwrap();
            memory.release(STREAM, group);
        }
        let [Action::Fence { fence, .. }, Action::Fill { after, .. }] = memory.take_actions()[..]
        else {
            panic!("the third group did not replace the first");
        };
        assert!(after == fence && fence > FenceId::default());
    }

    #[test]
    fn with_everything_leased_an_op_waits_or_overflows() {
        let (mut memory, groups, ids) = memory();
        memory.lease(&ids[..2], true, &groups).unwrap();
        assert!(memory.lease(&ids[2..], true, &groups).is_none());
        assert!(memory.lease(&ids[2..], false, &groups).is_some());
        assert!(memory.is_over_budget() && memory.counters().overflows == 1);

        memory.release(STREAM, &ids);
        memory.trim(&[], &groups);
        assert!(!memory.is_over_budget());
    }
}
