//! The parts that share the state's lock, and the changes that concern several of them.

mod banking;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::banks::Banks;
use super::budget::Budget;
use super::executor::{Executor, Source};
use super::registry::{HostGroup, ModelContents, Registry, Requirements};
use super::reporting::{Parts, Snapshot};
use super::scratch::Scratch;
use super::slices::{Route, Wanted};
use super::stats::Stats;
use super::trace::Trace;
use crate::device::{DeviceMemory, Fault, Tensor};
use crate::engine::{BlockId, Engine, Grant, GroupId, ModelId, Stream, Streaming};
use crate::grouping::{Demand, Fit};
use crate::storage::HostWeight;
use crate::tensor::Axes;
use crate::{Error, MemorySize, OffloadConfig};

/// How often an op lowers the budget and tries again when the device is full.
const ALLOCATION_ATTEMPTS: usize = 3;

pub(super) type RegisteredGroup = (GroupId, Arc<HostGroup>);

pub(super) struct State<T: Tensor> {
    engine: Engine,
    banks: Banks<T>,
    /// The engine's count of plans when the banks last got their share.
    plans_at_division: u64,
    budget: Budget,
    /// Whether the driver told the device's memory at the start.
    tells_memory: bool,
    fit: Fit,
    registry: Registry,
    scratch: Scratch,
    stats: Stats,
    executor: Executor<T>,
    /// A failure that came to light outside any op. The next op reports it.
    deferred: Option<Fault>,
}

impl<T: Tensor> State<T> {
    pub fn new(executor: Executor<T>, config: &OffloadConfig) -> Result<Self, Error> {
        let streaming = match (config.prefetch, executor.capabilities().overlaps_copies) {
            (true, true) => Streaming::Overlapped,
            (true, false) => Streaming::Serial,
            (false, _) => Streaming::OnDemand,
        };
        let memory = executor.device().memory();
        Ok(Self {
            engine: Engine::new(0, streaming),
            banks: Banks::default(),
            plans_at_division: 0,
            budget: Budget::new(config, memory)?,
            tells_memory: memory.is_some(),
            fit: Fit::default(),
            registry: Registry::default(),
            scratch: Scratch::default(),
            stats: Stats::new(config.trace),
            executor,
            deferred: None,
        })
    }

    pub fn has_leases(&self) -> bool {
        self.engine.memory().has_leases() || self.banks.has_leases()
    }

    pub fn block_bytes(&self) -> u64 {
        self.executor.block_bytes() + self.banks.device_bytes()
    }

    pub fn scratch(&self) -> &Scratch {
        &self.scratch
    }

    pub fn stats(&mut self) -> &mut Stats {
        &mut self.stats
    }

    pub fn requirements(&self) -> Requirements {
        self.registry.requirements(self.budget.fixed())
    }

    /// What the weights would get once their work is known, where that can be told.
    pub fn attainable_budget(&self) -> (Option<u64>, Streaming) {
        let held = self.registry.kept_bytes() + self.block_bytes();
        (self.budget.attainable(self.executor.device().memory(), held), self.engine.streaming())
    }

    pub fn fit(&self) -> Fit {
        self.fit
    }

    /// Which groups would be oversized, with more kept weights and more groups.
    pub fn fit_with(&self, kept_bytes: u64, more: impl Iterator<Item = Demand>) -> Fit {
        let kept_bytes = kept_bytes + self.registry.kept_bytes();
        let room = self.budget.room(kept_bytes, || self.attainable_budget().0);
        Fit::of(room, self.registry.demands().chain(more))
    }

    pub fn register(
        &mut self,
        model: &ModelContents,
    ) -> Result<(ModelId, Vec<RegisteredGroup>), Error> {
        let registered = self.registry.add(model, self.budget.fixed(), &mut self.engine)?;
        if self.registry.host_bytes() > self.executor.host().quota.capacity() {
            self.engine.expect_slow_reads();
        }
        self.requirements_changed();
        self.execute_or_defer();
        self.note_peak();
        Ok(registered)
    }

