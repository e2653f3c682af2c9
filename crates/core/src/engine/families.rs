//! Notices which groups are *sparse*: used or not as the data decides, like experts.
//!
//! One expert is used too seldom to judge it soon, so the verdict is for its whole *family*: the
//! groups that play the same part in a model. Each stream's order within a family is predicted on
//! its own. Where that keeps failing, the family is *sparse*: its groups are cached, and left out
//! of plans and guesses. It is planned again once its order has repeated for long enough.

use std::collections::{BTreeMap, HashMap};

use super::groups::Groups;
use super::streams::Order;
use super::{GroupId, ModelId, Stream};

/// A wrong prediction weighs as much as this many right ones.
const MISPREDICTION_WEIGHT: usize = 4;
const MISPREDICTIONS_OF_A_SPARSE_FAMILY: usize = 8;
/// Even a long prompt, read in chunks that each use every expert, must not end the caching.
const MAX_ROUNDS_TO_BECOME_DENSE: usize = 32;
const ROUNDS_REMEMBERED: usize = 8;
/// After this many right predictions in a row, what follows a family's groups is prefetched.
const SURE_FOLLOWERS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    /// The same field of each element of a list, such as every expert's `up`. Its groups are first
    /// expected in the order of declaration.
    List(usize),
    /// All of a model's groups that are in no such family.
    Rest,
    /// The slices of the groups of a `List`, or else of the `Rest`. They are sparse at first.
    Slices(Option<usize>),
}

impl Family {
    pub(super) fn of_slices(self) -> Self {
        Self::Slices(if let Self::List(index) = self { Some(index) } else { None })
    }
}

type Key = (ModelId, Family);

#[derive(Default)]
pub(super) struct Families {
    records: HashMap<Key, Record>,
    streams: BTreeMap<Stream, History>,
    /// By id.
    links: Vec<Links>,
}

#[derive(Default)]
struct Record {
    members: usize,
    last_added: Option<GroupId>,
    is_sparse: bool,
    misprediction_score: usize,
    /// Wrong predictions that were based on observed uses, and not just on the order of
    /// declaration.
    mispredictions: usize,
    right_in_a_row: usize,
    right_followers_in_a_row: usize,
}

#[derive(Default)]
struct History {
    last: Option<GroupId>,
    orders: HashMap<Key, Order>,
}

/// What came after a group's last use, on any stream.
#[derive(Clone, Copy, Default)]
struct Links {
    next_in_family: Option<GroupId>,
    /// Whether `next_in_family` only comes from the order of declaration.
    is_assumed: bool,
    follower: Option<GroupId>,
}

impl Families {
    /// Call it for each new group, in the order of declaration.
    pub fn add(&mut self, group: GroupId, groups: &mut Groups) {
        self.links.resize(self.links.len().max(group.0 + 1), Links::default());
        self.links[group.0] = Links::default();
        let Some(key @ (_, family)) = key_of(group, groups) else { return };
        let is_sparse = matches!(family, Family::Slices(_));
        let record = self.records.entry(key).or_insert(Record { is_sparse, ..Record::default() });
        record.members += 1;
        groups[group].is_sparse = record.is_sparse;
        if let (Family::List(_), Some(before)) = (family, record.last_added.replace(group)) {
            self.links[before.0] =
                Links { next_in_family: Some(group), is_assumed: true, follower: None };
        }
    }

    /// Call it while `groups` still has the group, and [`purge`](Self::purge) afterwards.
    pub fn remove(&mut self, group: GroupId, groups: &Groups) {
        if let Some(record) = key_of(group, groups).and_then(|key| self.records.get_mut(&key)) {
            record.members -= 1;
        }
    }

    /// Forgets the groups that have been removed.
    pub fn purge(&mut self, groups: &Groups) {
        let exists = |group: &GroupId| groups.contains(*group);
        self.records.retain(|_, record| record.members > 0);
        for History { last, orders } in self.streams.values_mut() {
            *last = last.filter(exists);
            orders.retain(|key, _| self.records.contains_key(key));
            orders.values_mut().for_each(|order| order.retain(|group| exists(&group)));
        }
        for Links { next_in_family, follower, .. } in &mut self.links {
            (*next_in_family, *follower) = (next_in_family.filter(exists), follower.filter(exists));
        }
    }

    pub fn forget_stream(&mut self, stream: Stream) {
        self.streams.remove(&stream);
    }

    /// Records a use, and returns whether its family has changed between sparse and dense. Returns
    /// `None` if the stream's last use was of the same group.
    pub fn note_use(
        &mut self,
        stream: Stream,
        group: GroupId,
        groups: &mut Groups,
    ) -> Option<bool> {
        let history = self.streams.entry(stream).or_default();
        let last = history.last.replace(group);
        (last != Some(group)).then_some(())?;
        if let Some(last) = last.filter(|&last| groups[last].is_sparse)
            && let Some(expected) = self.links[last.0].follower.replace(group)
            && let Some(record) = key_of(last, groups).and_then(|key| self.records.get_mut(&key))
        {
            let right = &mut record.right_followers_in_a_row;
            *right = if expected == group { *right + 1 } else { 0 };
        }

        let Some(key) = key_of(group, groups) else { return Some(false) };
        let record = self.records.get_mut(&key).expect("a member's family has a record");
        let order = history.orders.entry(key).or_default();
        let (mut expected, mut is_assumed) = (order.predict(0), false);
        if let Some(links) = order.last().map(|before| &mut self.links[before.0]) {
            is_assumed = std::mem::take(&mut links.is_assumed) && expected.is_none();
            expected = expected.or(links.next_in_family.replace(group));
        }
        order.observe(group, ROUNDS_REMEMBERED * record.members);

        let has_changed = expected.is_some_and(|it| record.judge(it == group, is_assumed));
        if has_changed {
            let members =
                groups.iter_mut().filter(|it| (it.model, it.family) == (key.0, Some(key.1)));
            members.for_each(|member| member.is_sparse = record.is_sparse);
        }
        Some(has_changed)
    }

    /// The sparse group that is sure to come next, as an expert's second matrix follows its first.
    pub fn sure_follower(&self, group: GroupId, groups: &Groups) -> Option<GroupId> {
        let is_sure =
            self.records[&key_of(group, groups)?].right_followers_in_a_row >= SURE_FOLLOWERS;
        self.links[group.0].follower.filter(|&next| is_sure && groups[next].is_sparse)
    }
}

impl Record {
    /// Records whether a prediction was right, and returns whether the family has changed between
    /// sparse and dense.
    fn judge(&mut self, was_right: bool, was_assumed: bool) -> bool {
        if was_right {
            self.misprediction_score = self.misprediction_score.saturating_sub(1);
            self.right_in_a_row += 1;
        } else {
            self.misprediction_score += MISPREDICTION_WEIGHT;
            self.mispredictions += usize::from(!was_assumed);
            self.right_in_a_row = 0;
        }
        let proof = self.members + MISPREDICTION_WEIGHT * self.mispredictions;
        let has_changed = match self.is_sparse {
            true => self.right_in_a_row >= proof.min(MAX_ROUNDS_TO_BECOME_DENSE * self.members),
            false => {
                self.misprediction_score >= MISPREDICTION_WEIGHT * MISPREDICTIONS_OF_A_SPARSE_FAMILY
            }
        };
        if has_changed {
            (self.is_sparse, self.misprediction_score) = (!self.is_sparse, 0);
        }
        has_changed
    }
}

fn key_of(group: GroupId, groups: &Groups) -> Option<Key> {
    groups[group].family.map(|family| (groups[group].model, family))
}
