//! The bytes that recent steps have copied.

use std::collections::VecDeque;

/// Enough to even out the steps of a model whose data chooses its weights.
const STEPS: usize = 16;

#[derive(Default)]
pub(super) struct Traffic {
    /// All bytes so far, at the end of each recent step.
    totals: VecDeque<u64>,
}

impl Traffic {
    pub fn step_ended(&mut self, copied_bytes: u64) {
        self.totals.push_back(copied_bytes);
        if self.totals.len() > STEPS + 1 {
            self.totals.pop_front();
        }
    }

    pub fn bytes_per_step(&self) -> Option<u64> {
        (self.totals.back()? - self.totals.front()?).checked_div(self.totals.len() as u64 - 1)
    }
}
