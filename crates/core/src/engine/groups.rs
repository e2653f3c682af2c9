//! The table of groups.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use super::timing::UseTimes;
use super::{Family, GroupId, ModelId};

/// The cache is left this part of the budget, and room for between one and this many groups.
const CACHE_SHARE_DIVISOR: u64 = 16;
const GROUPS_OF_A_SMALL_CACHE: u64 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Ordinary,
    /// A lookup table, which may never be needed whole, so is not fetched on a guess.
    Table,
    /// Several matrices, of which ops are expected to take slices.
    Stack,
    /// A slice or a tile of another group.
    Slice,
}

/// What the engine is told about a group.
#[derive(Clone, Copy, Debug, Default)]
pub struct GroupSpec {
    /// Not zero, and a multiple of the alignment that the device wants.
    pub bytes: u64,
    pub kind: Kind,
    /// Whether each use expands it, so that slices are worth taking even if it is on the device.
    pub is_packed: bool,
    /// Without one it is never taken to be chosen.
    pub family: Option<Family>,
}

pub(super) struct Group {
    pub model: ModelId,
    pub bytes: u64,
    pub kind: Kind,
    pub is_packed: bool,
    pub family: Option<Family>,
    /// Whether the data decides if a step uses it.
    pub is_chosen: bool,
    /// Whether ops take slices of it.
    pub is_sliced: bool,
    pub was_used_whole: bool,
    /// Whether it is too large for the budget, and so moves in slices or tiles.
    pub is_oversized: bool,
    /// Whether it is resident because its model loops between the passes of another.
    pub is_held: bool,
    /// Whether the plan gives it memory of its own.
    pub resident: bool,
    /// Whether the step that the plan was made for uses it.
    pub is_in_cycle: bool,
    /// What followed it last, on any stream; at first, the next group as declared.
    pub successor: Option<GroupId>,
    /// How many times streams expect to use it soon.
    pub wanted: u32,
    pub compute: UseTimes,
}

impl Group {
    /// Whether it moves whole, and in an order that the data has no say in.
    pub fn is_regular(&self) -> bool {
        !self.is_chosen && !self.is_oversized && !self.moves_in_slices()
    }

    /// Whether its uses belong in the learned order, and so in plans and prefetches.
    pub fn is_planned(&self) -> bool {
        self.is_regular() && !self.is_held
    }

    /// Whether it is expected in a step that has not been seen yet.
    pub fn is_guessed(&self) -> bool {
        self.is_planned() && self.kind != Kind::Table
    }

    /// Whether it is chosen, or its slices may be.
    pub fn is_cacheable(&self) -> bool {
        self.is_chosen || self.moves_in_slices()
    }

    fn moves_in_slices(&self) -> bool {
        self.is_sliced && !self.was_used_whole
    }
}

#[derive(Default)]
pub(super) struct Groups {
    slots: Vec<Option<Group>>,
    vacant: Vec<GroupId>,
    /// Whether histories may name groups that are removed, or no longer planned.
    needs_purge: bool,
}

impl Groups {
    pub fn add(&mut self, model: ModelId, specs: &[GroupSpec]) -> Vec<GroupId> {
        let ids: Vec<_> = specs.iter().map(|spec| self.insert(model, spec)).collect();
        let declared: Vec<_> = ids.iter().copied().filter(|&id| self[id].is_guessed()).collect();
        for (&group, &next) in declared.iter().zip(declared.iter().cycle().skip(1)) {
            self[group].successor = Some(next);
        }
        ids
    }

