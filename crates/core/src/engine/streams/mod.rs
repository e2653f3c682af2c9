//! Follows each stream's uses, and prefetches the groups that it is expected to use next.
//!
//! Streams that run the same model share its copies. One that misses a group waits while another
//! is on its way to that group. The last stream still running collects the others as it comes
//! round, and they then run in step.

mod lookahead;
mod order;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(super) use lookahead::MAX_LOOKAHEAD;
pub(super) use order::{Observed, Order};

use super::groups::Groups;
use super::memory::{Evictable, Memory};
use super::planner::{Cycle, FENCES_PER_WINDOW};
use super::{GroupId, ModelId, Stream};
use lookahead::Lookahead;

/// Once a stream has used no weight for this long, other streams may evict its prefetches.
const IDLE_AFTER: Duration = Duration::from_millis(20);
/// Streams that were active this recently share the plan.
const CONCURRENT: Duration = Duration::from_secs(2);
/// Threads come and go, and only the latest are remembered.
const MAX_STREAMS: usize = 16;
/// While the link is busy, a prefetch gets a new fence only if that frees or fills this many bytes,
/// or if the last fence is this old.
const BYTES_WORTH_A_FENCE: u64 = 4 << 20;
const FENCE_INTERVAL: Duration = Duration::from_millis(1);
/// In a large window, a fence waits until it frees an eighth of the window. Each fence slows the
/// host's launches, and the other seven eighths are lead enough.
const PARTS_OF_A_DEEP_WINDOW: u64 = 8;
/// Limits the copies in the queue. Those into resident blocks are not limited by the window's size,
/// and a miss would have to wait behind them all.
const MAX_QUEUED_COPIES: u64 = 8;

#[derive(Default)]
pub(super) struct Streams {
    by_id: BTreeMap<Stream, State>,
    wrong_guesses: u64,
}

#[derive(Default)]
struct State {
    lookahead: Lookahead,
    leases: u32,
    /// The group that it is waiting for another stream to copy in.
    awaits: Option<GroupId>,
    /// Whether the current use is a *probe*: one that is timed by itself, between two fences.
    is_probing: bool,
    needs_probe_fence: bool,
    last_active: Duration,
    last_fenced: Duration,
    /// Window bytes read since the last fence.
    unfenced_bytes: u64,
}

impl Streams {
    pub fn wrong_guesses(&self) -> u64 {
        self.wrong_guesses
    }

    /// Whether its uses have begun to repeat.
    pub fn is_looping(&self, stream: Stream) -> bool {
        self.by_id[&stream].lookahead.order().period().is_some()
    }

    /// Marks the stream as active, and deactivates the idle ones. Call it before any other method
    /// for that stream. Returns a stream that was forgotten to make room.
    pub fn wake(&mut self, stream: Stream, now: Duration, groups: &mut Groups) -> Option<Stream> {
        let mut forgotten = None;
        if !self.by_id.contains_key(&stream) {
            let latest = self.by_id.values().max_by_key(|it| it.last_active);
            let lookahead = Lookahead::after(latest.map(|it| &it.lookahead));
            forgotten = self.forget_oldest(groups);
            self.by_id.insert(stream, State { lookahead, ..State::default() });
        }
        self.state(stream).last_active = now;
        for other in self.by_id.values_mut() {
            if other.leases == 0 && now > other.last_active + IDLE_AFTER {
                other.lookahead.deactivate(groups);
            }
        }
        forgotten
    }

    /// Returns whether the stream was deactivated, which it is not while it holds a lease.
    pub fn end(&mut self, stream: Stream, groups: &mut Groups) -> bool {
        let state = self.by_id.get_mut(&stream).filter(|it| it.leases == 0);
        state.map(|it| it.lookahead.deactivate(groups)).is_some()
    }

    /// Records a use. Returns `None` if it only continues the last. With `may_probe`, a group that
    /// has few timings gets fences of its own.
    pub fn advance(
        &mut self,
        stream: Stream,
        group: GroupId,
        may_probe: bool,
        groups: &mut Groups,
    ) -> Option<Observed> {
        let state = self.state(stream);
        let advance = state.lookahead.advance(group, groups)?;
        let probes = may_probe && groups[group].compute.needs_probe();
        state.needs_probe_fence |= std::mem::replace(&mut state.is_probing, probes) || probes;
        self.wrong_guesses += u64::from(advance.guessed_wrong);
        Some(advance.observed)
    }

