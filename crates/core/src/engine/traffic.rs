//! The bytes that recent steps have copied.

use std::collections::VecDeque;

/// The mean is over this many steps, as those of a model with sparse weights vary.
const STEPS: usize = 16;

#[derive(Default)]
pub struct Traffic {
    copied_bytes: u64,
    /// What `copied_bytes` was at the end of each recent step.
    totals: VecDeque<u64>,
}

impl Traffic {
    pub fn copied(&mut self, bytes: u64) {
        self.copied_bytes += bytes;
    }

    pub fn step_ended(&mut self) {
        self.totals.push_back(self.copied_bytes);
        if self.totals.len() > STEPS + 1 {
            self.totals.pop_front();
        }
    }

    pub fn bytes_per_step(&self) -> Option<u64> {
        (self.totals.back()? - self.totals.front()?).checked_div(self.totals.len() as u64 - 1)
    }
}
