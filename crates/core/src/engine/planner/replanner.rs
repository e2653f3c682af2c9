//! Decides when to plan again, and whether a new plan is worth the move.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::forecast::{forecast, forecast_from};
use super::search::{choose, cost};
use super::{Cycle, Decision, Inputs, Plan, Prediction, Workload};
use crate::engine::groups::Groups;
use crate::engine::{GroupId, ModelId, Streaming};

/// A new plan is adopted only if its step is at most this share of the present one's. That keeps
/// plans from oscillating.
const WORTHWHILE: f64 = 0.98;
/// A search takes time, so it is repeated only once the present plan's cost, or a step's
/// compute, has moved by this share.
const COST_DRIFT: f64 = 0.02;
const COMPUTE_DRIFT: f64 = 0.3;
/// Reviews come at most this many steps apart, once a run has settled.
const MAX_PAUSE: u32 = 64;
/// If a step's time changes by this share, the work has changed and the plan is reviewed at once.
const STEP_DRIFT: f64 = 0.15;

#[derive(Default)]
pub(in crate::engine) struct Replanner {
    is_valid: bool,
    is_stale: bool,
    is_review_due: bool,
    /// What plans may spend: the budget, less the locked groups and what they must leave to the
    /// cache.
    budget: u64,
    /// The observed cycle that was last planned for.
    cycle: Cycle,
    last_search: SearchBasis,
    /// The most bytes that one op has needed from several groups.
    widest_op: u64,
    largest_slice: u64,
    reviews: u32,
    steps_to_next_review: u32,
    step_at_last_review: Option<Duration>,
    link_has_slack: bool,
    plans: u64,
}

/// The timings that the last search was based on.
#[derive(Clone, Copy, Default)]
struct SearchBasis {
    cost: f64,
    compute: f64,
    /// Whether every use had been timed.
    is_complete: bool,
}

impl Replanner {
    /// How many plans have been put in force.
    pub fn plans(&self) -> u64 {
        self.plans
    }

    /// Whether the link is idle for most of a step, so that copies can wait for a later fence.
    pub fn link_has_slack(&self) -> bool {
        self.link_has_slack
    }

    pub fn is_valid(&self) -> bool {
        self.is_valid
    }

    /// The budget or the models have changed.
    pub fn invalidate(&mut self) {
        self.is_valid = false;
    }

    /// Plans again at the end of the step. This is for a change that many groups may go through
    /// within one step, and that does no harm meanwhile.
    pub fn invalidate_after_lap(&mut self) {
        self.is_stale = true;
    }

    /// The plan must leave the cache room for the largest slice.
    pub fn note_slice(&mut self, bytes: u64) {
        self.is_valid &= bytes <= self.largest_slice;
        self.largest_slice = self.largest_slice.max(bytes);
    }

    /// A group has been removed, perhaps the largest slice.
    pub fn note_removal(&mut self) {
        (self.is_valid, self.largest_slice) = (false, 0);
    }

    /// A step has ended, or a lap of the cache.
    pub fn note_lap(&mut self) {
        self.is_valid &= !std::mem::take(&mut self.is_stale);
    }

    /// Forgets the groups that have been removed, or are no longer planned.
    pub fn purge(&mut self, groups: &Groups) {
        self.cycle.uses.retain(|&group| groups.is_planned(group));
    }

    /// Makes sure that the window will hold an op that needs several groups.
    pub fn note_op(&mut self, needed: &[GroupId], Inputs { groups, memory, .. }: Inputs) {
        let streamed =
            needed.iter().map(|&id| &groups[id]).filter(|it| !it.is_resident() && !it.is_sparse);
        let width: u64 = streamed.map(|group| group.bytes).sum();
        let is_too_wide = width > memory.window_bytes().max(self.widest_op);
        if needed.len() > 1 && is_too_wide && width <= self.budget {
            self.widest_op = width;
            self.invalidate();
        }
    }

