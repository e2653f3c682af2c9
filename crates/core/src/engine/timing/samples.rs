//! The last few times of things that repeat.

use std::time::Duration;

use crate::engine::GroupId;

/// How many of a group's first uses are timed by themselves. With two, the lower median ignores a
/// first run that compiled kernels.
const PROBES: usize = 2;
/// Times are kept for at most this many different groups before this one.
const MAX_CONTEXTS: usize = 8;
/// A sample is taken to include a pause of the program if it is both this many times the shortest
/// one and longer than it by this much.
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
    /// The samples for each preceding group, with the latest one last.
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

    /// Adds time to the latest sample, for a use that went on after a fence.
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
