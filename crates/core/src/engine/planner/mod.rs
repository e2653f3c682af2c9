//! The residency planner: splits a budget between groups that stay and the window for the rest.

mod forecast;
mod prediction;
mod replanner;
mod residency;
mod search;
mod spread;
mod workload;

pub use prediction::Prediction;
pub(super) use replanner::Replanner;
pub(super) use residency::Decision;
pub(super) use workload::{Cycle, Inputs};

/// When the link has time to spare, a stream is fenced this many times for each window's worth of
/// weights that it reads.
pub(super) const FENCES_PER_WINDOW: u64 = 4;

/// One use of a group, and the seconds of compute from it to the next use.
#[derive(Clone, Copy, Debug)]
struct Use {
    pub group: usize,
    pub compute: f64,
}

/// A step that repeats.
#[derive(Clone, Debug)]
struct Workload {
    pub sizes: Vec<u64>,
    pub uses: Vec<Use>,
    /// In bytes a second.
    pub link_speed: f64,
    /// The seconds from a copy's end to its op's start on an idle device.
    pub latency: f64,
    /// Whether copies can run beside compute.
    pub overlaps: bool,
    /// A window, if there is one, must be at least this large.
    pub min_window: u64,
    /// Whether another model streams between the steps.
    pub needs_window: bool,
}

impl Workload {
    pub fn compute(&self) -> f64 {
        self.uses.iter().map(|used| used.compute).sum()
    }

    /// The size of each use that the plan leaves to the window.
    pub fn streamed<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = u64> + 'a {
        let streamed = self.uses.iter().filter(|used| !plan.resident[used.group]);
        streamed.map(|used| self.sizes[used.group])
    }

    pub fn link_time(&self, plan: &Plan) -> f64 {
        self.streamed(plan).sum::<u64>() as f64 / self.link_speed
    }

    /// The link's time for a step in which nothing is resident.
    pub fn copy_time(&self) -> f64 {
        self.uses.iter().map(|used| self.sizes[used.group]).sum::<u64>() as f64 / self.link_speed
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Plan {
    pub resident: Vec<bool>,
    pub window: u64,
}