    /// Whether a probe has just begun or ended, and so needs a fence.
    pub fn take_probe_fence(&mut self, stream: Stream) -> bool {
        std::mem::take(&mut self.state(stream).needs_probe_fence)
    }

    pub fn leased(&mut self, stream: Stream) {
        self.state(stream).leases += 1;
    }

    pub fn released(&mut self, stream: Stream, window_bytes: u64, now: Duration) {
        let state = self.state(stream);
        state.leases -= 1;
        state.last_active = now;
        state.unfenced_bytes += window_bytes;
    }

    pub fn fenced(&mut self, stream: Stream, now: Duration) {
        if let Some(state) = self.by_id.get_mut(&stream) {
            (state.last_fenced, state.unfenced_bytes) = (now, 0);
        }
    }

    /// Whether to fence the stream's reads of the window now, between two of its ops. A fence made
    /// by another thread would cut a fused chain anywhere, and each new cut compiles new kernels.
    pub fn must_fence_for_others(&self, stream: Stream) -> bool {
        self.by_id[&stream].unfenced_bytes > 0
            && self.by_id.iter().any(|(&other, it)| other != stream && it.lookahead.is_active())
    }

    /// Whether the stream is to wait for one of `needed` that another stream will copy in.
    pub fn await_shared_copy(
        &mut self,
        stream: Stream,
        needed: &[GroupId],
        groups: &Groups,
        memory: &mut Memory,
    ) -> bool {
        let is_coming =
            |group| self.others_running(stream, memory).any(|it| it.order().expects(group));
        let is_missing = |group| !groups[group].is_resident() && !memory.contains(group);
        let awaited = needed.iter().copied().find(|&group| is_missing(group) && is_coming(group));
        self.state(stream).awaits = awaited;
        if awaited.is_some() {
            memory.fence(stream);
        }
        awaited.is_some()
    }

    /// Starts copies for the stream's coming uses, in order, until one does not fit.
    pub fn prefetch(
        &mut self,
        stream: Stream,
        now: Duration,
        link_has_slack: bool,
        groups: &mut Groups,
        memory: &mut Memory,
    ) {
        while let Some(group) = self.by_id[&stream].lookahead.next_to_prefetch(groups) {
            let (state, bytes) = (&self.by_id[&stream], groups[group].bytes);
            let window_bytes = if groups[group].is_resident() { 0 } else { bytes };
            if !memory.contains(group) {
                let is_due = match window_bytes {
                    0 => memory.queued_copies() < MAX_QUEUED_COPIES,
                    _ => {
                        state.lookahead.prefetched_window_bytes() + bytes
                            <= self.window_share(stream, group, memory)
                    }
                };
                let evictable =
                    match state.is_worth_a_fence(bytes, memory.window_bytes(), link_has_slack, now)
                    {
                        true => Evictable::Unwanted,
                        false => Evictable::FencedOnly,
                    };
                if !is_due || !memory.place(group, evictable, &[], groups) {
                    return;
                }
            }
            self.state(stream).lookahead.note_prefetched(group, window_bytes, groups);
        }
    }

    pub fn cancel_prefetches(&mut self, groups: &mut Groups) {
        self.by_id.values_mut().for_each(|it| it.lookahead.drop_prefetches(usize::MAX, groups));
    }

    pub fn deactivate_all(&mut self, groups: &mut Groups) {
        self.by_id.values_mut().for_each(|it| it.lookahead.deactivate(groups));
    }

    /// Forgets the groups that have been removed, or are no longer planned.
    pub fn purge(&mut self, groups: &mut Groups) {
        self.by_id.values_mut().for_each(|it| it.lookahead.purge(groups));
    }

