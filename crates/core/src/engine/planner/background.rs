//! A search for a better plan that runs on another thread, so that ops need not wait for it.

use super::search::choose;
use super::{Plan, Workload};
use crate::engine::GroupId;

/// A copy of all that a search needs.
pub struct SearchJob {
    workload: Workload,
    budget: u64,
    present: Plan,
    key: Key,
}

pub struct SearchResult {
    plan: Plan,
    key: Key,
}

/// A result is valid only while this stays the same.
struct Key {
    members: Vec<GroupId>,
    /// The count of plans, which every change of the budget or the models raises.
    plans: u64,
}

impl SearchJob {
    pub fn run(self) -> SearchResult {
        let Self { workload, budget, present, key } = self;
        SearchResult { plan: choose(&workload, budget, &present), key }
    }
}

#[derive(Default)]
pub(super) enum Background {
    #[default]
    Idle,
    Requested(SearchJob),
    Running,
    Finished(SearchResult),
}

impl Background {
    /// Does nothing while another search is under way.
    pub fn request(
        &mut self,
        workload: &Workload,
        budget: u64,
        present: &Plan,
        members: &[GroupId],
        plans: u64,
    ) {
        if matches!(self, Self::Idle) {
            let key = Key { members: members.to_vec(), plans };
            *self = Self::Requested(SearchJob {
                workload: workload.clone(),
                budget,
                present: present.clone(),
                key,
            });
        }
    }

    pub fn take_job(&mut self) -> Option<SearchJob> {
        match std::mem::replace(self, Self::Running) {
            Self::Requested(job) => Some(job),
            other => {
                *self = other;
                None
            }
        }
    }

    pub fn finish(&mut self, result: SearchResult) {
        *self = Self::Finished(result);
    }

    /// A result for other groups, or from before a later plan, is dropped.
    pub fn take_result(&mut self, members: &[GroupId], plans: u64) -> Option<Plan> {
        match std::mem::take(self) {
            Self::Finished(SearchResult { plan, key }) => {
                (key.members == members && key.plans == plans).then_some(plan)
            }
            other => {
                *self = other;
                None
            }
        }
    }
}
