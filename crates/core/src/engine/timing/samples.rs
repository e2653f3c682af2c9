//! The last few times of things that repeat.

use std::time::Duration;

use crate::engine::GroupId;

/// Enough for their median to ignore a first run spent compiling kernels.
const PROBES: usize = 2;
/// A group that follows more groups than this is timed after the latest of them only.
const MAX_CONTEXTS: usize = 8;
/// A sample that is both this many times the shortest and this much longer has a pause in it.
const PAUSE_FACTOR: u32 = 4;
const MIN_PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Default)]
pub(super) struct Samples {
    latest: [Duration; 5],
    count: usize,
}

impl Samples {
    pub fn push(&mut self, sample: Duration) {
        self.latest[self.count % self.latest.len()] = sample;
        self.count += 1;
    }

    /// The lower median of those without a pause. A step's last use also spans whatever the program
    /// does before the next step, which may be something else entirely.
    pub fn typical(&self) -> Option<Duration> {
        let mut latest = self.latest;
        let taken = &mut latest[..self.count.min(self.latest.len())];
        taken.sort_unstable();
        let longest = (*taken.first()? * PAUSE_FACTOR).max(taken[0] + MIN_PAUSE);
        Some(taken[(taken.partition_point(|&it| it <= longest) - 1) / 2])
    }
}

/// The time from a use of a group to the use of the next. A group that a step uses twice may
/// lead into very different work, so its uses are told apart by the group before them.
#[derive(Default)]
pub(in crate::engine) struct UseTimes {
    /// The latest last.
    contexts: Vec<(Option<GroupId>, Samples)>,
}

impl UseTimes {
    pub fn push(&mut self, after: Option<GroupId>, sample: Duration) {
        let known = self.contexts.iter().position(|context| context.0 == after);
        let mut context = known.map_or((after, Samples::default()), |it| self.contexts.remove(it));
        context.1.push(sample);
        if self.contexts.len() == MAX_CONTEXTS {
            self.contexts.remove(0);
        }
        self.contexts.push(context);
    }

    /// The latest use went on after a fence.
    pub fn prolong(&mut self, more: Duration) {
        if let Some((_, Samples { latest, count })) = self.contexts.last_mut() {
            latest[(*count - 1) % latest.len()] += more;
        }
    }

    pub fn typical(&self, after: Option<GroupId>) -> Option<Duration> {
        let known = self.contexts.iter().find(|context| context.0 == after);
        known.or(self.contexts.last())?.1.typical()
    }

    pub fn needs_probe(&self) -> bool {
        self.contexts.iter().all(|(_, samples)| samples.count < PROBES)
            && self.contexts.len() < MAX_CONTEXTS
    }
}
