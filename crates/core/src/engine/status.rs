//! What the engine can be asked, with no effect on it.

use std::time::Duration;

use super::{CacheSummary, Engine, GroupId, Streaming};

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Uses that found their group prefetched.
    pub hits: u64,
    /// Uses that had to ask for their group.
    pub misses: u64,
    pub wrong_guesses: u64,
    pub wasted_copies: u64,
    /// Allocations beyond the budget.
    pub overflows: u64,
    pub plans: u64,
}

impl Engine {
    pub fn everything_fits(&self) -> bool {
        self.everything_fits
    }

    pub fn is_chosen(&self, group: GroupId) -> bool {
        self.groups[group].is_chosen
    }

    /// Whether it is chosen, or its slices may be.
    pub fn is_cacheable(&self, group: GroupId) -> bool {
        self.groups[group].is_cacheable()
    }

    /// Whether plans and prefetches take it in.
    pub fn is_planned(&self, group: GroupId) -> bool {
        self.groups[group].is_planned()
    }

    /// The cache's clock, which advances about once a step.
    pub fn lap(&self) -> u64 {
        self.memory.cache().lap()
    }

    /// Absent unless the data chooses a good part of the weights.
    pub fn cache_summary(&self) -> Option<CacheSummary> {
        let is_in_use = self.groups.iter().any(|group| group.is_chosen && !group.resident)
            && self.groups.cacheable_bytes() >= self.groups.total_bytes() / 8;
        self.memory.cache().summary().filter(|_| is_in_use)
    }

    pub fn bytes_per_step(&self) -> Option<u64> {
        self.traffic.bytes_per_step()
    }

    pub fn is_resident(&self, group: GroupId) -> bool {
        self.groups[group].resident
    }

    pub fn is_in_cycle(&self, group: GroupId) -> bool {
        self.groups[group].is_in_cycle
    }

    pub fn has_leases(&self) -> bool {
        self.memory.has_leases()
    }

    pub fn streaming(&self) -> Streaming {
        self.streaming
    }

    pub fn budget(&self) -> u64 {
        self.memory.budget()
    }

    /// The least memory that lets copies overlap compute.
    pub fn least_streaming_budget(&self) -> u64 {
        self.groups.least_streaming_budget()
    }

    pub fn window_bytes(&self) -> u64 {
        self.memory.window_bytes()
    }

    pub fn counters(&self) -> Counters {
        let (wrong_guesses, plans) = (self.streams.wrong_guesses(), self.replanner.plans());
        Counters { wrong_guesses, plans, ..self.memory.counters() }
    }

    pub fn measured_step(&self) -> Option<Duration> {
        self.timing.typical_step()
    }

    pub fn measured_link_speed(&self) -> Option<f64> {
        self.timing.measured_link_speed()
    }
}
