//! What the present plan promises, and what a larger budget would.

use std::time::Duration;

use super::forecast::forecast;
use super::search::choose;
use super::{Plan, Workload};

/// A copy of what a forecast needs, so that a report can work it out without holding the engine.
pub struct Prediction {
    workload: Workload,
    plan: Plan,
    /// The bytes of locked groups, which take part of the budget but are no part of the plan.
    locked_bytes: u64,
}

impl Prediction {
    pub(super) fn new(workload: Workload, plan: Plan, locked_bytes: u64) -> Self {
        Self { workload, plan, locked_bytes }
    }

    pub fn step(&self) -> Duration {
        Duration::from_secs_f64(forecast(&self.workload, &self.plan))
    }

    pub fn compute(&self) -> Duration {
        Duration::from_secs_f64(self.workload.compute())
    }

    /// Roughly the smallest budget, from `budget` up, at which a step takes at most `slack` times
    /// its compute.
    pub fn budget_for(&self, slack: f64, budget: u64) -> u64 {
        let budget = budget.saturating_sub(self.locked_bytes);
        let (mut too_small, mut enough) = (budget, self.workload.sizes.iter().sum::<u64>());
        while enough.saturating_sub(too_small) > enough / 32 {
            let middle = too_small.midpoint(enough);
            let step = forecast(&self.workload, &choose(&self.workload, middle, &self.plan));
            if step <= slack * self.workload.compute() {
                enough = middle;
            } else {
                too_small = middle;
            }
        }
        enough.max(budget) + self.locked_bytes
    }
}
