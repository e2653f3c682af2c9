//! Decides when to plan again, and whether the new plan is worth the move.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::plan::{self, Workload};
use super::{Engine, GroupId, ModelId, Stream, Streaming};

/// A new plan must promise a step this much shorter, which keeps plans from oscillating.
const WORTHWHILE: f64 = 0.98;
/// A search takes time, so it is repeated only once the present plan's cost, or a step's
/// compute, has moved by this share.
const COST_DRIFT: f64 = 0.02;
const COMPUTE_DRIFT: f64 = 0.3;
/// From this many uses on a search takes five milliseconds or more, so one that can wait is left
/// to another thread.
const USES_OF_A_LONG_SEARCH: usize = 32;
/// A step of this many seconds for each use is long enough to hide a search.
const SECONDS_THAT_HIDE_A_SEARCH: f64 = 3e-3;
/// Reviews come at most this many steps apart, once a run has settled.
const LONGEST_PAUSE: u32 = 64;

#[derive(Default)]
pub(super) struct Review {
    is_valid: bool,
    is_due: bool,
    /// The observed cycle that was last planned for.
    cycle: Vec<GroupId>,
    /// Its models, and those that run between its turns.
    models: BTreeSet<ModelId>,
    /// The timings that the last search went by.
    basis: Basis,
    /// The most bytes that one op has needed from several groups.
    widest_op: u64,
    reviews: u32,
    steps_to_next: u32,
}

#[derive(Clone, Copy, Default)]
struct Basis {
    cost: f64,
    compute: f64,
    /// Whether every use had been timed.
    is_complete: bool,
}

impl Review {
    pub fn cycle(&self) -> &[GroupId] {
        &self.cycle
    }

    pub fn widest_op(&self) -> u64 {
        self.widest_op
    }

    pub fn invalidate(&mut self) {
        self.is_valid = false;
    }

    /// Has the end of this step reviewed.
    pub fn hasten(&mut self) {
        self.steps_to_next = 0;
    }

    pub fn retain(&mut self, keep: impl Fn(GroupId) -> bool) {
        self.cycle.retain(|&group| keep(group));
    }
}

impl Engine {
    /// Whether the plan rests on a cycle in which this group's model ran.
    fn is_looping(&self, group: GroupId) -> bool {
        self.review.models.contains(&self.groups[group].model)
    }

    /// Makes sure that the window can hold an op that needs several groups.
    pub(super) fn note_width(&mut self, needed: &[GroupId]) {
        let streamed = needed.iter().map(|&id| &self.groups[id]).filter(|group| !group.resident);
        let width: u64 = streamed.map(|group| group.bytes).sum();
        let is_too_wide = width > self.window_bytes.max(self.review.widest_op);
        if needed.len() > 1 && is_too_wide && width <= self.budget {
            self.review.widest_op = width;
            self.review.invalidate();
        }
    }

    /// Plans afresh after a change of budget or models.
    pub(super) fn replan_if_invalid(&mut self) {
        if std::mem::replace(&mut self.review.is_valid, true) {
            return;
        }
        (self.review.reviews, self.review.steps_to_next) = (0, 0);
        let mut cycle = self.review.cycle.clone();
        if cycle.is_empty() {
            self.review.models.clear();
            self.review.basis = Basis::default();
            // A lone model will probably loop. Among several, wait and see which does.
            let models: BTreeSet<_> = self.groups.iter().map(|group| group.model).collect();
            if models.len() == 1 {
                cycle = self.groups.ids().filter(|&id| !self.groups[id].is_table).collect();
            }
        }
        let (workload, members) = self.workload(&cycle);
        self.adopt(&members, plan::choose(&workload, self.budget, &self.plan_over(&members)));
    }

