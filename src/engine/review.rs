//! Decides when to plan again, for which cycle, and whether the new plan is worth the move.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::plan::{self, Plan, Use, Workload};
use super::{Engine, GroupId, ModelId, Stream, Streaming};

/// A new plan must promise a step this much shorter, which keeps plans from oscillating.
const WORTHWHILE: f64 = 0.98;
/// Timings that have moved by less than this share are not looked at again.
const DRIFT: f64 = 0.05;
/// Reviews come at most this many steps apart, once a run has settled.
const LONGEST_PAUSE: u32 = 64;
/// Streams that were active this recently share the plan.
const CONCURRENT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Review {
    is_valid: bool,
    /// The observed cycle that was last planned for, and its models.
    cycle: Vec<GroupId>,
    models: BTreeSet<ModelId>,
    /// The timings that the last search went by.
    basis: Basis,
    /// The most bytes that one op has needed from several groups.
    widest_op: u64,
    reviews: u32,
    steps_to_next: u32,
}

#[derive(Default)]
struct Basis {
    /// Each group's compute in a step.
    compute: HashMap<GroupId, f64>,
    copy_time: f64,
}

impl Basis {
    fn of(workload: &Workload, members: &[GroupId]) -> Self {
        let mut compute = HashMap::new();
        for used in &workload.uses {
            *compute.entry(members[used.group]).or_default() += used.compute;
        }
        Self { compute, copy_time: workload.copy_time() }
    }

    fn has_drifted_from(&self, earlier: &Self) -> bool {
        let change =
            |(group, now): (_, &f64)| (now - earlier.compute.get(group).unwrap_or(&0.0)).abs();
        self.compute.iter().map(change).sum::<f64>() > DRIFT * self.compute.values().sum::<f64>()
            || (self.copy_time - earlier.copy_time).abs() > DRIFT * earlier.copy_time
    }
}

impl Review {
    pub fn invalidate(&mut self) {
        self.is_valid = false;
    }

