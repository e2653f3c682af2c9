//! What a budget has to cover, whatever the plan.

use crate::{Error, MemorySize};

#[derive(Clone, Debug, Default)]
pub struct Requirements {
    /// Absent when it is automatic.
    pub budget: Option<u64>,
    pub kept_bytes: u64,
    pub scratch_bytes: u64,
    /// The size and name of the largest group that is needed whole.
    pub largest: (u64, String),
}

impl Requirements {
    /// The same with one more model.
    pub fn and(&self, kept_bytes: u64, scratch_bytes: u64, largest: (u64, String)) -> Self {
        Self {
            budget: self.budget,
            kept_bytes: self.kept_bytes + kept_bytes,
            scratch_bytes: self.scratch_bytes.max(scratch_bytes),
            largest: if largest.0 >= self.largest.0 { largest } else { self.largest.clone() },
        }
    }

    pub fn smallest_budget(&self) -> u64 {
        self.kept_bytes + self.scratch_bytes + self.largest.0
    }

    pub fn check(&self) -> Result<(), Error> {
        match self.budget {
            Some(budget_bytes) if budget_bytes < self.smallest_budget() => {
                Err(Error::BudgetTooSmall {
                    budget_bytes,
                    weight: self.largest.1.clone(),
                    weight_bytes: self.largest.0,
                    kept_bytes: self.kept_bytes,
                    scratch_bytes: self.scratch_bytes,
                    smallest_budget: MemorySize::at_least(self.smallest_budget()),
                })
            }
            _ => Ok(()),
        }
    }
}
