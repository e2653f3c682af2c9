//! Finds room on the device, for the op at hand and for the uses that are expected next.

use std::collections::BTreeSet;
use std::time::Duration;

use super::plan::FENCES_PER_WINDOW;
use super::{Engine, GroupId, Stream, Streaming};

/// While the link is busy, a prefetch asks for a fence when that frees or fills this many bytes,
/// or when the last one is this old.
const BYTES_WORTH_A_FENCE: u64 = 4 << 20;
const FENCE_INTERVAL: Duration = Duration::from_millis(1);
/// In a window this many times as large, fences wait for such a part of it instead. Each one
/// keeps the host's threads from working side by side, and the rest is lead enough.
const PARTS_OF_A_DEEP_WINDOW: u64 = 8;
/// The window does not bound copies into resident blocks, and a miss would queue behind them.
const MOST_QUEUED_COPIES: u64 = 8;

/// What may be pushed out to make room. Nothing leased or `needed` by the op ever is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pressure {
    /// Groups that nobody expects and that are fenced already.
    FencedOnly,
    /// Groups that nobody expects.
    Unwanted,
    /// Prefetched and resident groups too.
    Anything,
}

impl Engine {
    /// Puts all of `needed` on the device. Fails only if `may_wait` and a lease is in the way.
    pub(super) fn admit(&mut self, needed: &[GroupId], may_wait: bool) -> bool {
        if self.place_all(needed) {
            return true;
        }
        if may_wait && self.tracker.has_leases() {
            return false;
        }
        // One of the op's own groups may be splitting the window's free space.
        self.tracker.clear_window();
        if self.place_all(needed) {
            return true;
        }

        self.tracker.close_window();
        for &group in needed {
            if self.tracker.placement(group).is_none() {
                let bytes = self.groups[group].bytes;
                if !self.make_room(bytes, Pressure::Anything, needed) {
                    self.counters.overflows += 1;
                }
                self.fill_own_block(group);
            }
        }
        true
    }

    fn place_all(&mut self, needed: &[GroupId]) -> bool {
        needed.iter().all(|&group| {
            self.tracker.placement(group).is_some()
                || self.place(group, Pressure::Unwanted, needed)
                || self.place(group, Pressure::Anything, needed)
        })
    }

    /// Provides for the stream's coming uses, in order, until one does not fit.
    pub(super) fn prefetch(&mut self, stream: Stream, now: Duration) {
        while let Some(group) = self.streams[&stream].next_unarranged(&self.groups) {
            let lookahead = &self.streams[&stream];
            let bytes = self.groups[group].bytes;
            let window_bytes = if self.groups[group].resident { 0 } else { bytes };

            if self.tracker.placement(group).is_none() {
                let queued = self.tracker.last_copy().0 - self.last_finished_copy.0;
                let is_due = match window_bytes {
                    0 => queued < MOST_QUEUED_COPIES,
                    _ => lookahead.window_bytes_held + bytes <= self.window_share(stream, group),
                };
                let pressure = match self.is_worth_a_fence(stream, bytes, now) {
                    true => Pressure::Unwanted,
                    false => Pressure::FencedOnly,
                };
                if !is_due || !self.place(group, pressure, &[]) {
                    return;
                }
            }
            if let Some(lookahead) = self.streams.get_mut(&stream) {
                lookahead.arrange(group, window_bytes, &mut self.groups);
            }
        }
    }

    /// A fence costs the model's thread a round trip, so small prefetches share one.
    fn is_worth_a_fence(&self, stream: Stream, bytes: u64, now: Duration) -> bool {
        let lookahead = &self.streams[&stream];
        let at_stake = lookahead.unfenced_bytes + bytes;
        let is_urgent = match self.window_bytes / PARTS_OF_A_DEEP_WINDOW {
            part if part > BYTES_WORTH_A_FENCE => at_stake >= part,
            _ => at_stake >= BYTES_WORTH_A_FENCE || now >= lookahead.last_fenced + FENCE_INTERVAL,
        };
        at_stake >= self.window_bytes / FENCES_PER_WINDOW || (is_urgent && !self.link_has_slack)
    }