    /// Adds slices of a group, each with its name. Tiles are used in their order on every step.
    pub fn add_slices(
        &mut self,
        whole: GroupId,
        slices: &[(Arc<str>, Arc<HostWeight>)],
        are_tiles: bool,
    ) -> Vec<RegisteredGroup> {
        let sizes = Vec::from_iter(slices.iter().map(|(_, weight)| weight.form().device_bytes()));
        let ids = match are_tiles {
            true => self.engine.add_tiles(whole, &sizes),
            false => sizes.iter().map(|&bytes| self.engine.add_slice(whole, bytes)).collect(),
        };
        let add = |(id, (name, weight)): (_, &(Arc<str>, _))| {
            self.registry.add_slice((whole, id), name, weight)
        };
        ids.into_iter().zip(slices).map(add).collect()
    }

    pub fn remove_model(&mut self, model: ModelId) {
        self.registry.remove_model(model);
        self.requirements_changed();
        self.execute_or_defer();
    }

    pub fn remove_group(&mut self, group: GroupId) {
        self.engine.remove_group(group);
        self.execute_or_defer();
        self.registry.remove_group(group);
    }

    /// Returns whether the blocks on the device exceed the new budget.
    pub fn set_budget(&mut self, size: Option<MemorySize>) -> Result<bool, Error> {
        let budget = self.budget.with_size(size, self.executor.device().memory())?;
        self.registry.requirements(budget.fixed()).check()?;
        self.budget = budget;
        self.requirements_changed();
        Ok(self.executor.block_bytes() > self.engine.memory().budget())
    }

    pub fn prefer_tiles(&mut self, group: GroupId, prefers_tiles: bool) {
        self.registry.prefer_tiles(group, prefers_tiles);
        self.refit();
        self.apply_budget();
        self.execute_or_defer();
    }

    pub fn evict_all(&mut self) {
        self.engine.evict_all();
        self.change_banks(Banks::evict_all);
    }

    pub fn stream_ended(&mut self, stream: Stream) {
        self.engine.stream_ended(stream);
        self.execute_or_defer();
    }

    /// How an op gets some rows of one of the group's weights.
    pub fn route(&mut self, group: GroupId, wanted: Wanted) -> Route {
        let Wanted { bytes, is_cacheable, is_divisible, is_packed } = wanted;
        // On the device, a packed weight would be expanded whole for each op.
        if self.engine.is_at_hand(group, !is_divisible) && !is_packed {
            return Route::Whole;
        }
        let (capabilities, on_host) =
            (self.executor.capabilities(), self.registry.host_group(group));
        let lookup_cost = capabilities.lookup_latency_bytes + capabilities.lookup_slowdown * bytes;
        let route = if is_cacheable && is_divisible {
            Route::Slices { budget: self.engine.memory().budget() }
        } else if is_packed
            || on_host.is_oversized()
            || self.registry.group_bytes(group) > lookup_cost.min(self.engine.memory().budget())
        {
            Route::Lookup
        } else {
            return Route::Whole;
        };
        if is_divisible {
            self.engine.note_sliced(group);
        }
        route
    }

    pub fn note_lookup(&mut self, group: GroupId, bytes: u64) {
        self.stats.looked_up(bytes);
        self.registry.note_streamed(group, bytes);
    }

    /// The first stage of a lease, for an op whose other operands have `input_bytes`.
    pub fn announce(&mut self, stream: Stream, groups: &[GroupId], input_bytes: u64) {
        self.poll();
        let start = self.executor.now();
        self.follow_free_memory(groups, input_bytes);
        self.engine.announce(stream, groups, self.executor.now());
        self.make_room_to_stream(groups);
        self.stats.upkeep("plan", start..self.executor.now());
        self.execute_or_defer();

        let start = self.executor.now();
        self.engine.review(stream, start);
        self.stats.upkeep("review", start..self.executor.now());
    }

