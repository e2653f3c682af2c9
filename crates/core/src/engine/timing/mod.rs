//! Measures compute and link speed from the fences and copies that happen anyway.
//!
//! A stream is fenced before it stalls, so the uses between two of its fences run without a
//! pause for weights. They begin when the first has its weights and the earlier fence has passed.
//! A group's first few uses get fences of their own, and those times then say how to split the
//! time of a longer span.
//!
//! A span that finds the device idle takes the host's time to launch it and then the device's
//! to run it. In a busy queue the two overlap, so the shorter is latency and not compute.

mod samples;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

pub(super) use samples::UseTimes;

use super::groups::Groups;
use super::{CopyId, FenceId, GroupId, Stream};
use samples::Samples;

/// Stands in until a copy has been timed, in bytes a second. It is about PCIe 3 x16.
const ASSUMED_LINK_SPEED: f64 = 12e9;
/// The link's speed is a mean over about this many copies or seconds, whichever is longer. Now and
/// then the host holds one copy up for tens of milliseconds.
const LINK_COPIES: f64 = 100.0;
const LINK_SECONDS: f64 = 1.0;
/// The weight that the latency's past keeps at each sample.
const LATENCY_MEMORY: f64 = 0.95;
/// A longer delay is not latency but work, such as many launches or a kernel's compilation.
const MAX_LATENCY: Duration = Duration::from_millis(1);
/// A stream that is never fenced must not pile up uses.
const MAX_SPAN: usize = 1 << 16;

/// Uses on one stream that ran back to back.
#[derive(Clone, Debug)]
pub struct Span {
    pub stream: Stream,
    pub groups: Vec<GroupId>,
    pub start: Duration,
    /// The stream's use before these.
    after: Option<GroupId>,
    /// The last copy that had finished when the span began.
    last_finished_copy: CopyId,
}

#[derive(Default)]
struct StreamClock {
    open: Option<Span>,
    last_used: Option<GroupId>,
    last_passed: Duration,
    step_began: Option<Duration>,
    fenced_in_step: bool,
}

#[derive(Default)]
pub struct Timing {
    streams: BTreeMap<Stream, StreamClock>,
    awaiting_fence: VecDeque<(FenceId, Span)>,
    link_bytes: f64,
    link_seconds: f64,
    /// The latest copy that had to pin its memory. The driver delays launches meanwhile, so a span
    /// that began before that copy ended overstates its compute.
    last_pinning: CopyId,
    /// From a weight's arrival to its op's start on an idle device.
    latency: Duration,
    step: Samples,
}

impl Timing {
    pub fn used(
        &mut self,
        stream: Stream,
        group: GroupId,
        start: Duration,
        last_finished_copy: CopyId,
    ) {
        let StreamClock { open, last_used, .. } = self.streams.entry(stream).or_default();
        let after = last_used.replace(group);
        open.take_if(|span| span.groups.len() >= MAX_SPAN);
        let span = open.get_or_insert_with(|| Span {
            stream,
            groups: Vec::new(),
            start,
            after,
            last_finished_copy,
        });
        if span.groups.last() != Some(&group) {
            span.groups.push(group);
        }
    }

    pub fn fenced(&mut self, stream: Stream, fence: FenceId) {
        let Some(clock) = self.streams.get_mut(&stream) else { return };
        clock.fenced_in_step = true;
        self.awaiting_fence.extend(clock.open.take().map(|span| (fence, span)));
    }

    /// Returns the span that ended `at` this fence.
    pub fn passed(
        &mut self,
        fence: FenceId,
        launched: Duration,
        at: Duration,
        groups: &mut Groups,
    ) -> Option<Span> {
        self.awaiting_fence.front().filter(|(awaited, _)| *awaited == fence)?;
        let (_, mut span) = self.awaiting_fence.pop_front()?;
        let clock = self.streams.get_mut(&span.stream);
        let idle_from =
            clock.map_or(Duration::ZERO, |it| std::mem::replace(&mut it.last_passed, at));
        if idle_from <= span.start {
            let (on_host, on_device) =
                (launched.saturating_sub(span.start), at.saturating_sub(launched));
            let latency = on_host.min(on_device).min(MAX_LATENCY);
            self.latency =
                self.latency.mul_f64(LATENCY_MEMORY) + latency.mul_f64(1.0 - LATENCY_MEMORY);
            span.start += latency;
        }
        span.start = span.start.max(idle_from);
        span.groups.retain(|&group| groups.contains(group));
        if span.last_finished_copy >= self.last_pinning {
            split_time(&span, at, groups);
        }
        Some(span)
    }