    /// Records the typical time of recent steps. Call it before [`note_use`](Self::note_use).
    pub fn note_step(&mut self, typical: Option<Duration>) {
        self.note_lap();
        let has_moved = |(now, then): (Duration, _)| now.abs_diff(then) > then.mul_f64(STEP_DRIFT);
        if typical.zip(self.step_at_last_review).is_some_and(has_moved) {
            (self.reviews, self.steps_to_next_review) = (0, 0);
        }
        if self.steps_to_next_review == 0 {
            self.step_at_last_review = typical;
        }
    }

    /// Decides whether a review is due. One is when another model starts to loop, and otherwise at
    /// growing intervals. `looping` is the used group's model, if its stream repeats itself.
    pub fn note_use(&mut self, looping: Option<ModelId>, step_ended: bool) {
        if looping.is_some_and(|model| !self.cycle.models.contains(&model)) {
            self.reviews = 0;
        } else if !step_ended {
            return;
        } else if self.steps_to_next_review > 0 {
            self.steps_to_next_review -= 1;
            return;
        }
        // The first few steps are all reviewed, as their timings are still coming in.
        self.steps_to_next_review = 2u32.saturating_pow(self.reviews / 3).min(MAX_PAUSE) - 1;
        self.reviews += 1;
        self.is_review_due = true;
    }

    /// The caller must put the decision in force.
    pub fn replan_if_invalid(&mut self, inputs: Inputs) -> Option<Decision> {
        if std::mem::replace(&mut self.is_valid, true) {
            return None;
        }
        (self.reviews, self.steps_to_next_review, self.link_has_slack) = (0, 0, false);
        let (mut uses, groups) = (self.cycle.uses.clone(), inputs.groups);
        let set_aside = groups.locked_bytes() + groups.cache_reserve(inputs.memory.budget());
        self.budget = inputs.memory.budget() - set_aside;
        if uses.is_empty() {
            self.cycle.models.clear();
            self.last_search = SearchBasis::default();
            // A lone model will probably loop. Among several, wait and see which does.
            let models = groups.iter().filter(|group| group.is_guessed()).map(|group| group.model);
            if BTreeSet::from_iter(models).len() == 1 {
                uses = groups.ids().filter(|&id| groups[id].is_guessed()).collect();
            }
        }
        let (workload, members) = inputs.workload(&uses, self.widest_op);
        let plan = choose(&workload, self.budget, &inputs.plan_over(&members));
        Some(self.decide(members, plan))
    }

    /// If a review is due, looks for a better plan for `cycle`. The caller must put the decision
    /// in force.
    pub fn review(&mut self, cycle: impl FnOnce() -> Cycle, inputs: Inputs) -> Option<Decision> {
        std::mem::take(&mut self.is_review_due).then_some(())?;
        let Inputs { groups, memory, .. } = inputs;
        let looped_before = groups.models_of(&self.cycle.uses);
        self.cycle = cycle();
        if inputs.streaming == Streaming::OnDemand || groups.total_bytes() <= memory.budget() {
            return None;
        }
        let (workload, members) = inputs.workload(&self.cycle.uses, self.widest_op);
        // A streamed group that is larger than the window would evict residents on every step.
        let lacks_room = |&id: &GroupId| {
            let too_large = memory.window_bytes() + 1..=self.budget;
            !groups[id].is_resident() && too_large.contains(&groups[id].bytes)
        };
        // A group that every step uses should not stream while the cache of sparse groups has
        // memory. Even if its copies are hidden, they take more of the link than that memory saves
        // there.
        let streams_beside_a_cache = self.budget < memory.budget()
            && workload.sizes.iter().sum::<u64>() <= self.budget
            && members.iter().any(|&id| !groups[id].is_resident());
        let must_change = members.iter().any(lacks_room)
            || streams_beside_a_cache
            || looped_before != groups.models_of(&members);
        let (present, present_cost) =
            (inputs.plan_over(&members), present_cost(inputs, &workload, &members));

        let has_moved = |now: f64, then: f64, share: f64| (now - then).abs() > share * then;
        let SearchBasis { cost: last_cost, compute, is_complete } = self.last_search;
        let has_drifted = !is_complete
            || has_moved(present_cost, last_cost, COST_DRIFT)
            || has_moved(workload.compute(), compute, COMPUTE_DRIFT);
        let mut candidate = None;
        if must_change || has_drifted {
            candidate = Some(choose(&workload, self.budget, &present));
            let is_complete = workload.uses.iter().all(|used| used.compute > 0.0);
            self.last_search =
                SearchBasis { cost: present_cost, compute: workload.compute(), is_complete };
        }

        let rated = candidate.map(|plan| (cost(&workload, &plan), plan));
        let better = rated.filter(|(cost, _)| must_change || *cost < WORTHWHILE * present_cost);
        let in_force = better.as_ref().map_or(&present, |(_, plan)| plan);
        self.link_has_slack = workload.link_time(in_force) < workload.compute() / 4.0;
        let (cost, plan) = better?;
        self.last_search.cost = cost;
        Some(self.decide(members, plan))
    }

