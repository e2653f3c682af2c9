//! Lets threads that run the same model share its copies.
//!
//! A stream that misses a group holds back while another is on its way to that group. The last
//! stream still running picks the others up as it comes round, and they then travel together.

use std::time::Duration;

use super::lookahead::Lookahead;
use super::{Engine, GroupId, Stream, Streaming};

impl Engine {
    /// Whether to put off asking for an announced op's groups. Ask again after a release, or a
    /// little later. It ends within one step of the other stream, or when that goes quiet.
    pub(crate) fn holds_back(&mut self, stream: Stream, needed: &[GroupId], now: Duration) -> bool {
        if self.streaming == Streaming::Serial {
            return false;
        }
        self.purge();
        self.wake(stream, now);
        let is_coming =
            |group| self.others_running(stream).any(|other: &Lookahead| other.order.expects(group));
        let misses =
            |group| !self.groups[group].resident && self.tracker.placement(group).is_none();
        let awaited = needed.iter().copied().find(|&group| misses(group) && is_coming(group));
        self.lookahead(stream).awaits = awaited;
        if awaited.is_some() {
            self.tracker.fence(stream);
        }
        awaited.is_some()
    }

    /// The window bytes that the stream may fill ahead with groups like this one.
    pub(super) fn window_share(&self, stream: Stream, group: GroupId) -> u64 {
        let rivals = self.others_running(stream).filter(|other| !other.order.expects(group));
        self.window_bytes / (1 + rivals.count() as u64)
    }

    /// Whether to fence the stream's reads of the window now, between two of its ops. A fence made
    /// by another thread would cut a fused chain anywhere, and each new cut compiles new kernels.
    pub(super) fn fences_for_company(&self, stream: Stream) -> bool {
        self.streams[&stream].unfenced_bytes > 0
            && self.streams.iter().any(|(&other, it)| other != stream && it.is_active())
    }

    fn others_running(&self, stream: Stream) -> impl Iterator<Item = &Lookahead> {
        let is_held =
            |it: &Lookahead| it.awaits.is_some_and(|it| self.tracker.placement(it).is_none());
        let others = self.streams.iter().filter(move |&(&other, _)| other != stream);
        others.map(|(_, it)| it).filter(move |it| it.is_active() && !is_held(it))
    }
}