    /// Frees what the plan has no place for, as far as leases allow.
    pub(super) fn tidy(&mut self, needed: &[GroupId]) {
        if self.tracker.window().is_some_and(|window| window.bytes != self.window_bytes) {
            self.tracker.close_window();
        }
        let is_frugal = self.streaming == Streaming::OnDemand;
        for stray in if is_frugal { self.strays.clone() } else { BTreeSet::new() } {
            if self.may_leave(stray, Pressure::Anything, needed) {
                self.evict(stray);
            }
        }
        self.is_tidy = self.make_room(0, Pressure::Anything, needed)
            && (self.strays.is_empty() || !is_frugal)
            && self.tracker.window().is_none_or(|window| window.bytes == self.window_bytes);
    }

    /// Takes everything that is not leased off the device.
    pub(crate) fn vacate(&mut self) {
        for lookahead in self.streams.values_mut() {
            lookahead.stand_down(&mut self.groups);
        }
        self.tracker.close_window();
        for group in self.tracker.block_owners().collect::<Vec<_>>() {
            if !self.tracker.is_leased(group) {
                self.evict(group);
            }
        }
    }

    pub(super) fn evict(&mut self, group: GroupId) {
        self.tracker.evict(group);
        self.strays.remove(&group);
    }

    fn place(&mut self, group: GroupId, pressure: Pressure, needed: &[GroupId]) -> bool {
        let bytes = self.groups[group].bytes;
        if self.groups[group].resident || bytes > self.window_bytes {
            let fits = self.make_room(bytes, pressure, needed);
            if fits {
                self.fill_own_block(group);
            }
            return fits;
        }
        if self.tracker.window().is_none() {
            if !self.make_room(self.window_bytes, pressure, needed) {
                return false;
            }
            self.tracker.open_window(self.window_bytes);
        }
        let may_leave = |tenant| self.may_leave(tenant, pressure, needed);
        let vacancy = self.tracker.window().and_then(|window| window.vacancy(bytes, may_leave));
        vacancy.map(|vacancy| self.tracker.fill_window(group, bytes, vacancy)).is_some()
    }

    fn fill_own_block(&mut self, group: GroupId) {
        self.tracker.fill_own_block(group, self.groups[group].bytes);
        if !self.groups[group].resident {
            self.strays.insert(group);
            self.is_tidy = false;
        }
    }

    /// Frees allocations until `bytes` more fit the budget, and says whether they do.
    fn make_room(&mut self, bytes: u64, pressure: Pressure, needed: &[GroupId]) -> bool {
        let fits = |engine: &Self| engine.tracker.allocated() + bytes <= engine.budget;
        if fits(self) {
            return true;
        }
        let mut candidates: Vec<_> = self.strays.iter().copied().collect();
        // The runtime can hand a block on as it is to a group of the same size.
        candidates.sort_by_key(|&group| self.groups[group].bytes != bytes);
        if pressure == Pressure::Anything {
            let owners = self.tracker.block_owners().rev();
            candidates.extend(owners.filter(|&group| self.groups[group].resident));
        }
        for group in candidates {
            if !fits(self) && self.may_leave(group, pressure, needed) {
                self.evict(group);
            }
        }
        let holds_needed =
            |&group: &GroupId| self.tracker.placement(group).is_some_and(|it| it.in_window);
        if !fits(self) && pressure == Pressure::Anything && !needed.iter().any(holds_needed) {
            self.tracker.close_window();
        }
        fits(self)
    }

    fn may_leave(&self, group: GroupId, pressure: Pressure, needed: &[GroupId]) -> bool {
        let unwanted = self.groups[group].wanted == 0;
        let gives_way = match pressure {
            Pressure::FencedOnly => unwanted && !self.tracker.needs_fence(group),
            Pressure::Unwanted => unwanted,
            Pressure::Anything => true,
        };
        gives_way && !self.tracker.is_leased(group) && !needed.contains(&group)
    }
}
