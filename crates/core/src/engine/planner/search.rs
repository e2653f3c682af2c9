//! Searches for a plan: tries a range of window sizes, then improves the best plans by small
//! changes.

use std::collections::BTreeSet;

use super::forecast::{ADVERSE, NOMINAL, forecast_under};
use super::spread::{resident_bytes, spread};
use super::{FENCES_PER_WINDOW, Plan, Workload};

/// Kernels switch to slower 64-bit indexing on views of a larger allocation.
const MAX_WINDOW: u64 = (2 << 30) - (1 << 20);
/// Ops wait while a plan is made, so refinement is limited. For each second of a step it may
/// simulate this many uses, which takes a few percent of that second, and no more than the limit.
const REFINEMENT_PER_SECOND: f64 = 60_000.0;
const REFINEMENT_LIMIT: f64 = 20_000.0;
/// The host's time for one fence, in seconds.
const FENCE_COST: f64 = 50e-6;
/// Copying this many bytes takes so long that the time of a fence no longer matters.
const BYTES_THAT_HIDE_A_FENCE: u64 = 16 << 20;
/// The host can launch ops only as far ahead as the window reaches. With a lead of about this
/// many seconds, its slow stretches no longer leave the device idle.
const AMPLE_LEAD: f64 = 10e-3;
const STEPS_TO_REPAY_A_MOVE: f64 = 50.0;
/// How much a plan's step under a slow link counts. Ops that waited for their weights were timed as
/// slower than they are, so the link often has less time to hide its copies than the timings say.
const ADVERSE_WEIGHT: f64 = 0.3;
/// The compute that is assumed for an untimed use, as a share of its copy's time. A plan made for
/// this share is nearly as good for a much larger or smaller one.
const GUESSED_COMPUTE: f64 = 0.5;
/// The weights of the tie-breakers in a plan's cost.
const SHORT_LEAD_WEIGHT: f64 = 0.03;
const STREAMED_WEIGHT: f64 = 0.002;

/// The plan with the shortest step that the search finds. It never exceeds `budget`, and
/// among near equals it stays close to `present`.
pub(super) fn choose(workload: &Workload, budget: u64, present: &Plan) -> Plan {
    let groups = workload.sizes.len();
    let for_others = if workload.needs_window && groups > 0 { workload.min_window } else { 0 };
    if workload.sizes.iter().sum::<u64>() + for_others <= budget {
        return Plan { resident: vec![true; groups], window: 0 };
    }
    if workload.sizes.iter().any(|&bytes| bytes > budget) {
        // A group that is larger than the budget evicts all others on every step, so none can stay.
        return Plan { resident: vec![false; groups], window: budget.min(MAX_WINDOW) };
    }
    let workload = &with_guesses(workload, budget);
    let search = Search { workload, budget, present };
    let mut starts = BTreeSet::from([vec![false; groups]]);
    for window in search.windows() {
        let whole = window as f64;
        // `reach` bounds how far the link may get ahead. A short one makes groups resident before
        // the prefetched lead has run out.
        for (largest_streamed, reach) in
            [(window, whole), (window / 2, whole), (window, whole / 4.0), (window, f64::INFINITY)]
        {
            starts.extend(spread(workload, budget - window, largest_streamed, reach));
        }
    }
    let mut ranked: Vec<_> = starts.into_iter().filter_map(|it| search.rate(it)).collect();
    ranked.sort_by(|a, b| a.cost.total_cmp(&b.cost));

    let work = (REFINEMENT_PER_SECOND * ranked[0].cost).min(REFINEMENT_LIMIT);
    let mut trials = work as usize / workload.uses.len();
    let amended =
        search.rate(present.resident.clone()).map(|it| search.refine(it, &mut { trials }));
    cheapest(ranked.into_iter().map(|start| search.refine(start, &mut trials)).chain(amended))
}

/// Gives each use that has not been timed a compute time in proportion to its size.
fn with_guesses(workload: &Workload, budget: u64) -> Workload {
    let streamed_share = (1.0 - budget as f64 / workload.sizes.iter().sum::<u64>() as f64).max(0.0);
    let seconds_per_byte = GUESSED_COMPUTE * streamed_share / workload.link_speed;
    let mut guessed = workload.clone();
    for used in guessed.uses.iter_mut().filter(|used| used.compute == 0.0) {
        used.compute = workload.sizes[used.group] as f64 * seconds_per_byte;
    }
    guessed
}

