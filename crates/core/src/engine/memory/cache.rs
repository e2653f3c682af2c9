//! The cache of sparse groups, which keeps those that were used most often of late.
//!
//! Its clock counts *laps*. A lap ends when a group is used for the second time in it, so in
//! decoding a lap is about one token. A prompt that uses every expert is also just one lap. It adds
//! the same to each count, and so leaves the ranking that decoding has built up.

use super::ranking::Ranking;
use crate::engine::GroupId;

/// A use counts half as much after this many laps. A real language model's routing misses least
/// between 8 and 32, and a shorter half-life follows a change of topic sooner.
const HALF_LIFE: f64 = 10.0;
/// The weight that earlier misses keep at the end of a lap.
const MISS_DECAY: f64 = 0.9;

#[derive(Clone, Copy, Debug)]
pub struct CacheSummary {
    /// The share of all uses so far that found their group in the cache.
    pub hit_rate: f64,
    pub cached_bytes: u64,
    pub capacity: u64,
    /// The share of recent misses that twice the capacity would have spared.
    pub spared_by_doubling: f64,
}

pub(in crate::engine) struct Cache {
    pub contents: Ranking,
    capacity: u64,
    /// A simulated cache of twice the capacity, from which the report says what more memory would
    /// buy.
    doubled: Ranking,
    recent_missed_bytes: f64,
    recent_missed_bytes_if_doubled: f64,
    lap: u64,
    /// The lap of each group's last use, by id.
    last_laps: Vec<Option<u64>>,
    uses: u64,
    hits: u64,
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            contents: Ranking::new(HALF_LIFE),
            capacity: 0,
            doubled: Ranking::new(HALF_LIFE),
            recent_missed_bytes: 0.0,
            recent_missed_bytes_if_doubled: 0.0,
            lap: 0,
            last_laps: Vec::new(),
            uses: 0,
            hits: 0,
        }
    }
}

impl Cache {
    pub fn lap(&self) -> u64 {
        self.lap
    }

    pub fn set_capacity(&mut self, capacity: u64) {
        self.capacity = capacity;
    }

    /// Returns whether this use begins a new lap.
    pub fn note_use(&mut self, group: GroupId, bytes: u64, is_hit: bool) -> bool {
        self.last_laps.resize(self.last_laps.len().max(group.0 + 1), None);
        let is_new_lap = self.last_laps[group.0] == Some(self.lap);
        if is_new_lap {
            self.lap += 1;
            self.recent_missed_bytes *= MISS_DECAY;
            self.recent_missed_bytes_if_doubled *= MISS_DECAY;
        }
        self.last_laps[group.0] = Some(self.lap);
        (self.uses, self.hits) = (self.uses + 1, self.hits + u64::from(is_hit));
        self.recent_missed_bytes += if is_hit { 0.0 } else { bytes as f64 };
        self.contents.note_use(group, self.lap);
        self.simulate_doubled(group, bytes);
        is_new_lap
    }

    pub fn forget(&mut self, group: GroupId) {
        self.contents.forget(group);
        self.doubled.forget(group);
    }

    /// Returns `None` until the cache has been used.
    pub fn summary(&self) -> Option<CacheSummary> {
        let spared = (self.recent_missed_bytes - self.recent_missed_bytes_if_doubled).max(0.0);
        (self.uses > 0).then(|| CacheSummary {
            hit_rate: self.hits as f64 / self.uses as f64,
            cached_bytes: self.contents.cached_bytes(),
            capacity: self.capacity,
            spared_by_doubling: spared / self.recent_missed_bytes.max(1.0),
        })
    }

    fn simulate_doubled(&mut self, group: GroupId, bytes: u64) {
        let doubled = &mut self.doubled;
        self.recent_missed_bytes_if_doubled += doubled.remove(group).map_or(bytes as f64, |_| 0.0);
        while doubled.cached_bytes() + bytes > self.capacity.saturating_mul(2) {
            let Some(coldest) = doubled.coldest().next() else { break };
            doubled.remove(coldest);
        }
        doubled.note_use(group, self.lap);
        doubled.insert(group, bytes);
    }
}
