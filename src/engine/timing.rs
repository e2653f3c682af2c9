//! Measures compute and link speed from the fences and copies that happen anyway.
//!
//! A stream is fenced before it stalls, so the uses between two of its fences run without a
//! pause for weights. They begin when the first has its weights and the earlier fence has passed.
//! A group's first few uses get fences of their own, and those times then say how to split the
//! time of a longer stretch.
//!
//! A stretch that finds the device idle takes the host's time to launch it and then the device's
//! to run it. In a busy queue the two overlap, so the shorter is latency and not compute.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::groups::Groups;
use super::samples::Samples;
use super::{CopyId, FenceId, GroupId, Stream};

/// Stands in until a copy has been timed, in bytes a second. It is about PCIe 3 x16.
const ASSUMED_LINK_SPEED: f64 = 12e9;
/// The link's speed is a mean over about this many copies or seconds, whichever is longer. Now and
/// then the host holds one copy up for tens of milliseconds.
const LINK_COPIES: f64 = 100.0;
const LINK_SECONDS: f64 = 1.0;
/// The weight that the latency's past keeps at each sample.
const LATENCY_MEMORY: f64 = 0.95;
/// Anything longer is work: many launches, or a kernel being compiled.
const LONGEST_LATENCY: Duration = Duration::from_millis(1);
/// A stream that is never fenced must not pile up uses.
const LONGEST_STRETCH: usize = 1 << 16;

/// Uses on one stream that ran back to back.
#[derive(Clone, Debug)]
pub(crate) struct Stretch {
    pub stream: Stream,
    pub groups: Vec<GroupId>,
    pub start: Duration,
    /// The stream's use before these.
    after: Option<GroupId>,
    /// When it began.
    last_finished_copy: CopyId,
}

#[derive(Default)]
struct StreamClock {
    open: Option<Stretch>,
    last_used: Option<GroupId>,
    last_passed: Duration,
    step_began: Option<Duration>,
    fenced_in_step: bool,
}

#[derive(Default)]
pub(super) struct Timing {
    streams: BTreeMap<Stream, StreamClock>,
    awaiting_fence: VecDeque<(FenceId, Stretch)>,
    link_bytes: f64,
    link_seconds: f64,
    /// The latest copy that had to pin its memory. The driver holds launches up meanwhile, so a
    /// stretch that began before it ended says little about compute.
    pub last_pinning: CopyId,
    /// From a weight's arrival to its op's start on an idle device.
    pub latency: Duration,
    pub step: Samples,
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
        open.take_if(|stretch| stretch.groups.len() >= LONGEST_STRETCH);
        let stretch = open.get_or_insert_with(|| Stretch {
            stream,
            groups: Vec::new(),
            start,
            after,
            last_finished_copy,
        });
        if stretch.groups.last() != Some(&group) {
            stretch.groups.push(group);
        }
    }

    pub fn fenced(&mut self, stream: Stream, fence: FenceId) {
        let Some(clock) = self.streams.get_mut(&stream) else { return };
        clock.fenced_in_step = true;
        self.awaiting_fence.extend(clock.open.take().map(|stretch| (fence, stretch)));
    }

    /// Returns the stretch that ended `at` this fence.
    pub fn passed(
        &mut self,
        fence: FenceId,
        launched: Duration,
        at: Duration,
        groups: &mut Groups,
    ) -> Option<Stretch> {
        self.awaiting_fence.front().filter(|(awaited, _)| *awaited == fence)?;
        let (_, mut stretch) = self.awaiting_fence.pop_front()?;
        let clock = self.streams.get_mut(&stretch.stream);
        let idle_from =
            clock.map_or(Duration::ZERO, |it| std::mem::replace(&mut it.last_passed, at));
        if idle_from <= stretch.start {
            let (on_host, on_device) =
                (launched.saturating_sub(stretch.start), at.saturating_sub(launched));
            let latency = on_host.min(on_device).min(LONGEST_LATENCY);
            self.latency =
                self.latency.mul_f64(LATENCY_MEMORY) + latency.mul_f64(1.0 - LATENCY_MEMORY);
            stretch.start += latency;
        }
        stretch.start = stretch.start.max(idle_from);
        stretch.groups.retain(|&group| groups.contains(group));
        if stretch.last_finished_copy >= self.last_pinning {
            share_out(&stretch, at, groups);
        }
        Some(stretch)
    }

    /// The stream is at the same point of its cycle as a step ago.
    pub fn step_ended(&mut self, stream: Stream, now: Duration, groups: &mut Groups) {
        let clock = self.streams.entry(stream).or_default();
        let was_fenced = std::mem::take(&mut clock.fenced_in_step);
        let Some(began) = clock.step_began.replace(now) else { return };
        let step = now.saturating_sub(began);
        self.step.push(step);
        // Without a fence there was no stall either, so the whole step was compute.
        if let Some(stretch) = clock.open.take_if(|_| !was_fenced) {
            share_out(&stretch, now, groups);
        }
    }

    /// The stream's cycle begins afresh.
    pub fn step_began(&mut self, stream: Stream, now: Duration) {
        self.streams.entry(stream).or_default().step_began = Some(now);
    }

    pub fn forget_stream(&mut self, stream: Stream) {
        self.streams.remove(&stream);
    }

    /// Drops the stretches under way, which may name groups that are gone.
    pub fn forget_stretches(&mut self) {
        self.awaiting_fence.clear();
        self.streams.values_mut().for_each(|clock| clock.open = None);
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

/// Splits a stretch's time among its uses as their earlier times suggest, or else by size.
fn share_out(stretch: &Stretch, end: Duration, groups: &mut Groups) {
    let before = std::iter::once(stretch.after).chain(stretch.groups.iter().copied().map(Some));
    let uses = stretch.groups.iter().copied().zip(before);
    let earlier = |(group, after): (GroupId, _)| {
        Some(groups[group].compute.typical(after).filter(|it| !it.is_zero())?.as_secs_f64())
    };
    let sizes = || stretch.groups.iter().map(|&group| groups[group].bytes as f64).collect();
    let weights: Vec<_> = uses.clone().map(earlier).collect::<Option<_>>().unwrap_or_else(sizes);
    let total: f64 = weights.iter().sum();
    for ((group, after), weight) in uses.zip(weights) {
        let share = end.saturating_sub(stretch.start).mul_f64(weight / total);
        match after == Some(group) {
            true => groups[group].compute.prolong(share),
            false => groups[group].compute.push(after, share),
        }
    }
}
