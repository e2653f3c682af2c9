//! The table of groups.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use super::timing::UseTimes;
use super::{Family, GroupId, ModelId};

/// A plan leaves a sixteenth of the budget to the cache of sparse groups, but room for at least one
/// such group and for at most eight.
const CACHE_SHARE_DIVISOR: u64 = 16;
const GROUPS_OF_A_SMALL_CACHE: u64 = 8;
/// Banks leave other models, such as a draft, at most a quarter of the budget.
const OTHER_MODELS_DIVISOR: u64 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Ordinary,
    /// A lookup table, which may never be needed whole, so is not fetched on a guess.
    Table,
    /// Several matrices, of which ops are expected to take slices.
    Stack,
    /// A slice of another group.
    Slice,
    /// Part of a matrix that a matmul takes one part at a time.
    Tile,
}

/// What the engine is told about a group.
#[derive(Clone, Copy, Debug, Default)]
pub struct GroupSpec {
    /// Not zero, and a multiple of the alignment that the device wants.
    pub bytes: u64,
    pub kind: Kind,
    /// Whether each use expands it, so that slices are worth taking even if it is on the device.
    pub is_packed: bool,
    /// A group without a family is never treated as sparse.
    pub family: Option<Family>,
}

/// How ops have read a group so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Access {
    Unused,
    InSlices,
    Whole,
    WholeAndInSlices,
}

/// Where the present plan keeps a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Residency {
    /// It comes into the window or the cache when it is needed.
    Streamed,
    /// It has device memory of its own.
    Resident,
    /// It is resident and left out of plans, as its model loops between the passes of a larger one.
    Locked,
}

pub struct Group {
    pub(super) model: ModelId,
    pub bytes: u64,
    pub(super) kind: Kind,
    pub(super) is_packed: bool,
    pub(super) family: Option<Family>,
    access: Access,
    pub(super) residency: Residency,
    /// Whether the data decides if a step uses it, as for an expert. This holds for its whole
    /// family.
    pub is_sparse: bool,
    /// Whether it is too large for the budget or to be expanded, and so moves in slices or tiles.
    pub(super) is_oversized: bool,
    /// Whether it is an expert's weight that a bank holds, outside the engine's budget.
    pub is_banked: bool,
    /// The group that followed it last, on any stream. At first it is the next one as declared.
    pub(super) successor: Option<GroupId>,
    /// How many times streams expect to use it soon.
    pub(super) wanted: u32,
    pub(super) compute: UseTimes,
}

impl Group {
    pub fn is_resident(&self) -> bool {
        self.residency != Residency::Streamed
    }

    /// Whether its uses belong in the learned order, and so in plans and prefetches.
    pub fn is_planned(&self) -> bool {
        self.is_regular() && self.residency != Residency::Locked
    }

    /// Whether it is sparse, or its slices may be.
    pub fn is_cacheable(&self) -> bool {
        (self.is_sparse || self.access == Access::InSlices) && !self.is_banked
    }

    /// Whether its bytes are those of another group too.
    pub(super) fn is_part(&self) -> bool {
        matches!(self.kind, Kind::Slice | Kind::Tile)
    }

    /// Whether it moves whole, and in an order that does not depend on the data.
    pub(super) fn is_regular(&self) -> bool {
        !self.is_cacheable() && !self.is_oversized && !self.is_banked
    }

    /// Whether it is prefetched before any use of it has been seen.
    pub(super) fn is_guessed(&self) -> bool {
        self.is_planned() && self.kind != Kind::Table
    }

    pub(super) fn was_used_whole(&self) -> bool {
        matches!(self.access, Access::Whole | Access::WholeAndInSlices)
    }

    pub(super) fn was_sliced(&self) -> bool {
        matches!(self.access, Access::InSlices | Access::WholeAndInSlices)
    }

    pub(super) fn note_whole_use(&mut self) {
        self.access = if self.was_sliced() { Access::WholeAndInSlices } else { Access::Whole };
    }

    pub(super) fn note_sliced_use(&mut self) {
        self.access =
            if self.was_used_whole() { Access::WholeAndInSlices } else { Access::InSlices };
    }
}

