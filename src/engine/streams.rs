//! Follows the streams as they come, move on, go quiet and end.

use std::time::Duration;

use super::lookahead::Lookahead;
use super::order::Observed;
use super::{Engine, GroupId, Stream};

/// A stream that has used nothing for this long no longer holds its prefetches against others.
const IDLE_AFTER: Duration = Duration::from_millis(20);
/// Threads come and go, and only the latest are remembered.
const MOST_STREAMS: usize = 16;

impl Engine {
    /// The stream's thread has ended, so no other need wait for it or leave it room.
    pub(crate) fn stream_ended(&mut self, stream: Stream) {
        self.purge();
        if let Some(lookahead) = self.streams.get_mut(&stream).filter(|it| it.leases == 0) {
            lookahead.stand_down(&mut self.groups);
            self.tracker.fence(stream);
        }
    }

    pub(super) fn observe(&mut self, stream: Stream, group: GroupId, now: Duration) {
        let lookahead = self.streams.get_mut(&stream).expect("the stream is awake");
        let Some(advance) = lookahead.advance(group, &mut self.groups) else { return };
        // With nothing to stream there is nothing to plan, and so no call for exact times.
        lookahead.probe(self.window_bytes > 0 && self.groups[group].compute.needs_probe());
        self.counters.wrong_guesses += u64::from(advance.guessed_wrong);
        match advance.observed {
            Observed::Continued => {}
            Observed::Diverged => self.timing.step_began(stream, now),
            Observed::StepEnded => self.timing.step_ended(stream, now, &mut self.groups),
        }
        self.schedule_review(stream, group, advance.observed == Observed::StepEnded);
    }

    pub(super) fn lookahead(&mut self, stream: Stream) -> &mut Lookahead {
        self.streams.get_mut(&stream).expect("the stream is awake")
    }

    /// Marks the stream as active, and stands down those that have gone quiet.
    pub(super) fn wake(&mut self, stream: Stream, now: Duration) {
        if !self.streams.contains_key(&stream) {
            let latest = self.streams.values().max_by_key(|it| it.last_active);
            let lookahead = Lookahead::after(latest);
            self.forget_oldest_stream();
            self.streams.insert(stream, lookahead);
        }
        self.lookahead(stream).last_active = now;
        for other in self.streams.values_mut() {
            if other.leases == 0 && now > other.last_active + IDLE_AFTER {
                other.stand_down(&mut self.groups);
            }
        }
    }

    fn forget_oldest_stream(&mut self) {
        if self.streams.len() < MOST_STREAMS {
            return;
        }
        let unleased = self.streams.iter_mut().filter(|(_, it)| it.leases == 0);
        if let Some((&stream, lookahead)) = unleased.min_by_key(|(_, it)| it.last_active) {
            lookahead.stand_down(&mut self.groups);
            self.streams.remove(&stream);
            self.timing.forget_stream(stream);
            // Resident groups would otherwise list every thread that ever read them.
            self.tracker.fence(stream);
        }
    }
}
