//! The residency planner: splits a budget between groups that stay and the window for the rest.

mod forecast;
mod search;
mod spread;

pub(super) use forecast::forecast;
pub(super) use search::choose;

/// One use of a group, and the seconds of compute from it to the next use.
#[derive(Clone, Copy, Debug)]
pub(super) struct Use {
    pub group: usize,
    pub compute: f64,
}

/// A step that repeats.
#[derive(Clone, Debug)]
pub(super) struct Workload {
    pub sizes: Vec<u64>,
    pub uses: Vec<Use>,
    /// In bytes a second.
    pub link_speed: f64,
    /// Whether copies can run beside compute.
    pub overlaps: bool,
    /// A window, if there is one, must be at least this large.
    pub least_window: u64,
}

impl Workload {
    pub fn compute(&self) -> f64 {
        self.uses.iter().map(|used| used.compute).sum()
    }

    /// The link's time for a step in which nothing is resident.
    pub fn copy_time(&self) -> f64 {
        self.uses.iter().map(|used| self.sizes[used.group]).sum::<u64>() as f64 / self.link_speed
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub resident: Vec<bool>,
    pub window: u64,
}
