//! How much device memory the weights may have: what the user named, or what is left over.
//!
//! Without a named budget, work that has not been seen before runs with few weights on the
//! device, because its activations are unknown. Once it repeats, the weights take whatever the
//! card has never needed for anything else, less the headroom.

use std::time::Duration;

use burn_backend::Backend;

use super::{Runtime, State};
use crate::engine::GroupId;
use crate::transport::{DeviceMemory, Fault};
use crate::{Error, MemorySize, OffloadConfig};

/// The default headroom is this part of the memory that is free at the start, and no less than:
const HEADROOM_DIVISOR: u64 = 8;
const LEAST_HEADROOM: u64 = 256 << 20;
/// Unknown work leaves the weights this part of the spare memory.
const CAUTION_DIVISOR: u64 = 8;
/// An op's input counts as unknown work when it is this many times the largest it has had.
const SURPRISING_GROWTH: u64 = 2;
/// The driver is asked at most this often, and for at most this part of the time.
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const POLL_COST_DIVISOR: u32 = 200;

#[derive(Clone, Debug)]
pub(super) struct Budget {
    fixed: Option<u64>,
    headroom: u64,
    /// Set when the device turns out to have less than the budget. It bounds the groups' share.
    ceiling: u64,
    /// What the card has to spare for weights, at the fullest that it has been.
    spare: Option<u64>,
    /// How much of that has been granted.
    granted: u64,
    /// Uses that must pass without a surprise before the work counts as known.
    uses_until_known: usize,
    next_poll: Duration,
    last_poll_took: Duration,
}

impl Budget {
    pub fn new(config: &OffloadConfig, memory: Option<DeviceMemory>) -> Result<Self, Error> {
        let headroom = match config.headroom {
            Some(size) => resolve(size, memory)?,
            None => memory.map_or(0, |it| (it.free / HEADROOM_DIVISOR).max(LEAST_HEADROOM)),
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

    /// The share of the groups. `lean` is the least that streams well.
    pub fn for_groups(&self, set_aside: u64, lean: u64) -> u64 {
        let bytes = match self.fixed {
            Some(fixed) => fixed.saturating_sub(set_aside),
            None => self.granted.saturating_sub(set_aside).max(lean),
        };
        bytes.min(self.ceiling)
    }

    /// What the weights would get once their work is known, if `held` bytes are theirs now.
    pub fn prospect(&self, memory: Option<DeviceMemory>, held: u64) -> Option<u64> {
        self.fixed.or(memory.map(|it| (it.free + held).saturating_sub(self.headroom)))
    }

    /// Takes in the driver's figure, and says whether the grant has changed.
    fn observe(&mut self, spare_now: u64) -> bool {
        let spare = self.spare.map_or(spare_now, |least| least.min(spare_now));
        self.spare = Some(spare);
        let allowed = if self.uses_until_known == 0 { spare } else { spare / CAUTION_DIVISOR };
        // Granting a little less than is allowed lets a growing cache go a while between plans.
        let slack = (self.headroom / 4).min(allowed / 4);
        let is_off = self.granted > allowed || self.granted + 2 * slack < allowed;
        if is_off {
            self.granted = allowed - slack;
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

impl<B: Backend> Runtime<B> {
    /// Moves an automatic budget, ahead of an op on `groups`.
    pub(super) fn follow_free_memory(
        &self,
        state: &mut State<B>,
        groups: &[GroupId],
        input_bytes: u64,
    ) {
        if state.budget.fixed.is_some() {
            return;
        }
        let was_known = state.budget.uses_until_known == 0;
        state.budget.uses_until_known = state.budget.uses_until_known.saturating_sub(1);
        for group in groups {
            let record = state.groups.get_mut(group).expect("a requested group is registered");
            if record.known_input.is_none_or(|known| input_bytes > SURPRISING_GROWTH * known) {
                record.known_input = Some(input_bytes);
                state.budget.uses_until_known = state.models[&record.model].group_count;
            }
        }

        let now = self.workers.now();
        if now < state.budget.next_poll && was_known == (state.budget.uses_until_known == 0) {
            return;
        }
        let held = state.kept_bytes + state.block_bytes;
        let Some(spare) = state.budget.prospect(self.transport.memory(), held) else { return };
        let took = self.workers.now() - now;
        // One slow answer must not blind the budget for seconds.
        let cost = took.min(std::mem::replace(&mut state.budget.last_poll_took, took));
        state.budget.next_poll = now + POLL_INTERVAL.max(cost * POLL_COST_DIVISOR);
        if state.budget.observe(spare) {
            tracing::debug!(bytes = state.budget.granted, "the automatic budget has moved");
            self.apply_budget(state);
        }
    }

    /// Lowers the budget to what a full device can give, once the engine has vacated it.
    pub(super) fn shrink_to_fit(&self, state: &mut State<B>, fault: &Fault) {
        let attainable = self.transport.memory().map_or(0, |it| it.free) + state.block_bytes;
        let below_both = state.engine.budget().min(attainable);
        state.budget.ceiling = below_both - below_both / HEADROOM_DIVISOR;
        tracing::warn!(%fault, bytes = state.budget.ceiling, "the device is full: lowering the budget");
        self.apply_budget(state);
    }
}