    pub fn should_wait_for_other_stream(&mut self, stream: Stream, groups: &[GroupId]) -> bool {
        self.engine.should_wait_for_other_stream(stream, groups, self.executor.now())
    }

    /// Whether an op on `groups` needs more scratch memory than is reserved, and may have it.
    pub fn should_grow_scratch(&self, groups: &[GroupId], bytes: u64) -> bool {
        let is_affordable = |budget| {
            let own: u64 = groups.iter().map(|&group| self.registry.group_bytes(group)).sum();
            self.registry.kept_bytes() + bytes + own.max(self.fit.footprint.bytes) <= budget
        };
        bytes > self.scratch.reserved() && self.budget.fixed().is_none_or(is_affordable)
    }

    pub fn reserve_scratch(&mut self, bytes: u64) {
        self.scratch.reserve(bytes);
        self.apply_budget();
        self.execute_or_defer();
    }

    pub fn take_deferred(&mut self) -> Result<(), Fault> {
        let Some(fault) = self.deferred.take() else { return Ok(()) };
        self.execute_or_defer();
        Err(fault)
    }

    /// Leases the groups and starts their copies. With `may_wait`, returns `None` when other leases
    /// are in the way. On failure no lease is left behind.
    pub fn grant(
        &mut self,
        stream: Stream,
        groups: &[GroupId],
        scratch_bytes: u64,
        may_wait: bool,
    ) -> Result<Option<Grant>, Fault> {
        let mut attempts = 0;
        loop {
            let grant = self.engine.grant(stream, groups, self.executor.now(), may_wait);
            let Err(fault) = self.execute() else {
                if grant.is_some() {
                    self.scratch.take(scratch_bytes);
                    self.note_peak();
                }
                return Ok(grant);
            };
            if grant.is_some() {
                let now = self.executor.now();
                self.engine.release(stream, groups, now, now);
            }
            attempts += 1;
            self.lower_budget(fault, attempts)?;
        }
    }

    /// Makes room after an allocation has failed so many times, or gives up.
    fn lower_budget(&mut self, fault: Fault, attempts: usize) -> Result<(), Fault> {
        self.evict_all();
        self.execute_or_defer();
        let memory = self.executor.device().memory();
        // A driver that can no longer tell its memory has failed for good.
        let is_dead = self.tells_memory && memory.is_none();
        if is_dead || attempts == ALLOCATION_ATTEMPTS {
            return Err(fault);
        }
        let present = self.engine.memory().budget() + self.banks.share();
        let attainable = memory.map_or(present / 2, |it| it.free + self.block_bytes());
        let bytes = self.budget.lower_below(present.min(attainable));
        tracing::warn!(%fault, bytes, "the device is full: lowering the budget");
        self.apply_budget();
        self.poll();
        Ok(())
    }

    pub fn is_resident(&self, group: GroupId) -> bool {
        self.engine.groups()[group].is_resident()
    }

    pub fn source(&self, block: BlockId, offset: u64, axes: Option<&Axes>) -> Source<T> {
        self.executor.source(block, offset, axes)
    }

    pub fn cache_tensor(&mut self, block: BlockId, offset: u64, axes: &Axes, tensor: &T) {
        self.executor.cache_tensor(block, offset, axes, tensor);
    }

    /// Ends a lease, whose op waited for its weights during `stall`.
    pub fn release(
        &mut self,
        stream: Stream,
        groups: &[GroupId],
        scratch_bytes: u64,
        stall: Range<Duration>,
    ) {
        self.engine.release(stream, groups, stall.end, self.executor.now());
        self.scratch.give_back(scratch_bytes);
        self.note_stall(stream, groups[0], stall);
        if std::thread::panicking() {
            // Fusion skips a tensor's drop on a panicking thread, so freeing is left to the next
            // op.
            self.executor.device().note_panic();
        } else {
            self.engine.trim_to_budget();
            self.execute_or_defer();
        }
    }

