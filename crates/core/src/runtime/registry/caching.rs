//! Spends the host budget on RAM copies of weights that are in files.

use super::{GroupRecords, HostGroup};
use crate::engine::{Engine, GroupId, Ranking};

/// In laps. Filling and pinning RAM takes long, so it follows a change of topic only slowly.
const HALF_LIFE: f64 = 64.0;
/// A sparse group takes another's RAM only if it is copied this many times as often.
const CLEARLY_MORE: f64 = 1.4;

pub(super) struct Caching {
    /// The engine's count of plans when RAM was last divided. A higher count means a new plan.
    plans: u64,
    /// Ranks sparse groups by their copies and not their uses, since a group that stays on the
    /// device needs no RAM.
    sparse: Ranking,
    room_for_sparse: u64,
}

impl Default for Caching {
    fn default() -> Self {
        Self { plans: 0, sparse: Ranking::new(HALF_LIFE), room_for_sparse: 0 }
    }
}

impl Caching {
    /// Call it before a group is copied to the device. The groups may take `capacity` bytes of RAM.
    pub fn note_copy(
        &mut self,
        group: GroupId,
        groups: &GroupRecords,
        engine: &Engine,
        capacity: u64,
    ) {
        let plans = engine.counters().plans;
        if std::mem::replace(&mut self.plans, plans) != plans {
            self.follow_plan(groups, engine, capacity);
        }
        let (on_host, bytes) = (&groups[&group].on_host, groups[&group].on_host.file_bytes());
        if !engine.groups()[group].is_sparse || engine.everything_fits() || bytes == 0 {
            return;
        }
        self.sparse.note_use(group, engine.memory().lap());
        let is_colder = |sparse: &Ranking, other| sparse.ratio(group, other) >= CLEARLY_MORE;
        if !self.sparse.contains(group) && self.make_room(bytes, groups, is_colder) {
            self.sparse.insert(group, bytes);
            on_host.set_cached(true);
        }
    }

    pub fn forget(&mut self, group: GroupId) {
        self.sparse.forget(group);
    }

    pub fn room_for_sparse(&self) -> u64 {
        self.room_for_sparse
    }

    /// A resident group needs no copy in RAM. Groups that stream on every step come first, then
    /// sparse ones, and then those of models that run once.
    fn follow_plan(&mut self, groups: &GroupRecords, engine: &Engine, capacity: u64) {
        let (mut looping, mut others, mut room) = (Vec::new(), Vec::new(), capacity);
        for (&id, record) in groups {
            let on_host = &*record.on_host;
            if !record.is_slice {
                room = room.saturating_sub(on_host.bytes() - on_host.file_bytes());
            }
            self.sparse.remove(id);
            match (engine.groups()[id].is_resident(), engine.groups()[id].is_planned()) {
                (false, true) if engine.groups().cycle.contains(&id) => looping.push(on_host),
                (false, true) => others.push(on_host),
                (false, false) if engine.groups()[id].is_sparse && on_host.is_cached() => {
                    self.sparse.insert(id, on_host.file_bytes());
                }
                _ => on_host.set_cached(false),
            }
        }
        let room = spread(&looping, room);
        self.room_for_sparse = room.min(sparse_file_bytes(groups, engine));
        self.make_room(0, groups, |_, _| true);
        spread(&others, room - self.room_for_sparse);
    }

    /// Drops the coldest sparse groups while `may_drop` allows it, and says whether `bytes` now
    /// fit.
    fn make_room(
        &mut self,
        bytes: u64,
        groups: &GroupRecords,
        may_drop: impl Fn(&Ranking, GroupId) -> bool,
    ) -> bool {
        while self.sparse.cached_bytes() + bytes > self.room_for_sparse {
            let coldest = self.sparse.coldest().next().filter(|&it| may_drop(&self.sparse, it));
            let Some(coldest) = coldest else { return false };
            self.sparse.remove(coldest);
            groups[&coldest].on_host.set_cached(false);
        }
        true
    }
}

/// The RAM that would keep every sparse group and slice off the disk.
pub(super) fn sparse_file_bytes(groups: &GroupRecords, engine: &Engine) -> u64 {
    let wholes =
        groups.iter().filter(|&(&id, it)| !it.is_slice && engine.groups()[id].is_cacheable());
    // Each packed slice has some bytes that its whole weight has only once.
    wholes.map(|(_, it)| it.on_host.file_bytes()).sum::<u64>() / 16 * 17
}

/// Caches up to `room` bytes, evenly through the step so that the disk is never long idle, and
/// returns what is left. Copies that exist stay if they can.
fn spread(groups: &[&HostGroup], mut room: u64) -> u64 {
    let (cached, mut open): (Vec<_>, Vec<_>) = groups.iter().partition(|group| group.is_cached());
    open.extend(cached.into_iter().filter(|group: &&HostGroup| !cache_within(group, &mut room)));

    let share = room as f64 / open.iter().map(|group| group.file_bytes() as f64).sum::<f64>();
    let mut earned = 0.0;
    open.retain(|group| {
        let bytes = group.file_bytes() as f64;
        earned += share * bytes;
        let is_taken = earned >= bytes && cache_within(group, &mut room);
        earned -= if is_taken { bytes } else { 0.0 };
        !is_taken
    });
    open.retain(|group| !cache_within(group, &mut room));
    room
}

fn cache_within(group: &HostGroup, room: &mut u64) -> bool {
    let left = room.checked_sub(group.file_bytes());
    group.set_cached(left.is_some());
    *room = left.unwrap_or(*room);
    left.is_some()
}
