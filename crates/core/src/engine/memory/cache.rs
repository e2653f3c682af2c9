//! Ranks the groups that the data chooses, so that those used most stay on the device.
//!
//! Time passes in *laps*: one ends when a group is used for the second time in it. In decoding, a
//! lap is about a token. A prompt that uses every expert is also just one lap, and adds the same to
//! each count, so the order that decoding has built up survives it.
//!
//! How fast counts should fade depends on the work. So a few caches that hold no data are played
//! beside the real one, which follows whichever of them has lately missed least.

use super::ranking::Ranking;
use crate::engine::GroupId;

/// In laps. The middle one suits the routing of real language models, and leads at first.
const HALF_LIVES: [f64; 3] = [2.0, 16.0, 128.0];
const USUAL: usize = 1;
/// The weight that earlier misses keep at the end of a lap.
const MEMORY: f64 = 0.9;
/// Another half-life takes over once it misses this share of what the leader does.
const CLEARLY_FEWER: f64 = 0.97;

#[derive(Clone, Copy, Debug)]
pub struct CacheSummary {
    /// The share of all uses so far that found their group there.
    pub hit_rate: f64,
    pub held_bytes: u64,
    pub capacity: u64,
    /// The share of recent misses that twice the capacity would have spared.
    pub spared_by_doubling: f64,
}

pub(in crate::engine) struct Cache {
    pub contents: Ranking,
    capacity: u64,
    shadows: [Shadow; HALF_LIVES.len()],
    leader: usize,
    /// With twice the capacity.
    doubled: Shadow,
    lap: u64,
    /// By id.
    last_laps: Vec<Option<u64>>,
    uses: u64,
    hits: u64,
}

/// A cache that only counts.
struct Shadow {
    contents: Ranking,
    missed_bytes: f64,
}

impl Default for Cache {
    fn default() -> Self {
        let shadow = |half_life| Shadow { contents: Ranking::new(half_life), missed_bytes: 0.0 };
        Self {
            contents: Ranking::new(HALF_LIVES[USUAL]),
            capacity: 0,
            shadows: HALF_LIVES.map(shadow),
            leader: USUAL,
            doubled: shadow(HALF_LIVES[USUAL]),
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
            self.end_lap();
        }
        self.last_laps[group.0] = Some(self.lap);
        (self.uses, self.hits) = (self.uses + 1, self.hits + u64::from(is_hit));

        self.contents.note_use(group, self.lap);
        self.shadows.iter_mut().for_each(|it| it.play(group, bytes, self.lap, self.capacity));
        self.doubled.play(group, bytes, self.lap, self.capacity.saturating_mul(2));
        is_new_lap
    }

    pub fn forget(&mut self, group: GroupId) {
        self.contents.forget(group);
        let shadows = self.shadows.iter_mut().chain([&mut self.doubled]);
        shadows.for_each(|shadow| shadow.contents.forget(group));
    }

    /// Absent until it has been used.
    pub fn summary(&self) -> Option<CacheSummary> {
        let missed = self.shadows[USUAL].missed_bytes;
        (self.uses > 0).then(|| CacheSummary {
            hit_rate: self.hits as f64 / self.uses as f64,
            held_bytes: self.contents.held_bytes(),
            capacity: self.capacity,
            spared_by_doubling: (missed - self.doubled.missed_bytes).max(0.0) / missed.max(1.0),
        })
    }

    fn end_lap(&mut self) {
        self.lap += 1;
        let missed = |&index: &usize| self.shadows[index].missed_bytes;
        let best = (0..self.shadows.len()).min_by(|a, b| missed(a).total_cmp(&missed(b)));
        if let Some(best) = best.filter(|it| missed(it) < CLEARLY_FEWER * missed(&self.leader)) {
            self.leader = best;
            self.contents = self.contents.ranked_as(&self.shadows[best].contents);
        }
        self.shadows.iter_mut().chain([&mut self.doubled]).for_each(|it| it.missed_bytes *= MEMORY);
    }
}

impl Shadow {
    fn play(&mut self, group: GroupId, bytes: u64, lap: u64, capacity: u64) {
        self.missed_bytes += self.contents.remove(group).map_or(bytes as f64, |_| 0.0);
        while self.contents.held_bytes() + bytes > capacity {
            let Some(coldest) = self.contents.coldest().next() else { break };
            self.contents.remove(coldest);
        }
        self.contents.note_use(group, lap);
        self.contents.insert(group, bytes);
    }
}
