//! Divides the budget among the banks, and holds their memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::device::{Block, Device, Fault, Stream, Tensor};
use crate::engine::{Engine, GroupId};
use crate::storage::Pages;

/// A table is three counters, and then an entry for each expert. `route.cu` has its layout.
const COUNTER_BYTES: usize = 24;
const ENTRY_BYTES: usize = 8;
const SLOTS_ALIGNMENT: usize = 512;
/// Staging takes at most this part of the budget.
const STAGING_DIVISOR: u64 = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::runtime) struct BankId(u64);

#[derive(Clone)]
pub(in crate::runtime) struct HostCopy {
    pub pages: Arc<Pages>,
    /// As kernels address it.
    pub address: u64,
}

pub(in crate::runtime) struct Grant<T> {
    pub block: Arc<dyn Block<T>>,
    pub slots: usize,
    pub slots_at: usize,
    pub is_filled: bool,
    pub host: Option<HostCopy>,
    pub previous_stream: Option<Stream>,
}

/// Sums over all banks, for reports.
#[derive(Clone, Copy, Default)]
pub(in crate::runtime) struct BankTotals {
    pub device_bytes: u64,
    pub host_bytes: u64,
    /// What the banks would take with a slot for every expert.
    pub full_bytes: u64,
    pub uses: u64,
    pub misses: u64,
    pub fetched_bytes: u64,
    /// In a recent pass, on average.
    pub recently_fetched_bytes: u64,
}

pub(in crate::runtime) struct Banks<T> {
    records: BTreeMap<BankId, Record<T>>,
    last_id: u64,
    /// The budget that was last divided, and the banks' part of it.
    budget: u64,
    share: u64,
    /// Whether ops may use banks: every expert has a slot, or else a copy on the host.
    is_active: bool,
    has_no_host_room: bool,
    /// The counters of memory that has been freed.
    past: BankTotals,
    device_bytes: u64,
}

struct Record<T> {
    groups: Vec<GroupId>,
    experts: usize,
    slot_bytes: usize,
    planned_slots: usize,
    memory: Option<Memory<T>>,
    host: Option<HostCopy>,
    is_leased: bool,
    /// The last one to use it.
    stream: Option<Stream>,
}

struct Memory<T> {
    block: Arc<dyn Block<T>>,
    slots: usize,
    is_filled: bool,
}

impl<T> Default for Banks<T> {
    fn default() -> Self {
        Self {
            records: BTreeMap::new(),
            last_id: 0,
            budget: 0,
            share: 0,
            is_active: false,
            has_no_host_room: false,
            past: BankTotals::default(),
            device_bytes: 0,
        }
    }
}

impl<T: Tensor> Banks<T> {
    pub fn add(&mut self, groups: Vec<GroupId>, experts: usize, slot_bytes: usize) -> BankId {
        self.last_id += 1;
        let (planned_slots, is_leased, (memory, host, stream)) = (0, false, Default::default());
        let record =
            Record { groups, experts, slot_bytes, planned_slots, memory, host, is_leased, stream };
        self.records.insert(BankId(self.last_id), record);
        BankId(self.last_id)
    }

    pub fn remove(&mut self, id: BankId, device: &dyn Device<T>) -> Result<(), Fault> {
        let freed = self.free(device, |it, _| it == id);
        self.records.remove(&id);
        self.has_no_host_room &= !self.records.is_empty();
        freed
    }

    pub fn refuse_host_copies(&mut self) {
        self.has_no_host_room = true;
    }

    pub fn share(&self) -> u64 {
        self.share
    }

    pub fn device_bytes(&self) -> u64 {
        self.device_bytes
    }

    pub fn has_leases(&self) -> bool {
        self.records.values().any(|record| record.is_leased)
    }

    pub fn is_leased(&self, id: BankId) -> bool {
        self.records[&id].is_leased
    }

    pub fn needs_memory(&self, id: BankId) -> bool {
        self.is_active && !self.records[&id].is_as_planned()
    }

    /// Gives the banks what the other weights leave of `budget`, each in proportion to its size, and
    /// tells the engine which groups are theirs. Layers that have no bank yet are left their part.
    pub fn divide(&mut self, budget: u64, host_room: impl Fn() -> u64, engine: &mut Engine) {
        (self.budget, self.share) = (budget, 0);
        if self.records.is_empty() && !self.is_active {
            return;
        }
        let groups = engine.groups();
        let experts = groups.with_siblings(self.records.values().flat_map(|it| &it.groups));
        let expert_bytes: u64 = experts.iter().map(|&id| groups[id].bytes).sum();
        let (spare, sparse_bytes) = groups.spare_beside(&experts, budget);
        let mut allowance = 0;
        for record in self.records.values_mut() {
            let own: u64 = record.groups.iter().map(|&id| groups[id].bytes).sum();
            allowance += (u128::from(spare) * u128::from(own)
                / u128::from(expert_bytes + sparse_bytes)) as u64;
            // Layers that share their experts have a bank each, which the sizes count only once.
            let for_slots = allowance.min(spare.saturating_sub(self.share));
            let slots = for_slots.saturating_sub(record.bytes(0)) / record.slot_bytes as u64;
            record.planned_slots = record.experts.min(slots as usize);
            allowance = allowance.saturating_sub(record.bytes(record.planned_slots));
            self.share += record.bytes(record.planned_slots);
        }
        let all_fit = self.records.values().all(|it| it.planned_slots == it.experts);
        self.is_active = !self.records.is_empty()
            && (all_fit || (!self.has_no_host_room && expert_bytes <= host_room()));
        self.share = if self.is_active { self.share.min(budget) } else { 0 };
        engine.set_banked(|group| self.is_active && experts.contains(&group));
    }