    pub fn note_stall(&mut self, stream: Stream, group: GroupId, time: Range<Duration>) {
        self.stats.stalled(stream, || self.registry.host_group(group).name().clone(), time);
    }

    pub fn trace(&mut self) -> Option<Trace> {
        self.poll();
        self.stats.trace().cloned()
    }

    pub fn snapshot(&mut self, memory: Option<DeviceMemory>) -> Snapshot {
        self.poll();
        let prediction = self.engine.prediction();
        let Self { engine, banks, registry, scratch, stats, executor, .. } = self;
        let parts = Parts { engine, banks, registry, scratch, stats, executor };
        Snapshot::of(parts, memory, prediction)
    }

    /// Tells the engine what the workers have seen since the last call.
    pub fn poll(&mut self) {
        self.executor.poll(&mut self.engine, &self.registry, &mut self.stats);
    }

    /// Carries out the engine's actions, after a change that allocates nothing.
    pub fn execute_or_defer(&mut self) {
        if let Err(fault) = self.execute() {
            self.defer(fault);
        }
    }

    /// Makes the next op fail with this fault.
    pub fn defer(&mut self, fault: Fault) {
        self.deferred.get_or_insert(fault);
    }

    fn execute(&mut self) -> Result<(), Fault> {
        let other_bytes =
            self.registry.kept_bytes() + self.scratch.in_use() + self.banks.device_bytes();
        self.executor.execute(&mut self.engine, &mut self.registry, &mut self.stats, other_bytes)
    }

    fn note_peak(&mut self) {
        self.stats.note_weight_bytes(
            self.registry.kept_bytes() + self.block_bytes() + self.scratch.in_use(),
        );
    }

    /// This also forgets the scratch memory that ops have asked for beyond their groups' needs.
    fn requirements_changed(&mut self) {
        self.refit();
        self.scratch.reserve(self.fit.scratch);
        self.apply_budget();
    }

    fn refit(&mut self) {
        self.fit = self.fit_with(0, std::iter::empty());
        self.registry.follow_fit(&self.fit, &mut self.engine);
    }

    /// Raises an automatic budget for a slice or a whole stack, which set-up could not count on.
    fn make_room_to_stream(&mut self, groups: &[GroupId]) {
        let is_large =
            |&group| self.registry.group_bytes(group) > self.engine.memory().budget() / 4;
        if self.budget.fixed().is_none()
            && groups.iter().any(is_large)
            && self.budget_for_groups() > self.engine.memory().budget() + self.banks.share()
        {
            self.apply_budget();
        }
    }

    fn apply_budget(&mut self) {
        let for_engine = self.divide_budget();
        self.engine.set_budget(for_engine);
    }

    /// What the kept weights and the scratch memory leave to the engine and the banks.
    fn budget_for_groups(&self) -> u64 {
        let set_aside = self.registry.kept_bytes() + self.scratch.reserved();
        self.budget.for_groups(set_aside, self.engine.groups().min_streaming_budget())
    }

    /// Moves an automatic budget, ahead of an op on `groups`.
    fn follow_free_memory(&mut self, groups: &[GroupId], input_bytes: u64) {
        if self.budget.fixed().is_some() {
            return;
        }
        let new_work = self.registry.note_input(groups, input_bytes, &self.engine);
        let (held, executor) = (self.registry.kept_bytes() + self.block_bytes(), &self.executor);
        if self.budget.follow(new_work, held, || executor.now(), || executor.device().memory()) {
            let footprint = self.fit.footprint;
            self.refit();
            if self.fit.footprint != footprint {
                self.scratch.reserve(self.fit.scratch);
            }
            self.apply_budget();
        }
    }
}