    pub fn retain(&mut self, keep: impl Fn(GroupId) -> bool) {
        self.cycle.retain(|&group| keep(group));
    }
}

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
            let step = plan::forecast(&self.workload, &plan::choose(&self.workload, middle));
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
        let (mut workload, members) = self.workload(&self.review.cycle);
        if self.streaming == Streaming::Serial {
            // Its copies were timed as a part of their ops.
            workload.link_speed = f64::INFINITY;
        }
        let plan = self.plan_over(&members);
        (workload.compute() > 0.0).then_some(Outlook { workload, plan })
    }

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
        self.adopt(&members, plan::choose(&workload, self.budget));
    }

    /// Looks for a better plan when another model starts to loop, or when timings have moved.
    pub(super) fn review_plan(
        &mut self,
        stream: Stream,
        group: GroupId,
        step_ended: bool,
        now: Duration,
    ) {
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

        let models_before = std::mem::take(&mut self.review.models);
        self.review.cycle = self.concurrent_cycles(stream, now);
        self.review.models = self.models_of(&self.review.cycle);
        if self.streaming == Streaming::OnDemand || self.groups.total_bytes() <= self.budget {
            return;
        }
        let (workload, members) = self.workload(&self.review.cycle);
        let basis = Basis::of(&workload, &members);
        let is_new = models_before != self.review.models;
        // A group that fits neither home would push residents out on every step.
        let is_homeless = |&id: &GroupId| {
            let group = &self.groups[id];
            !group.resident && (self.window_bytes + 1..=self.budget).contains(&group.bytes)
        };
        let must_change = members.iter().any(is_homeless);
        if !(is_new || must_change || basis.has_drifted_from(&self.review.basis)) {
            return;
        }
        self.review.basis = basis;
        let candidate = plan::choose(&workload, self.budget);
        let present = plan::forecast(&workload, &self.plan_over(&members));
        if is_new || must_change || plan::forecast(&workload, &candidate) < WORTHWHILE * present {
            self.adopt(&members, candidate);
            self.tracker.clear_window();
        }
    }

    /// The stream's cycle, then those of streams that are running other models.
    fn concurrent_cycles(&self, stream: Stream, now: Duration) -> Vec<GroupId> {
        let mut cycle: Vec<_> = self.streams[&stream].order.round().collect();
        // A ring can settle into several rhythms. Like a new window, the forecast starts here.
        cycle.rotate_right(1);
        for other in self.streams.values().filter(|it| now < it.last_active + CONCURRENT) {
            let covered = self.models_of(&cycle);
            cycle.extend(
                other.order.round().filter(|&id| !covered.contains(&self.groups[id].model)),
            );
        }
        cycle
    }

    fn models_of(&self, groups: &[GroupId]) -> BTreeSet<ModelId> {
        groups.iter().map(|&id| self.groups[id].model).collect()
    }

    /// Describes a cycle to the planner, with the groups that its indices stand for.
    fn workload(&self, cycle: &[GroupId]) -> (Workload, Vec<GroupId>) {
        let mut members = Vec::new();
        let mut index_of = HashMap::new();
        let before = cycle.last().into_iter().chain(cycle).copied();
        let mut describe = |(&id, before): (&GroupId, GroupId)| Use {
            group: *index_of.entry(id).or_insert_with(|| {
                members.push(id);
                members.len() - 1
            }),
            compute: self.groups[id]
                .compute
                .typical(Some(before))
                .unwrap_or_default()
                .as_secs_f64(),
        };
        let workload = Workload {
            uses: cycle.iter().zip(before).map(&mut describe).collect(),
            sizes: members.iter().map(|&id| self.groups[id].bytes).collect(),
            link_speed: self.timing.link_speed(),
            overlaps: self.streaming != Streaming::Serial,
            least_window: self.review.widest_op.min(self.budget),
        };
        (workload, members)
    }

    fn plan_over(&self, members: &[GroupId]) -> Plan {
        let resident = members.iter().map(|&id| self.groups[id].resident).collect();
        Plan { resident, window: self.window_bytes }
    }

    /// Puts a plan in force for good, so that a test can time it.
    #[cfg(test)]
    pub(super) fn impose_plan(&mut self, members: &[GroupId], resident: Vec<bool>, window: u64) {
        self.adopt(members, Plan { resident, window });
        let models = self.models_of(members);
        self.review =
            Review { is_valid: true, models, steps_to_next: u32::MAX, ..Review::default() };
    }

    fn adopt(&mut self, members: &[GroupId], plan: Plan) {
        let is_on_demand = self.streaming == Streaming::OnDemand;
        let everything_fits = !is_on_demand && self.groups.total_bytes() <= self.budget;
        self.groups.iter_mut().for_each(|group| group.resident = everything_fits);
        if everything_fits {
            self.window_bytes = 0;
        } else if is_on_demand {
            self.window_bytes = self.groups.largest().max(self.review.widest_op).min(self.budget);
        } else {
            for (&id, &resident) in members.iter().zip(&plan.resident) {
                self.groups[id].resident = resident;
            }
            self.window_bytes = plan.window;
            if plan.resident.iter().all(|&resident| resident) {
                self.spend_spare_budget(members);
            }
        }

        let owners = self.tracker.block_owners();
        self.strays = owners.filter(|&id| !self.groups[id].resident).collect();
        self.is_tidy = false;
        for lookahead in self.streams.values_mut() {
            lookahead.unarrange(usize::MAX, &mut self.groups);
        }
        self.counters.plans += 1;
        tracing::debug!(budget = self.budget, window = self.window_bytes, "new residency plan");
    }

    /// The whole cycle is resident. What is left gives other models a window, and then keeps the
    /// branches of the looping models that this cycle did not take.
    fn spend_spare_budget(&mut self, members: &[GroupId]) {
        let taken: u64 = members.iter().map(|&id| self.groups[id].bytes).sum();
        let mut spare = self.budget - taken;
        self.window_bytes = self.lean_budget().min(spare);
        spare -= self.window_bytes;
        let looping = self.models_of(members);
        for group in self.groups.iter_mut() {
            if looping.contains(&group.model) && !group.resident && group.bytes <= spare {
                group.resident = true;
                spare -= group.bytes;
            }
        }
    }
}