    /// The memory in which an op that uses so many experts should take those that the cache has no
    /// room for.
    pub fn staging_bytes(&self, id: BankId, used: usize, rounds: usize) -> u64 {
        let Record { slot_bytes, planned_slots, .. } = self.records[&id];
        let affordable = self.budget / STAGING_DIVISOR / slot_bytes as u64;
        let is_needed = self.is_active && used > planned_slots;
        u64::from(is_needed) * affordable.min(used.div_ceil(rounds) as u64) * slot_bytes as u64
    }

    /// Returns `None` if banks are not in use. On failure no lease is left behind.
    pub fn grant(
        &mut self,
        id: BankId,
        stream: Stream,
        device: &dyn Device<T>,
    ) -> Result<Option<Grant<T>>, Fault> {
        if self.needs_memory(id) {
            self.free(device, |it, _| it == id)?;
            let record = self.records.get_mut(&id).expect("the bank is alive");
            let slots = record.planned_slots;
            let block = Fault::catch(|| device.allocate(record.bytes(slots)))?;
            record.memory = Some(Memory { block, slots, is_filled: false });
            self.device_bytes += record.bytes(slots);
        }
        let record = self.records.get_mut(&id).expect("the bank is alive");
        let Some(memory) = record.memory.as_ref().filter(|_| self.is_active) else {
            return Ok(None);
        };
        record.is_leased = true;
        Ok(Some(Grant {
            block: memory.block.clone(),
            slots: memory.slots,
            slots_at: record.bytes(0) as usize,
            is_filled: memory.is_filled,
            host: record.host.clone(),
            previous_stream: record.stream.replace(stream),
        }))
    }

    pub fn release(&mut self, id: BankId, grant: &Grant<T>) {
        let record = self.records.get_mut(&id).expect("the bank is alive");
        (record.is_leased, record.host) = (false, grant.host.clone());
        record.memory.iter_mut().for_each(|memory| memory.is_filled = grant.is_filled);
    }

    /// Frees the banks that are larger than planned, as far as leases allow.
    pub fn trim(&mut self, device: &dyn Device<T>) -> Result<(), Fault> {
        let is_active = self.is_active;
        let is_too_large =
            |it: &Record<T>| it.memory.iter().any(|own| own.slots > it.planned_slots);
        self.free(device, |_, record| !is_active || is_too_large(record))?;
        for record in self.records.values_mut().filter(|it| !is_active && !it.is_leased) {
            record.host = None;
        }
        Ok(())
    }

    /// Leased banks stay.
    pub fn evict_all(&mut self, device: &dyn Device<T>) -> Result<(), Fault> {
        self.free(device, |_, _| true)
    }

    /// Returns `None` unless banks are in use.
    pub fn totals(&self) -> Option<BankTotals> {
        let mut totals = BankTotals { device_bytes: self.device_bytes, ..self.past };
        totals.recently_fetched_bytes = 0;
        for record in self.records.values() {
            totals.host_bytes += record.host.as_ref().map_or(0, |host| host.pages.len() as u64);
            totals.full_bytes += record.bytes(record.experts);
            record.add_counters(&mut totals);
        }
        self.is_active.then_some(totals)
    }

    fn free(
        &mut self,
        device: &dyn Device<T>,
        is_meant: impl Fn(BankId, &Record<T>) -> bool,
    ) -> Result<(), Fault> {
        let (mut outcome, before) = (Ok(()), self.device_bytes);
        for (&id, record) in &mut self.records {
            if record.memory.is_none() || record.is_leased || !is_meant(id, record) {
                continue;
            }
            // If the fence fails, so has the device, and none of its results can be read.
            if let Some(stream) = record.stream.take() {
                outcome = outcome.and(Fault::catch(|| device.fence(stream)?().map(drop)));
            }
            record.add_counters(&mut self.past);
            self.device_bytes -= record.memory.take().map_or(0, |it| record.bytes(it.slots));
        }
        if self.device_bytes < before {
            device.reclaim();
        }
        outcome
    }
}

impl<T> Record<T> {
    fn bytes(&self, slots: usize) -> u64 {
        let table = (COUNTER_BYTES + ENTRY_BYTES * self.experts).next_multiple_of(SLOTS_ALIGNMENT);
        (table + slots * self.slot_bytes) as u64
    }

    fn is_as_planned(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| memory.slots == self.planned_slots)
    }

    fn add_counters(&self, totals: &mut BankTotals) {
        let Some(memory) = self.memory.as_ref().filter(|it| it.is_filled) else { return };
        let Some(counters) = memory.block.read(COUNTER_BYTES) else { return };
        let [uses, misses, recent]: [u64; 3] = bytemuck::pod_read_unaligned(&counters);
        let filled = if memory.slots == self.experts { self.experts as u64 } else { 0 };
        (totals.uses, totals.misses) = (totals.uses + uses, totals.misses + misses);
        totals.fetched_bytes += (misses + filled) * self.slot_bytes as u64;
        totals.recently_fetched_bytes += (f64::from_bits(recent) * self.slot_bytes as f64) as u64;
    }
}
