//! How much device memory the weights may have: what the user named, or what is left over.
//!
//! Without a named budget, work that has not been seen before runs with few weights on the
//! device, because its activations are unknown. Once it repeats, the weights take whatever the
//! card has never needed for anything else, less the headroom.

use std::time::Duration;

use crate::device::DeviceMemory;
use crate::{Error, MemorySize, OffloadConfig};

/// The default headroom is an eighth of the memory that is free at the start, with a minimum.
const HEADROOM_DIVISOR: u64 = 8;
const MIN_HEADROOM: u64 = 256 << 20;
/// Work that has not been seen before has activations of unknown size, so the weights get only an
/// eighth of the spare memory during it.
const CAUTION_DIVISOR: u64 = 8;
/// With an automatic budget, a matrix below this size never runs in tiles, however full the card
/// is.
const MIN_ROOM: u64 = 256 << 20;
/// The driver is asked at most this often, and for at most this part of the time.
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const POLL_COST_DIVISOR: u32 = 200;

#[derive(Clone, Debug)]
pub(super) struct Budget {
    fixed: Option<u64>,
    headroom: u64,
    /// An upper limit for the groups' share. It is lowered when the device turns out to have less
    /// memory than the budget.
    ceiling: u64,
    /// The least memory that the card has had to spare for weights.
    spare: Option<u64>,
    /// How much of that has been granted.
    granted: u64,
    /// How many more uses must pass, with no larger input than before, until the work counts as
    /// known.
    uses_until_known: usize,
    next_poll: Duration,
    last_poll_took: Duration,
}

impl Budget {
    pub fn new(config: &OffloadConfig, memory: Option<DeviceMemory>) -> Result<Self, Error> {
        let headroom = match config.headroom {
            Some(size) => resolve(size, memory)?,
            None => memory.map_or(0, |it| (it.free / HEADROOM_DIVISOR).max(MIN_HEADROOM)),
        };
        Self::start(config.weight_budget, headroom, memory)
    }

    pub fn with_size(
        &self,
        size: Option<MemorySize>,
        memory: Option<DeviceMemory>,
    ) -> Result<Self, Error> {
        Self::start(size, self.headroom, memory)
    }

    fn start(
        size: Option<MemorySize>,
        headroom: u64,
        memory: Option<DeviceMemory>,
    ) -> Result<Self, Error> {
        Ok(Self {
            fixed: size.map(|size| resolve(size, memory)).transpose()?,
            headroom,
            ceiling: u64::MAX,
            spare: None,
            granted: 0,
            uses_until_known: 1,
            next_poll: Duration::ZERO,
            last_poll_took: Duration::ZERO,
        })
    }

    pub fn fixed(&self) -> Option<u64> {
        self.fixed
    }

    /// The part of the budget that is left for groups. An automatic budget never gives them less
    /// than `minimum`, which is what streaming needs.
    pub fn for_groups(&self, set_aside: u64, minimum: u64) -> u64 {
        let bytes = match self.fixed {
            Some(fixed) => fixed.saturating_sub(set_aside),
            None => self.granted.saturating_sub(set_aside).max(minimum),
        };
        bytes.min(self.ceiling)
    }

    /// What the weights would get once their work is known, if `held` bytes are theirs now.
    pub fn attainable(&self, memory: Option<DeviceMemory>, held: u64) -> Option<u64> {
        self.fixed.or(memory.map(|it| (it.free + held).saturating_sub(self.headroom)))
    }

    /// The most memory that groups and their scratch can ever have beside the kept weights, if that
    /// is known. `attainable` is called only if the driver has not been polled yet.
    pub fn room(&self, kept_bytes: u64, attainable: impl FnOnce() -> Option<u64>) -> Option<u64> {
        match self.fixed {
            Some(fixed) => Some(fixed.saturating_sub(kept_bytes)),
            None => Some(self.spare.or_else(attainable)?.saturating_sub(kept_bytes).max(MIN_ROOM)),
        }
    }

    /// Bounds the groups' share a little below `bytes`, which a full device could not give.
    pub fn lower_below(&mut self, bytes: u64) -> u64 {
        self.ceiling = bytes - bytes / HEADROOM_DIVISOR;
        self.ceiling
    }

    /// Adjusts an automatic budget before an op, and returns whether it has changed. `new_work` is
    /// present if the op's input is larger than any before, and is then the number of uses in a
    /// step of its model. `held` is what the weights take now.
    pub fn follow(
        &mut self,
        new_work: Option<usize>,
        held: u64,
        now: impl Fn() -> Duration,
        memory: impl FnOnce() -> Option<DeviceMemory>,
    ) -> bool {
        let (was_known, start) = (self.uses_until_known == 0, now());
        self.uses_until_known = new_work.unwrap_or(self.uses_until_known.saturating_sub(1));
        if start < self.next_poll && was_known == (self.uses_until_known == 0) {
            return false;
        }
        let Some(spare) = self.attainable(memory(), held) else { return false };
        let took = now() - start;
        // The interval follows the shorter of the last two polls, so that one slow answer does not
        // stop polling for seconds.
        let cost = took.min(std::mem::replace(&mut self.last_poll_took, took));
        self.next_poll = start + POLL_INTERVAL.max(cost * POLL_COST_DIVISOR);
        self.observe(spare)
    }

    /// Takes in the driver's figure, and says whether the grant has changed.
    fn observe(&mut self, spare_now: u64) -> bool {
        let spare = self.spare.map_or(spare_now, |minimum| minimum.min(spare_now));
        self.spare = Some(spare);
        let allowed = if self.uses_until_known == 0 { spare } else { spare / CAUTION_DIVISOR };
        // Granting a little less than is allowed means that a growing KV cache seldom forces a new
        // plan.
        let slack = (self.headroom / 4).min(allowed / 4);
        let is_off = self.granted > allowed || self.granted + 2 * slack < allowed;
        if is_off {
            self.granted = allowed - slack;
            tracing::debug!(bytes = self.granted, "the automatic budget has moved");
        }
        is_off
    }
}

fn resolve(size: MemorySize, memory: Option<DeviceMemory>) -> Result<u64, Error> {
    let total = memory.map(|memory| memory.total);
    let bytes = size.resolve(total).ok_or(Error::UnknownDeviceMemory { size })?;
    match total {
        Some(device_bytes) if bytes > device_bytes => {
            Err(Error::LargerThanDevice { size, device_bytes })
        }
        _ => Ok(bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn an_automatic_budget_grows_once_work_repeats_and_shrinks_with_the_free_memory() {
        let memory = |free| Some(DeviceMemory { free, total: 16 * GIB });
        let mut budget = Budget::new(&OffloadConfig::new(), memory(8 * GIB)).unwrap();
        let ops = [(Some(2), 8), (None, 8), (None, 8), (None, 4), (None, 8)];
        let granted = (0..).zip(ops).map(|(second, (new_work, free))| {
            budget.follow(new_work, 0, || Duration::from_secs(second), || memory(free * GIB));
            budget.for_groups(0, 0) / GIB
        });
        assert_eq!(Vec::from_iter(granted), [0, 0, 6, 2, 2]);
    }
}
