//! How long a pass over a model takes, by the number of its tokens.

use std::collections::{BTreeMap, VecDeque};

/// A size's time is the shortest of this many samples, as one may have compiled kernels or waited
/// for a new plan.
const SAMPLES: usize = 3;
/// A size that has not been timed for this many turns is forgotten, and so gets another try.
const TURNS_REMEMBERED: usize = 16;

/// Only powers of two are timed. Sizes that lie close together would give slopes of pure noise.
#[derive(Default)]
pub(super) struct Timings {
    by_size: BTreeMap<usize, Samples>,
}

#[derive(Default)]
struct Samples {
    seconds: VecDeque<f64>,
    age: usize,
}

impl Timings {
    pub fn record(&mut self, size: usize, seconds: f64) {
        if size.is_power_of_two() {
            let samples = self.by_size.entry(size).or_default();
            samples.age = 0;
            samples.seconds.push_front(seconds);
            samples.seconds.truncate(SAMPLES);
        }
    }

    pub fn end_turn(&mut self) {
        self.by_size.retain(|_, samples| {
            samples.age += 1;
            samples.age <= TURNS_REMEMBERED
        });
    }

    /// Each power of two up to twice the largest that was timed, with its seconds.
    pub fn estimates(&self) -> impl Iterator<Item = (usize, f64)> {
        let largest = self.by_size.keys().next_back().map_or(0, |size| 2 * size);
        let sizes = (0..).map(|power| 1 << power).take_while(move |&size| size <= largest);
        sizes.map(|size| (size, self.estimate(size)))
    }

    /// Interpolates between the two nearest timed sizes. More tokens never take less time in all,
    /// nor more time for each.
    fn estimate(&self, size: usize) -> f64 {
        let shortest = |samples: &Samples| samples.seconds.iter().copied().fold(f64::MAX, f64::min);
        let mut timed =
            Vec::from_iter(self.by_size.iter().map(|(&n, it)| (n as f64, shortest(it))));
        let size = size as f64;
        let distance = |&(other, _): &(f64, f64)| (other / size).ln().abs();
        timed.sort_by(|a, b| distance(a).total_cmp(&distance(b)));
        let (nearest, seconds) = timed[0];
        let slope = timed.get(1).map_or(0.0, |(other, its)| (its - seconds) / (other - nearest));
        seconds + slope.clamp(0.0, seconds / nearest) * (size - nearest)
    }
}
