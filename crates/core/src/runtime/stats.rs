//! Counts what has moved and where the time went, and keeps the timeline.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::trace::{Lane, Trace};
use crate::engine::Stream;

/// A wait shorter than this is only the lease's own overhead, and is not counted as a stall.
const MIN_STALL: Duration = Duration::from_micros(5);
/// Shorter upkeep holds no op up, and is left out of the timeline.
const MIN_UPKEEP: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub peak_weight_bytes: u64,
    pub streamed_bytes: u64,
    pub transfers: u64,
    pub lookups: u64,
    pub temporary_copies: u64,
    pub stall: Duration,
}

pub(super) struct Stats {
    totals: Totals,
    trace: Option<Trace>,
}

impl Stats {
    pub fn new(has_trace: bool) -> Self {
        Self { totals: Totals::default(), trace: has_trace.then(Trace::default) }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn trace(&self) -> Option<&Trace> {
        self.trace.as_ref()
    }

    pub fn note_weight_bytes(&mut self, bytes: u64) {
        self.totals.peak_weight_bytes = self.totals.peak_weight_bytes.max(bytes);
    }

    pub fn copied(&mut self, name: Arc<str>, bytes: u64, time: Range<Duration>) {
        self.totals.transfers += u64::from(bytes > 0);
        self.totals.streamed_bytes += bytes;
        self.add(Lane::Copies, || name, time);
    }

    pub fn looked_up(&mut self, bytes: u64) {
        self.totals.lookups += 1;
        self.totals.streamed_bytes += bytes;
    }

    pub fn made_temporary_copy(&mut self) {
        self.totals.temporary_copies += 1;
    }

    pub fn computed(
        &mut self,
        stream: Stream,
        name: impl FnOnce() -> Arc<str>,
        time: Range<Duration>,
    ) {
        self.add(Lane::Compute(stream), name, time);
    }

    pub fn stalled(
        &mut self,
        stream: Stream,
        name: impl FnOnce() -> Arc<str>,
        time: Range<Duration>,
    ) {
        if time.end - time.start >= MIN_STALL {
            self.totals.stall += time.end - time.start;
            self.add(Lane::Stalls(stream), name, time);
        }
    }

    /// Planning, allocating or freeing.
    pub fn upkeep(&mut self, name: &str, time: Range<Duration>) {
        if time.end - time.start >= MIN_UPKEEP {
            self.add(Lane::Upkeep, || name.into(), time);
        }
    }

    fn add(&mut self, lane: Lane, name: impl FnOnce() -> Arc<str>, time: Range<Duration>) {
        if let Some(trace) = &mut self.trace {
            trace.add(lane, name(), time);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brief_waits_are_neither_counted_nor_drawn() {
        let mut stats = Stats::new(true);
        for micros in [1, 1000] {
            let time = Duration::ZERO..Duration::from_micros(micros);
            stats.stalled(Stream(0), || "weight".into(), time.clone());
            stats.upkeep("free", time);
        }
        assert_eq!(stats.totals().stall, Duration::from_millis(1));
        assert_eq!(stats.trace().unwrap().to_json().to_string().matches(r#""ph":"X""#).count(), 2);
    }
}
