//! The table of groups.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use super::timing::UseTimes;
use super::{GroupId, ModelId};

/// What the engine is told about a group.
#[derive(Clone, Copy, Debug)]
pub struct GroupSpec {
    /// Not zero, and a multiple of the alignment that the device wants.
    pub bytes: u64,
    /// A lookup table, which may never be needed whole, so is not fetched on a guess.
    pub is_table: bool,
}

pub(super) struct Group {
    pub model: ModelId,
    pub bytes: u64,
    pub is_table: bool,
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

#[derive(Default)]
pub(super) struct Groups {
    slots: Vec<Option<Group>>,
    vacant: Vec<GroupId>,
    has_unpurged_removals: bool,
}

impl Groups {
    pub fn add(&mut self, model: ModelId, specs: &[GroupSpec]) -> Vec<GroupId> {
        let ids: Vec<_> = specs.iter().map(|spec| self.insert(model, spec)).collect();
        let declared: Vec<_> = ids.iter().copied().filter(|&id| !self[id].is_table).collect();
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
            is_table: spec.is_table,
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
        self.has_unpurged_removals = true;
    }

    pub fn has_unpurged_removals(&self) -> bool {
        self.has_unpurged_removals
    }

    /// Clears every mention of removed groups, so that their ids can be reused.
    pub fn purge(&mut self) {
        self.has_unpurged_removals = false;
        // Ids then go out in rising order, which keeps each model in its declared order.
        self.vacant.sort_unstable_by(|a, b| b.cmp(a));
        for id in self.ids().collect::<Vec<_>>() {
            self[id].successor = self[id].successor.filter(|&next| self.contains(next));
        }
    }

    pub fn contains(&self, id: GroupId) -> bool {
        self.slots[id.0].is_some()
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
        self.iter().map(|group| group.bytes).sum()
    }

    pub fn models_of(&self, ids: &[GroupId]) -> BTreeSet<ModelId> {
        ids.iter().map(|&id| self[id].model).collect()
    }

    /// The least memory that lets copies overlap compute: one group in use and two on their way.
    pub fn least_streaming_budget(&self) -> u64 {
        (3 * self.largest()).min(self.total_bytes())
    }

    #[cfg(test)]
    pub fn of_sizes(sizes: &[u64]) -> (Self, Vec<GroupId>) {
        let specs = Vec::from_iter(sizes.iter().map(|&bytes| GroupSpec { bytes, is_table: false }));
        let mut groups = Self::default();
        let ids = groups.add(ModelId(0), &specs);
        (groups, ids)
    }

    /// The largest group that some op is sure to need whole.
    pub fn largest(&self) -> u64 {
        self.iter().filter(|group| !group.is_table).map(|group| group.bytes).max().unwrap_or(0)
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