    /// A review is due when another model starts to loop, and after more and more steps.
    pub(super) fn schedule_review(&mut self, stream: Stream, group: GroupId, step_ended: bool) {
        let is_repeat = self.streams[&stream].order.period().is_some();
        if is_repeat && !self.is_looping(group) {
            self.review.reviews = 0;
        } else if !step_ended {
            return;
        } else if self.review.steps_to_next > 0 {
            self.review.steps_to_next -= 1;
            return;
        }
        // The first few steps are all reviewed, as their timings are still coming in.
        self.review.steps_to_next =
            2u32.saturating_pow(self.review.reviews / 3).min(LONGEST_PAUSE) - 1;
        self.review.reviews += 1;
        self.review.is_due = true;
    }

    /// Looks for a better plan if a review is due. It can take milliseconds, which is why the
    /// fence that times the last op goes out first.
    pub(crate) fn review(&mut self, stream: Stream, now: Duration) {
        if !std::mem::take(&mut self.review.is_due) {
            return;
        }
        let looped_before = self.models_of(&self.review.cycle);
        (self.review.cycle, self.review.models) = self.concurrent_cycles(stream, now);
        if self.streaming == Streaming::OnDemand || self.groups.total_bytes() <= self.budget {
            return;
        }
        let (workload, members) = self.workload(&self.review.cycle);
        // A group that fits neither home would push residents out on every step.
        let is_homeless = |&id: &GroupId| {
            let group = &self.groups[id];
            !group.resident && (self.window_bytes + 1..=self.budget).contains(&group.bytes)
        };
        let must_change =
            members.iter().any(is_homeless) || looped_before != self.models_of(&members);
        let present = self.present_cost(&workload, &members);
        let has_moved = |now: f64, then: f64, share: f64| (now - then).abs() > share * then;
        let Basis { cost, compute, is_complete } = self.review.basis;
        let is_long = workload.uses.len() >= USES_OF_A_LONG_SEARCH;
        let is_hidden = present >= SECONDS_THAT_HIDE_A_SEARCH * workload.uses.len() as f64;
        let is_urgent = must_change || (!is_complete && is_hidden);
        let mut candidate = self.take_answer(&members).filter(|_| !is_urgent);
        let has_drifted = !is_complete
            || has_moved(present, cost, COST_DRIFT)
            || has_moved(workload.compute(), compute, COMPUTE_DRIFT);
        if is_urgent || (has_drifted && candidate.is_none()) {
            match is_urgent || !is_long {
                true => {
                    candidate =
                        Some(plan::choose(&workload, self.budget, &self.plan_over(&members)))
                }
                false => self.inquire(&workload, &members),
            }
            let is_complete = workload.uses.iter().all(|used| used.compute > 0.0);
            self.review.basis = Basis { cost: present, compute: workload.compute(), is_complete };
        }
        if let Some(candidate) = candidate {
            let cost = plan::cost(&workload, &candidate);
            if must_change || cost < WORTHWHILE * present {
                self.review.basis.cost = cost;
                self.adopt(&members, candidate);
                self.tracker.clear_window();
            }
        }
        self.link_has_slack =
            workload.link_time(&self.plan_over(&members)) < workload.compute() / 4.0;
    }

    /// A ring can settle into several rhythms, so this goes by the one that it is in. If that is
    /// poor, the same plan wins the review and starts afresh.
    fn present_cost(&self, workload: &Workload, members: &[GroupId]) -> f64 {
        let plan = self.plan_over(members);
        let indices: HashMap<_, _> = members.iter().zip((0..).map(GroupId)).collect();
        let window = self.tracker.window().filter(|window| window.bytes == plan.window);
        let lag = window.map_or(0.0, |window| {
            plan::forecast_from(workload, &plan, window.renumbered(|id| indices.get(&id).copied()))
                - plan::forecast(workload, &plan)
        });
        plan::cost(workload, &plan) + lag
    }

    /// Puts a plan in force for good, so that a test can time it.
    #[cfg(test)]
    pub(super) fn impose_plan(&mut self, members: &[GroupId], resident: Vec<bool>, window: u64) {
        self.adopt(members, plan::Plan { resident, window });
        let models = self.models_of(members);
        self.review =
            Review { is_valid: true, models, steps_to_next: u32::MAX, ..Review::default() };
    }
}