    /// Returns `None` until a cycle has been timed.
    pub fn prediction(&self, inputs: Inputs) -> Option<Prediction> {
        let (mut workload, members) = inputs.workload(&self.cycle.uses, self.widest_op);
        if inputs.streaming == Streaming::Serial {
            // Copies were timed as a part of their ops, and must not be counted again.
            workload.link_speed = f64::INFINITY;
        }
        let (plan, locked_bytes) = (inputs.plan_over(&members), inputs.groups.locked_bytes());
        (workload.compute() > 0.0).then(|| Prediction::new(workload, plan, locked_bytes))
    }

    /// A plan that is never reviewed.
    #[cfg(test)]
    pub fn impose(
        &mut self,
        members: &[GroupId],
        resident: Vec<bool>,
        window: u64,
        groups: &Groups,
    ) -> Decision {
        let cycle = Cycle { uses: Vec::new(), models: groups.models_of(members) };
        *self = Self {
            is_valid: true,
            budget: self.budget,
            cycle,
            steps_to_next_review: u32::MAX,
            ..Self::default()
        };
        self.decide(members.to_vec(), Plan { resident, window })
    }

    fn decide(&mut self, members: Vec<GroupId>, plan: Plan) -> Decision {
        self.plans += 1;
        Decision::new(members, plan, self.widest_op)
    }
}

/// One plan can reach different steady states, depending on where in the ring buffer a step starts.
/// This scores the state that it is in now. If that is poor, the same plan wins the review and
/// starts again with an empty window.
fn present_cost(inputs: Inputs, workload: &Workload, members: &[GroupId]) -> f64 {
    let plan = inputs.plan_over(members);
    let indices: HashMap<_, _> = members.iter().zip((0..).map(GroupId)).collect();
    let window = inputs.memory.window().filter(|window| window.bytes == plan.window);
    let lag = window.map_or(0.0, |window| {
        forecast_from(workload, &plan, window.renumbered(|id| indices.get(&id).copied()))
            - forecast(workload, &plan)
    });
    cost(workload, &plan) + lag
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reviews_grow_rarer_until_another_model_loops() {
        let mut replanner = Replanner::default();
        replanner.cycle.models.insert(ModelId(0));
        let mut is_reviewed = |model, step_ended| {
            replanner.note_use(Some(ModelId(model)), step_ended);
            std::mem::take(&mut replanner.is_review_due)
        };
        assert_eq!(
            Vec::from_iter((0..16).filter(|_| is_reviewed(0, true))),
            [0, 1, 2, 3, 5, 7, 9, 13]
        );
        assert!(!is_reviewed(0, false) && is_reviewed(1, false));
    }
}
