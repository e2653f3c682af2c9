//! What a budget has to cover, whatever the plan.

use crate::grouping::{Demand, Footprint};
use crate::{Error, MemorySize};

#[derive(Clone, Debug, Default)]
pub struct Requirements {
    /// `None` when it is automatic.
    pub budget: Option<u64>,
    pub kept_bytes: u64,
    /// Enough for any one op, if large matrices run in tiles.
    pub minimum: Footprint,
    /// The same if none does.
    pub untiled: Footprint,
    /// The name of the group that needs `minimum.bytes`.
    pub largest: String,
}

impl Requirements {
    /// These requirements with more kept weights, and with more groups, each with its name.
    pub fn and<'a>(
        &self,
        kept_bytes: u64,
        groups: impl Iterator<Item = (Demand, &'a str)>,
    ) -> Self {
        let mut joined = Self { kept_bytes: self.kept_bytes + kept_bytes, ..self.clone() };
        for (demand, name) in groups {
            // Of equals the first is named, as the one a reader would look for.
            if demand.minimum().bytes > joined.minimum.bytes {
                name.clone_into(&mut joined.largest);
            }
            joined.minimum = joined.minimum.or(demand.minimum());
            joined.untiled = joined.untiled.or(demand.untiled());
        }
        joined
    }

    pub fn smallest_budget(&self) -> u64 {
        self.kept_bytes + self.minimum.total()
    }

    pub fn check(&self) -> Result<(), Error> {
        match self.budget {
            Some(budget_bytes) if budget_bytes < self.smallest_budget() => {
                Err(Error::BudgetTooSmall {
                    budget_bytes,
                    weight: self.largest.clone(),
                    weight_bytes: self.minimum.bytes,
                    kept_bytes: self.kept_bytes,
                    scratch_bytes: self.minimum.scratch,
                    smallest_budget: MemorySize::at_least(self.smallest_budget()),
                })
            }
            _ => Ok(()),
        }
    }
}
