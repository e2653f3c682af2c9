//! The part of the budget that packed weights are expanded into.
//!
//! An expansion is an ordinary tensor, so the backend orders its reuse and no fence is needed.
//! This only keeps room for it.

#[derive(Default)]
pub(super) struct Scratch {
    reserved: u64,
    /// The scratch memory of the ops that hold leases now.
    in_use: u64,
    /// Ops that took more than was reserved.
    overflows: u64,
}

impl Scratch {
    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    pub fn in_use(&self) -> u64 {
        self.in_use
    }

    pub fn overflows(&self) -> u64 {
        self.overflows
    }

    pub fn reserve(&mut self, bytes: u64) {
        self.reserved = bytes;
    }

    pub fn lacks(&self, bytes: u64) -> bool {
        bytes > 0 && self.in_use + bytes > self.reserved
    }

    pub fn take(&mut self, bytes: u64) {
        self.overflows += u64::from(self.lacks(bytes));
        self.in_use += bytes;
    }

    pub fn give_back(&mut self, bytes: u64) {
        self.in_use -= bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_op_that_expands_beyond_the_reserve_overflows() {
        let mut scratch = Scratch::default();
        scratch.reserve(10);
        [10, 1, 0].into_iter().for_each(|bytes| scratch.take(bytes));
        scratch.give_back(11);
        assert!(scratch.overflows() == 1 && !scratch.lacks(10));
    }
}
