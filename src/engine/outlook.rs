//! What the present plan promises, and what a larger budget would.

use std::time::Duration;

use super::plan::{self, Plan, Workload};
use super::{Engine, Streaming};

/// A copy of what a forecast needs, so that a report can work it out without holding the engine.
pub(crate) struct Outlook {
    workload: Workload,
    plan: Plan,
}

impl Outlook {
    pub fn step(&self) -> Duration {
        Duration::from_secs_f64(plan::forecast(&self.workload, &self.plan))
    }

    pub fn compute(&self) -> Duration {
        Duration::from_secs_f64(self.workload.compute())
    }

    /// About the least budget above `budget` whose step is within `slack` times the compute.
    pub fn budget_for(&self, slack: f64, budget: u64) -> u64 {
        let (mut too_small, mut enough) = (budget, self.workload.sizes.iter().sum::<u64>());
        while enough.saturating_sub(too_small) > enough / 32 {
            let middle = too_small.midpoint(enough);
            let step =
                plan::forecast(&self.workload, &plan::choose(&self.workload, middle, &self.plan));
            if step <= slack * self.workload.compute() {
                enough = middle;
            } else {
                too_small = middle;
            }
        }
        enough.max(budget)
    }
}

impl Engine {
    /// The present plan against the latest cycle, once one has been timed.
    pub(crate) fn outlook(&mut self) -> Option<Outlook> {
        self.purge();
        self.replan_if_invalid();
        let (mut workload, members) = self.workload(self.review.cycle());
        if self.streaming == Streaming::Serial {
            // Its copies were timed as a part of their ops.
            workload.link_speed = f64::INFINITY;
        }
        let plan = self.plan_over(&members);
        (workload.compute() > 0.0).then_some(Outlook { workload, plan })
    }
}