    /// The stream is at the same point of its cycle as a step ago.
    pub fn step_ended(&mut self, stream: Stream, now: Duration, groups: &mut Groups) {
        let clock = self.streams.entry(stream).or_default();
        let was_fenced = std::mem::take(&mut clock.fenced_in_step);
        let Some(began) = clock.step_began.replace(now) else { return };
        let step = now.saturating_sub(began);
        self.step.push(step);
        // Without a fence there was no stall either, so the whole step was compute.
        if let Some(span) = clock.open.take_if(|_| !was_fenced) {
            split_time(&span, now, groups);
        }
    }

    /// The stream's cycle begins afresh.
    pub fn step_began(&mut self, stream: Stream, now: Duration) {
        self.streams.entry(stream).or_default().step_began = Some(now);
    }

    pub fn forget_stream(&mut self, stream: Stream) {
        self.streams.remove(&stream);
    }

    /// Drops the spans under way, which may name groups that are gone.
    pub fn forget_spans(&mut self) {
        self.awaiting_fence.clear();
        self.streams.values_mut().for_each(|clock| clock.open = None);
    }

    pub fn expect_pinning(&mut self, copy: CopyId) {
        self.last_pinning = copy;
    }

    pub fn latency(&self) -> Duration {
        self.latency
    }

    pub fn typical_step(&self) -> Option<Duration> {
        self.step.typical()
    }

    pub fn copied(&mut self, bytes: u64, took: Duration) {
        let kept = 1.0 - (took.as_secs_f64() / LINK_SECONDS).min(1.0 / LINK_COPIES);
        self.link_bytes = self.link_bytes * kept + bytes as f64;
        self.link_seconds = self.link_seconds * kept + took.as_secs_f64();
    }

    /// In bytes a second.
    pub fn measured_link_speed(&self) -> Option<f64> {
        (self.link_seconds > 0.0).then(|| self.link_bytes / self.link_seconds)
    }

    pub fn link_speed(&self) -> f64 {
        self.measured_link_speed().unwrap_or(ASSUMED_LINK_SPEED)
    }
}

/// Splits a span's time among its uses as their earlier times suggest, or else by size.
fn split_time(span: &Span, end: Duration, groups: &mut Groups) {
    let before = std::iter::once(span.after).chain(span.groups.iter().copied().map(Some));
    let uses = span.groups.iter().copied().zip(before);
    let earlier = |(group, after): (GroupId, _)| {
        Some(groups[group].compute.typical(after).filter(|it| !it.is_zero())?.as_secs_f64())
    };
    let sizes = || span.groups.iter().map(|&group| groups[group].bytes as f64).collect();
    let weights: Vec<_> = uses.clone().map(earlier).collect::<Option<_>>().unwrap_or_else(sizes);
    let total: f64 = weights.iter().sum();
    for ((group, after), weight) in uses.zip(weights) {
        let share = end.saturating_sub(span.start).mul_f64(weight / total);
        match after == Some(group) {
            true => groups[group].compute.prolong(share),
            false => groups[group].compute.push(after, share),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_is_split_by_size_unless_memory_was_being_pinned() {
        let (millis, stream) = (Duration::from_millis, Stream(0));
        for (last_pinning, expected) in [(1, [Some(millis(10)), Some(millis(30))]), (2, [None; 2])]
        {
            let (mut timing, (mut groups, ids)) = (Timing::default(), Groups::of_sizes(&[1, 3]));
            timing.expect_pinning(CopyId(last_pinning));
            ids.iter().for_each(|&id| timing.used(stream, id, millis(5), CopyId(1)));
            timing.fenced(stream, FenceId(1));
            timing.passed(FenceId(1), millis(5), millis(45), &mut groups).unwrap();
            assert_eq!([0, 1].map(|it| groups[ids[it]].compute.typical(None)), expected);
        }
    }
}