    /// The stream's loop, followed by those of streams that are running other models. If a loop has
    /// uses of `inner`, only those count.
    pub fn concurrent_cycles(
        &self,
        stream: Stream,
        now: Duration,
        inner: Option<ModelId>,
        groups: &Groups,
    ) -> Cycle {
        let (mut uses, mut models) = (Vec::new(), BTreeSet::new());
        let recent = self.by_id.values().filter(|it| now < it.last_active + CONCURRENT);
        for state in [&self.by_id[&stream]].into_iter().chain(recent) {
            let round = state.lookahead.order().round();
            let mut round: Vec<_> =
                round.filter(|&id| !models.contains(&groups[id].model)).collect();
            // The forecast starts with an empty window at the present use, so the round starts
            // there too.
            let present = round.len().min(1);
            round.rotate_right(present);
            models.extend(groups.models_of(&round));
            let is_inner = |&id: &GroupId| Some(groups[id].model) == inner;
            if round.iter().any(is_inner) {
                round.retain(is_inner);
            }
            uses.extend(order::main_loop(&round));
        }
        Cycle { uses, models }
    }

    fn state(&mut self, stream: Stream) -> &mut State {
        self.by_id.get_mut(&stream).expect("the stream has been woken")
    }

    fn forget_oldest(&mut self, groups: &mut Groups) -> Option<Stream> {
        (self.by_id.len() >= MAX_STREAMS).then_some(())?;
        let unleased = self.by_id.iter().filter(|(_, it)| it.leases == 0);
        let (&stream, _) = unleased.min_by_key(|(_, it)| it.last_active)?;
        self.by_id.remove(&stream)?.lookahead.deactivate(groups);
        Some(stream)
    }

    /// The window bytes that the stream may fill ahead with groups like this one.
    fn window_share(&self, stream: Stream, group: GroupId, memory: &Memory) -> u64 {
        let rivals = self.others_running(stream, memory).filter(|it| !it.order().expects(group));
        memory.window_bytes() / (1 + rivals.count() as u64)
    }

    fn others_running<'a>(
        &'a self,
        stream: Stream,
        memory: &'a Memory,
    ) -> impl Iterator<Item = &'a Lookahead> {
        let is_waiting = |it: &State| it.awaits.is_some_and(|group| !memory.contains(group));
        let others =
            self.by_id.iter().filter(move |&(&other, it)| other != stream && !is_waiting(it));
        others.map(|(_, it)| &it.lookahead).filter(|it| it.is_active())
    }
}

impl State {
    /// A fence takes the host's time, so small prefetches share one.
    fn is_worth_a_fence(
        &self,
        bytes: u64,
        window_bytes: u64,
        link_has_slack: bool,
        now: Duration,
    ) -> bool {
        let at_stake = self.unfenced_bytes + bytes;
        let is_urgent = match window_bytes / PARTS_OF_A_DEEP_WINDOW {
            part if part > BYTES_WORTH_A_FENCE => at_stake >= part,
            _ => at_stake >= BYTES_WORTH_A_FENCE || now >= self.last_fenced + FENCE_INTERVAL,
        };
        at_stake >= window_bytes / FENCES_PER_WINDOW || (is_urgent && !link_has_slack)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_stream_gives_up_its_prefetches_and_an_old_one_is_forgotten() {
        let (mut streams, (mut groups, ids)) = (Streams::default(), Groups::of_sizes(&[10; 4]));
        let mut memory = Memory::new(20, false);
        memory.follow_plan(20, &groups);
        let wanted = |groups: &Groups| Vec::from_iter(groups.iter().map(|it| it.wanted));

        streams.wake(Stream(0), Duration::ZERO, &mut groups);
        streams.advance(Stream(0), ids[0], false, &mut groups);
        streams.prefetch(Stream(0), Duration::ZERO, false, &mut groups, &mut memory);
        assert_eq!(wanted(&groups), [1, 1, 1, 0]);

        let wake = |id| streams.wake(Stream(id), 2 * IDLE_AFTER, &mut groups);
        assert_eq!(Vec::from_iter((1..=MAX_STREAMS as u64).filter_map(wake)), [Stream(0)]);
        assert_eq!(wanted(&groups), [0; 4]);
    }
}