#[derive(Default)]
pub struct Groups {
    slots: Vec<Option<Group>>,
    vacant: Vec<GroupId>,
    /// The groups that are used in the step that the present plan was made for.
    pub cycle: BTreeSet<GroupId>,
    /// Whether learned orders may still name groups that have been removed, or are no longer
    /// planned.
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
            access: if spec.kind == Kind::Stack { Access::InSlices } else { Access::Unused },
            residency: Residency::Streamed,
            is_sparse: false,
            is_oversized: false,
            is_banked: false,
            successor: None,
            wanted: 0,
            compute: UseTimes::default(),
        });
        id
    }

    pub fn remove(&mut self, id: GroupId) {
        self.slots[id.0] = None;
        self.vacant.push(id);
        self.cycle.remove(&id);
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

    pub fn locked_bytes(&self) -> u64 {
        self.iter().filter(|it| it.residency == Residency::Locked).map(|it| it.bytes).sum()
    }

    /// The bytes of all groups that the cache may hold.
    pub fn cacheable_bytes(&self) -> u64 {
        self.wholes().filter(|it| it.is_cacheable()).map(|it| it.bytes).sum()
    }

    /// The part of `budget` that a plan must leave to the cache. It is small, because memory saves
    /// more when it holds a group that every step uses.
    pub fn cache_reserve(&self, budget: u64) -> u64 {
        let largest = self.largest_of(|group| group.is_sparse);
        let wanted =
            (budget / CACHE_SHARE_DIVISOR).clamp(largest, GROUPS_OF_A_SMALL_CACHE * largest);
        let spare = budget.saturating_sub(self.largest_of(Group::is_guessed));
        wanted.min(self.cacheable_bytes().max(largest)).min(spare)
    }

    /// These groups, and those that play the same part in other elements of a list.
    pub fn with_siblings<'a>(&self, ids: impl Iterator<Item = &'a GroupId>) -> BTreeSet<GroupId> {
        let list_of = |id: GroupId| match self[id].family {
            Some(Family::List(index)) => Some((self[id].model, index)),
            _ => None,
        };
        let mut found = BTreeSet::from_iter(ids.copied());
        let lists = BTreeSet::from_iter(found.iter().filter_map(|&id| list_of(id)));
        if !lists.is_empty() {
            found
                .extend(self.ids().filter(|&id| list_of(id).is_some_and(|it| lists.contains(&it))));
        }
        found
    }

    /// What `budget` has left for `experts` once the groups that every step uses are resident, and
    /// the bytes of the other sparse groups that must share that.
    pub fn spare_beside(&self, experts: &BTreeSet<GroupId>, budget: u64) -> (u64, u64) {
        let models = BTreeSet::from_iter(experts.iter().map(|&id| self[id].model));
        let (mut own, mut others, mut sparse) = (0, 0, 0);
        for group in self.ids().filter(|id| !experts.contains(id)).map(|id| &self[id]) {
            match group {
                _ if group.is_part() || (group.kind == Kind::Table && !group.was_used_whole()) => {}
                _ if !models.contains(&group.model) => others += group.bytes,
                _ if group.is_cacheable() => sparse += group.bytes,
                _ => own += group.bytes,
            }
        }
        (budget.saturating_sub(own + others.min(budget / OTHER_MODELS_DIVISOR)), sparse)
    }

    pub fn models_of(&self, ids: &[GroupId]) -> BTreeSet<ModelId> {
        ids.iter().map(|&id| self[id].model).collect()
    }

    /// The least memory that lets copies overlap compute: one group in use and two on their way.
    pub fn min_streaming_budget(&self) -> u64 {
        // A table counts only once an op has wanted all of it, as a head does.
        let table =
            self.largest_of(|it| it.kind == Kind::Table && it.was_used_whole() && !it.is_oversized);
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
        self.largest_of(|group| group.is_guessed() || group.is_sparse)
    }

    pub fn largest_of(&self, counts: impl Fn(&Group) -> bool) -> u64 {
        let counted = self.iter().filter(|group| !group.is_banked && counts(group));
        counted.map(|group| group.bytes).max().unwrap_or(0)
    }

    fn wholes(&self) -> impl Iterator<Item = &Group> {
        self.iter().filter(|group| !group.is_part() && !group.is_banked)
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
