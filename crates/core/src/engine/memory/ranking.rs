//! A cache's contents, ordered by a count of uses that fades.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::engine::GroupId;

/// A use adds `2^(lap / half-life)` to a group's count. Giving later uses more weight ranks groups
/// as if earlier uses faded, and never needs the counts of unused groups to be updated.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// The bits of the count's logarithm, which is positive, or zero if there has been no use.
    count: u64,
    /// Breaks ties. In a loop, the group that was just used is the one that will be needed last.
    last_use: Reverse<u64>,
}

#[derive(Clone)]
pub struct Ranking {
    /// In laps.
    half_life: f64,
    /// By id, for every group that has been used, cached or not.
    ranks: Vec<Rank>,
    /// The size of each cached group, coldest first.
    cached: BTreeMap<(Rank, GroupId), u64>,
    cached_bytes: u64,
    uses: u64,
}

impl Ranking {
    pub fn new(half_life: f64) -> Self {
        Self { half_life, ranks: Vec::new(), cached: BTreeMap::new(), cached_bytes: 0, uses: 0 }
    }

    pub fn cached_bytes(&self) -> u64 {
        self.cached_bytes
    }

    /// The groups that are cached, least used first.
    pub fn coldest(&self) -> impl ExactSizeIterator<Item = GroupId> + '_ {
        self.cached.keys().map(|&(_, group)| group)
    }

    pub fn contains(&self, group: GroupId) -> bool {
        self.cached.contains_key(&(self.rank(group), group))
    }

    /// How many times as much the first is used as the second.
    pub fn ratio(&self, first: GroupId, second: GroupId) -> f64 {
        let [first, second] = [first, second].map(|it| f64::from_bits(self.rank(it).count));
        (first - second).exp2()
    }

    pub fn note_use(&mut self, group: GroupId, lap: u64) {
        let now = 1.0 + lap as f64 / self.half_life;
        let count = match self.rank(group).count {
            0 => now,
            earlier => now + (1.0 + (f64::from_bits(earlier) - now).exp2()).log2(),
        };
        self.uses += 1;
        self.set_rank(group, Rank { count: count.to_bits(), last_use: Reverse(self.uses) });
    }

    pub fn insert(&mut self, group: GroupId, bytes: u64) {
        let earlier = self.cached.insert((self.rank(group), group), bytes);
        self.cached_bytes = self.cached_bytes + bytes - earlier.unwrap_or(0);
    }

    /// Returns its size, if it was cached.
    pub fn remove(&mut self, group: GroupId) -> Option<u64> {
        self.cached.remove(&(self.rank(group), group)).inspect(|bytes| self.cached_bytes -= bytes)
    }

    /// Drops the group and its count, because its id may be reused.
    pub fn forget(&mut self, group: GroupId) {
        self.remove(group);
        self.set_rank(group, Rank::default());
    }

    fn rank(&self, group: GroupId) -> Rank {
        self.ranks.get(group.0).copied().unwrap_or_default()
    }

    fn set_rank(&mut self, group: GroupId, rank: Rank) {
        let bytes = self.cached.remove(&(self.rank(group), group));
        self.ranks.resize(self.ranks.len().max(group.0 + 1), Rank::default());
        self.ranks[group.0] = rank;
        self.cached.extend(bytes.map(|bytes| ((rank, group), bytes)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_uses_outweigh_one_until_they_are_two_half_lives_older() {
        let [often, once] = [0, 1].map(GroupId);
        let coldest = |later| {
            let mut ranking = Ranking::new(10.0);
            [often, once].into_iter().for_each(|group| ranking.insert(group, 1));
            (0..3).for_each(|_| ranking.note_use(often, 0));
            ranking.note_use(once, later);
            ranking.coldest().next()
        };
        assert_eq!([10, 20].map(coldest), [Some(once), Some(often)]);
    }
}
