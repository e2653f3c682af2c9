//! Predicts a plan's step time by playing the window, the link and the compute queue against
//! each other, with the rules of admission for one stream.

use super::{Plan, Workload};
use crate::engine::GroupId;
use crate::engine::memory::Window;
use crate::engine::streams::MAX_LOOKAHEAD;

/// The overheads that a forecast assumes.
#[derive(Clone, Copy)]
pub(super) struct Conditions {
    /// The seconds from a kernel's end to the start of the copy that waited for it, or from a
    /// copy's end to the start of its kernel.
    pub hand_over: f64,
    /// The share of the measured link speed that is achieved.
    pub link: f64,
}

pub(super) const NOMINAL: Conditions = Conditions { hand_over: 30e-6, link: 1.0 };
/// A busy host and link. Among near equals, the plan that suffers least here is the safest.
pub(super) const ADVERSE: Conditions = Conditions { hand_over: 500e-6, link: 0.8 };

/// The seconds that it takes to free and allocate memory for a group that has no place in the plan.
const STRAY_COST: f64 = 2e-3;
/// Each step starts at another place in the ring buffer, so the forecast averages this many steps,
/// or more if they have few uses. Half as many run first, to fill the window.
const MIN_TIMED_STEPS: usize = 3;
const MIN_TIMED_USES: usize = 48;

/// The steady step time in seconds.
pub(super) fn forecast(workload: &Workload, plan: &Plan) -> f64 {
    forecast_under(workload, plan, NOMINAL)
}

/// Like [`forecast`], from a window that is in use. Its ids are the workload's indices.
pub(super) fn forecast_from(workload: &Workload, plan: &Plan, window: Window) -> f64 {
    play(workload, plan, NOMINAL, window)
}

pub(super) fn forecast_under(workload: &Workload, plan: &Plan, conditions: Conditions) -> f64 {
    play(workload, plan, conditions, Window::new(plan.window))
}

fn play(workload: &Workload, plan: &Plan, conditions: Conditions, window: Window) -> f64 {
    if !workload.overlaps {
        return workload.compute() + workload.link_time(plan);
    }
    let mut groups = vec![GroupState::default(); workload.sizes.len()];
    window.groups().for_each(|GroupId(other)| groups[other].ready = Some(0.0));
    let mut play = Play { workload, conditions, groups, window, link_free: 0.0, link_busy: 0.0 };
    let period = workload.uses.len();
    let timed_steps = (MIN_TIMED_USES / period.max(1)).max(MIN_TIMED_STEPS);
    let first_timed = timed_steps / 2 * period;
    let group_at = |position: usize| workload.uses[position % period].group;
    let window_bytes = |group: usize| if plan.resident[group] { 0 } else { workload.sizes[group] };

    // The uses before `arranged` have been prefetched. Those of them after `position` take `held`
    // bytes of the window.
    let (mut arranged, mut held) = (0, 0);
    let (mut compute_free, mut warmed_up) = (0.0f64, 0.0);
    for position in 0..first_timed + timed_steps * period {
        if position == first_timed {
            (warmed_up, play.link_busy) = (compute_free, 0.0);
        }
        let group = group_at(position);
        if arranged > position {
            held -= window_bytes(group);
        } else {
            play.groups[group].wanted += 1;
            arranged += 1;
        }
        if !plan.resident[group] {
            let ready = play.groups[group].ready.or_else(|| play.fill(group));
            let ready = ready.unwrap_or_else(|| play.copy(group, compute_free + STRAY_COST));
            compute_free = compute_free.max(ready);
        }
        while arranged <= position + period.min(MAX_LOOKAHEAD) {
            let next = group_at(arranged);
            let is_there = plan.resident[next] || play.groups[next].ready.is_some();
            if !is_there && (held + window_bytes(next) > plan.window || play.fill(next).is_none()) {
                break;
            }
            play.groups[next].wanted += 1;
            (arranged, held) = (arranged + 1, held + window_bytes(next));
        }
        compute_free += workload.uses[position % period].compute;
        play.groups[group].last_read = compute_free;
        play.groups[group].wanted -= 1;
    }
    // Copies that were made ahead during the warm-up would make so short a run look too fast, so
    // the link's busy time is a lower bound.
    (compute_free - warmed_up).max(play.link_busy) / timed_steps as f64
}

#[derive(Clone, Default)]
struct GroupState {
    /// When its copy ends, if it is in the window.
    ready: Option<f64>,
    last_read: f64,
    wanted: u32,
}

struct Play<'a> {
    workload: &'a Workload,
    conditions: Conditions,
    groups: Vec<GroupState>,
    window: Window,
    link_free: f64,
    link_busy: f64,
}

impl Play<'_> {
    /// Copies the group into the window if there is room, and returns when it will be ready.
    fn fill(&mut self, group: usize) -> Option<f64> {
        let bytes = self.workload.sizes[group];
        let slot = self.window.find_slot(bytes, |other| self.groups[other.0].wanted == 0)?;
        let mut freed = 0.0f64;
        for GroupId(other) in self.window.insert(slot, bytes, GroupId(group)) {
            self.groups[other].ready = None;
            freed = freed.max(self.groups[other].last_read);
        }
        self.groups[group].ready = Some(self.copy(group, freed));
        self.groups[group].ready
    }

    fn copy(&mut self, group: usize, not_before: f64) -> f64 {
        let Conditions { hand_over, link } = self.conditions;
        let takes = self.workload.sizes[group] as f64 / (self.workload.link_speed * link);
        self.link_free = self.link_free.max(not_before + hand_over) + takes;
        self.link_busy += takes;
        self.link_free + hand_over + self.workload.latency
    }
}
