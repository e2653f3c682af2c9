//! A search for a better plan that ops need not wait for.

use super::plan::{self, Plan, Workload};
use super::{Engine, GroupId};

/// A copy of all that the search needs, so that another thread can run it.
pub(crate) struct Inquiry {
    workload: Workload,
    budget: u64,
    present: Plan,
    subject: Subject,
}

/// An answer holds only while this stays the same.
#[derive(PartialEq, Eq)]
struct Subject {
    members: Vec<GroupId>,
    /// The count of plans, which every change of the budget or the models raises.
    plans: u64,
}

pub(crate) struct Proposal {
    plan: Plan,
    subject: Subject,
}

impl Inquiry {
    pub fn answer(self) -> Proposal {
        let Self { workload, budget, present, subject } = self;
        Proposal { plan: plan::choose(&workload, budget, &present), subject }
    }
}

#[derive(Default)]
pub(super) enum Progress {
    #[default]
    Idle,
    Asked(Inquiry),
    Running,
    Answered(Proposal),
}

impl Engine {
    /// Whoever takes one must [`propose`](Self::propose) its answer.
    pub(crate) fn take_inquiry(&mut self) -> Option<Inquiry> {
        match std::mem::replace(&mut self.inquiry, Progress::Running) {
            Progress::Asked(inquiry) => Some(inquiry),
            other => {
                self.inquiry = other;
                None
            }
        }
    }

    /// The end of the next step weighs it against the timings of that moment.
    pub(crate) fn propose(&mut self, proposal: Proposal) {
        self.inquiry = Progress::Answered(proposal);
        self.review.hasten();
    }

    pub(super) fn take_answer(&mut self, members: &[GroupId]) -> Option<Plan> {
        match std::mem::take(&mut self.inquiry) {
            Progress::Answered(Proposal { plan, subject }) => {
                (subject == self.subject(members)).then_some(plan)
            }
            other => {
                self.inquiry = other;
                None
            }
        }
    }

    /// Does nothing while another is under way.
    pub(super) fn inquire(&mut self, workload: &Workload, members: &[GroupId]) {
        if matches!(self.inquiry, Progress::Idle) {
            let (present, subject) = (self.plan_over(members), self.subject(members));
            self.inquiry = Progress::Asked(Inquiry {
                workload: workload.clone(),
                budget: self.budget,
                present,
                subject,
            });
        }
    }

    fn subject(&self, members: &[GroupId]) -> Subject {
        Subject { members: members.to_vec(), plans: self.counters.plans }
    }
}