/// A plan's step time in seconds, plus penalties for a short lead, for suffering under a slow link,
/// and for each streamed byte.
pub(super) fn cost(workload: &Workload, plan: &Plan) -> f64 {
    let between_fences = (plan.window / FENCES_PER_WINDOW).clamp(1, BYTES_THAT_HIDE_A_FENCE) as f64;
    let fences = workload.streamed(plan).map(|bytes| (bytes as f64 / between_fences).min(1.0));
    let fences = if workload.overlaps { fences.sum() } else { 0.0 };
    // Compute may be limited by the host, which fences then slow down.
    let step =
        forecast_under(workload, plan, NOMINAL).max(workload.compute() + FENCE_COST * fences);
    let streamed = workload.streamed(plan).sum::<u64>() as f64;
    let lead = step * plan.window as f64 / streamed;
    let shortness =
        if streamed > 0.0 && workload.overlaps { AMPLE_LEAD / (AMPLE_LEAD + lead) } else { 0.0 };
    step * (1.0 + SHORT_LEAD_WEIGHT * shortness)
        + ADVERSE_WEIGHT * forecast_under(workload, plan, ADVERSE)
        + STREAMED_WEIGHT * workload.link_time(plan)
}

fn cheapest(plans: impl Iterator<Item = Rated>) -> Plan {
    let best = plans.min_by(|a, b| a.cost.total_cmp(&b.cost));
    best.expect("streaming everything is always a plan").plan
}

struct Rated {
    plan: Plan,
    cost: f64,
}

struct Search<'a> {
    workload: &'a Workload,
    budget: u64,
    present: &'a Plan,
}

impl Search<'_> {
    /// Small multiples of the largest sizes, and a geometric series for everything between.
    fn windows(&self) -> BTreeSet<u64> {
        let sizes: BTreeSet<_> = self.workload.sizes.iter().copied().collect();
        let multiples = sizes.iter().rev().take(3).flat_map(|size| (1..=4).map(move |n| n * size));
        let smallest = sizes.first().copied().unwrap_or(1);
        let series = std::iter::successors(Some(self.budget.min(MAX_WINDOW)), |window| {
            Some(window / 3 * 2).filter(|&next| next >= smallest)
        });
        multiples
            .chain(series.take(16))
            .map(|window| window.max(self.workload.min_window))
            .filter(|&window| window <= self.budget)
            .collect()
    }

    /// Scores a choice of resident groups, with the rest of the budget as the window. Returns
    /// `None` if that window is too small.
    fn rate(&self, resident: Vec<bool>) -> Option<Rated> {
        let sizes = &self.workload.sizes;
        let left = self.budget.checked_sub(resident_bytes(sizes, resident.iter().copied()))?;
        let streamed = (0..sizes.len()).filter(|&group| !resident[group]).map(|group| sizes[group]);
        let largest = streamed.max().unwrap_or(0);
        let needed = largest.max(self.workload.min_window.min(self.budget));
        if left < needed {
            return None;
        }
        let plan = Plan { window: left.min(MAX_WINDOW.max(3 * needed)), resident };
        let is_dropped =
            std::iter::zip(&self.present.resident, &plan.resident).map(|(&was, &is)| was && !is);
        let moving = resident_bytes(sizes, is_dropped) as f64 / self.workload.link_speed;
        Some(Rated { cost: cost(self.workload, &plan) + moving / STEPS_TO_REPAY_A_MOVE, plan })
    }

    /// Moves one or two groups at a time between resident and streamed, for as long as that
    /// improves the plan and `trials` last.
    fn refine(&self, mut best: Rated, trials: &mut usize) -> Rated {
        let groups = self.workload.sizes.len();
        loop {
            let cost_before = best.cost;
            for distance in 0..groups {
                for first in 0..groups - distance {
                    let Some(left) = trials.checked_sub(1) else { return best };
                    *trials = left;
                    let mut resident = best.plan.resident.clone();
                    resident[first] ^= true;
                    resident[first + distance] ^= distance > 0;
                    if let Some(better) = self.rate(resident).filter(|it| it.cost < best.cost) {
                        best = better;
                    }
                }
            }
            if best.cost >= cost_before {
                return best;
            }
        }
    }
}