    fn insert(&mut self, model: ModelId, spec: &GroupSpec) -> GroupId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            GroupId(self.slots.len() - 1)
        });
        self.slots[id.0] = Some(Group {
            model,
            bytes: spec.bytes,
            kind: spec.kind,
            is_packed: spec.is_packed,
            family: spec.family,
            is_chosen: false,
            is_sliced: spec.kind == Kind::Stack,
            was_used_whole: false,
            is_oversized: false,
            is_held: false,
            resident: false,
            is_in_cycle: false,
            successor: None,
            wanted: 0,
            compute: UseTimes::default(),
        });
        id
    }

    pub fn remove(&mut self, id: GroupId) {
        self.slots[id.0] = None;
        self.vacant.push(id);
        self.request_purge();
    }

    pub fn request_purge(&mut self) {
        self.needs_purge = true;
    }

    pub fn needs_purge(&self) -> bool {
        self.needs_purge
    }

    /// Clears every mention of removed groups, so that their ids can be reused.
    pub fn purge(&mut self) {
        self.needs_purge = false;
        // Ids then go out in rising order, which keeps each model in its declared order.
        self.vacant.sort_unstable_by(|a, b| b.cmp(a));
        for id in self.ids().collect::<Vec<_>>() {
            self[id].successor = self[id].successor.filter(|&next| self.contains(next));
        }
    }

    pub fn contains(&self, id: GroupId) -> bool {
        self.slots[id.0].is_some()
    }

    /// Whether it exists and is planned.
    pub fn is_planned(&self, id: GroupId) -> bool {
        self.slots[id.0].as_ref().is_some_and(Group::is_planned)
    }

    pub fn get_mut(&mut self, id: GroupId) -> Option<&mut Group> {
        self.slots[id.0].as_mut()
    }

    pub fn count(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = GroupId> + '_ {
        (0..self.slots.len()).map(GroupId).filter(|&id| self.contains(id))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Group> {
        self.slots.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Group> {
        self.slots.iter_mut().flatten()
    }

    pub fn total_bytes(&self) -> u64 {
        self.wholes().map(|group| group.bytes).sum()
    }

    pub fn held_bytes(&self) -> u64 {
        self.iter().filter(|group| group.is_held).map(|group| group.bytes).sum()
    }

    /// What a cache could come to hold.
    pub fn cacheable_bytes(&self) -> u64 {
        self.wholes().filter(|it| it.is_cacheable()).map(|it| it.bytes).sum()
    }

    /// What a plan must leave of `budget` for the cache to work in. A byte that every step uses
    /// saves more than any in the cache, so this is little.
    pub fn cache_reserve(&self, budget: u64) -> u64 {
        let largest = self.largest_of(|group| group.is_chosen);
        let wanted =
            (budget / CACHE_SHARE_DIVISOR).clamp(largest, GROUPS_OF_A_SMALL_CACHE * largest);
        let spare = budget.saturating_sub(self.largest_of(Group::is_guessed));
        wanted.min(self.cacheable_bytes().max(largest)).min(spare)
    }

    pub fn models_of(&self, ids: &[GroupId]) -> BTreeSet<ModelId> {
        ids.iter().map(|&id| self[id].model).collect()
    }

    /// The least memory that lets copies overlap compute: one group in use and two on their way.
    pub fn least_streaming_budget(&self) -> u64 {
        // A table counts only once an op has wanted all of it, as a head does.
        let table =
            self.largest_of(|it| it.kind == Kind::Table && it.was_used_whole && !it.is_oversized);
        (3 * self.largest()).max(table).min(self.total_bytes())
    }

    #[cfg(test)]
    pub fn of_sizes(sizes: &[u64]) -> (Self, Vec<GroupId>) {
        let specs =
            Vec::from_iter(sizes.iter().map(|&bytes| GroupSpec { bytes, ..GroupSpec::default() }));
        let mut groups = Self::default();
        let ids = groups.add(ModelId(0), &specs);
        (groups, ids)
    }

    /// The largest group that some op is sure to need whole.
    pub fn largest(&self) -> u64 {
        self.largest_of(|group| group.is_guessed() || group.is_chosen)
    }

    pub fn largest_of(&self, counts: impl Fn(&Group) -> bool) -> u64 {
        self.iter().filter(|group| counts(group)).map(|group| group.bytes).max().unwrap_or(0)
    }

    fn wholes(&self) -> impl Iterator<Item = &Group> {
        self.iter().filter(|group| group.kind != Kind::Slice)
    }
}

impl Index<GroupId> for Groups {
    type Output = Group;

    fn index(&self, id: GroupId) -> &Group {
        self.slots[id.0].as_ref().expect("the group has not been removed")
    }
}

impl IndexMut<GroupId> for Groups {
    fn index_mut(&mut self, id: GroupId) -> &mut Group {
        self.get_mut(id).expect("the group has not been removed")
    }
}
