//! A *bank* caches one layer's experts in device memory whose table the kernels keep themselves. The
//! router's choice then never comes back to the host.
//!
//! On the device a bank is a table and some slots. Unless each expert has a slot, all of them also
//! lie in pinned host memory, from which a kernel fetches the misses. One stream uses a bank at a
//! time: the next one first waits for its fence, and so does freeing the memory.

mod contents;
mod pool;

use std::io;
use std::sync::Arc;

use bytes::Bytes;

pub(super) use pool::{BankId, BankTotals, Banks, Grant};

use super::handles::GroupHandle;
use super::lease::wait_for_scratch;
use super::op_pool::{OpKind, Placement};
use super::{Registration, Runtime};
use crate::device::{Chunk, Fault, Stored, Stream, Tensor};
use crate::storage::{Form, Pages};
use contents::Contents;
use pool::HostCopy;

/// A bank that is filled straight from its weights takes this part of the host budget meanwhile, up
/// to a limit.
const BUFFER_DIVISOR: u64 = 16;
const MAX_BUFFER: u64 = 64 << 20;

pub struct Bank<T: Tensor> {
    id: BankId,
    contents: Contents,
    groups: Vec<Arc<GroupHandle<T>>>,
}

impl<T: Tensor> Bank<T> {
    /// Each of `parts` is one matrix of every expert: a stack, or a weight for each. Returns `None`
    /// if they cannot be banked, as when their formats differ.
    pub fn new(parts: &[Vec<&Registration<T>>], experts: usize) -> io::Result<Option<Self>> {
        let (first, weights) = (parts[0][0], || parts.iter().flatten());
        let suits = |it: &&Registration<T>| it.shares_runtime_with(first) && it.is_alone();
        if !first.runtime().capabilities.maps_host_memory || !weights().all(suits) {
            return Ok(None);
        }
        let hosts =
            |part: &Vec<&Registration<T>>| part.iter().map(|it| it.host().clone()).collect();
        let Some(contents) = Contents::new(parts.iter().map(hosts), experts)? else {
            return Ok(None);
        };
        let groups = Vec::from_iter(weights().map(|it| it.group().clone()));
        let ids = groups.iter().map(|group| group.id()).collect();
        let id = first.runtime().state.lock().add_bank(ids, experts, contents.slot_bytes());
        Ok(id.map(|id| Self { id, contents, groups }))
    }

    /// Where a part lies in each slot, and its form there.
    pub fn part(&self, index: usize) -> (usize, &Form) {
        self.contents.part(index)
    }

    /// Holds the bank for an op on `stream` that uses at most `used` experts, and would take misses
    /// beyond the cache in so many `rounds`. Returns `None` if the op must lease each expert instead.
    pub fn lease(
        &self,
        stream: Stream,
        input_bytes: u64,
        (used, rounds): (usize, usize),
    ) -> Result<Option<BankLease<'_, T>>, Fault> {
        let (runtime, id) = (self.runtime(), self.id);
        runtime.ended_threads.watch_this_thread(stream);
        runtime.clean_up_after_ended_threads();
        let mut permit = runtime.waiting.permit();
        let mut state = runtime.state.lock();
        state.announce_bank(self.groups[0].id(), input_bytes);
        let staging_bytes = state.banks().staging_bytes(id, used, rounds);
        wait_for_scratch(&runtime.waiting, &mut state, &mut permit, &[], staging_bytes);
        while permit.is_some() && state.is_bank_blocked(id) {
            runtime.waiting.wait_for_a_lease(&mut state, &mut permit);
        }
        state.take_deferred()?;
        let granted = permit.as_ref().map(|_| state.grant_bank(id, stream, staging_bytes));
        let Some((grant, staging_bytes)) = granted.transpose()?.flatten() else { return Ok(None) };
        drop((state, permit));

        let placement = runtime.waiting.begin_lease(OpKind::Builtin);
        let mut lease = BankLease { bank: self, grant, staging_bytes, placement };
        if let Some(other) = lease.grant.previous_stream.filter(|&it| it != stream) {
            runtime.device.fence(other)?()?;
        }
        if lease.slots() < self.contents.experts() && lease.grant.host.is_none() {
            lease.grant.host = self.copy_to_host()?;
            if lease.grant.host.is_none() {
                drop(lease);
                runtime.state.lock().refuse_host_copies();
                return Ok(None);
            }
        }
        if !lease.grant.is_filled {
            self.fill(&lease.grant)?;
            lease.grant.is_filled = true;
        }
        Ok(Some(lease))
    }

    /// Returns `None` if the host has no room for it, or the driver does not pin it.
    fn copy_to_host(&self) -> io::Result<Option<HostCopy>> {
        let (runtime, bytes) =
            (self.runtime(), self.contents.experts() * self.contents.slot_bytes());
        let reservation = runtime.host.quota.reserve(bytes as u64);
        let Some(mut pages) = reservation.and_then(|it| Pages::new(bytes, Some(it)).ok()) else {
            return Ok(None);
        };
        self.contents.read(0, &mut pages)?;
        let address = runtime.device.map(&pages);
        Ok(address.map(|address| HostCopy { pages: Arc::new(pages), address }))
    }

    /// Writes an empty table, and the experts too if each has a slot.
    fn fill(&self, Grant { block, slots, slots_at, host, .. }: &Grant<T>) -> Result<(), Fault> {
        let write = |offset: usize, bytes: Bytes| {
            block.clone().write(Chunk { offset: offset as u64, bytes })?()
        };
        write(0, vec![0; *slots_at].into())?;
        let (experts, slot_bytes) = (self.contents.experts(), self.contents.slot_bytes());
        match host {
            _ if *slots < experts => Ok(()),
            Some(host) => write(*slots_at, host.pages.share()),
            None => {
                let buffer_bytes = (self.runtime().host.budget / BUFFER_DIVISOR).min(MAX_BUFFER);
                let batch = (buffer_bytes as usize / slot_bytes).max(1);
                (0..experts).step_by(batch).try_for_each(|first| {
                    let mut pages = Pages::new(batch.min(experts - first) * slot_bytes, None)?;
                    self.contents.read(first, &mut pages)?;
                    write(slots_at + first * slot_bytes, Arc::new(pages).share())
                })
            }
        }
    }

    fn runtime(&self) -> &Runtime<T> {
        self.groups[0].runtime()
    }
}

impl<T: Tensor> Drop for Bank<T> {
    fn drop(&mut self) {
        self.runtime().change_on_drop(|state| state.remove_bank(self.id));
    }
}

/// Keeps a bank in place, for one stream. Drop it once the op has been handed to the backend.
pub struct BankLease<'a, T: Tensor> {
    bank: &'a Bank<T>,
    grant: Grant<T>,
    staging_bytes: u64,
    placement: Placement,
}

impl<T: Tensor> BankLease<'_, T> {
    /// The table and the slots.
    pub fn memory(&self) -> Stored {
        let bytes = self.slots_at() + self.slots() * self.slot_bytes();
        self.grant.block.stored(0, bytes).expect("a device that maps host memory has kernels")
    }

    pub fn slots(&self) -> usize {
        self.grant.slots
    }

    pub fn slots_at(&self) -> usize {
        self.grant.slots_at
    }

    pub fn slot_bytes(&self) -> usize {
        self.bank.contents.slot_bytes()
    }

    /// How many more experts the op may hold in memory of its own.
    pub fn staging_slots(&self) -> usize {
        self.staging_bytes as usize / self.slot_bytes()
    }

    /// Where kernels find the experts on the host, laid out as slots are.
    pub fn host_address(&self) -> Option<u64> {
        self.grant.host.as_ref().map(|host| host.address)
    }
}

impl<T: Tensor> Drop for BankLease<'_, T> {
    fn drop(&mut self) {
        let runtime = self.bank.runtime();
        runtime.waiting.end_lease(self.placement);
        runtime.state.lock().release_bank(self.bank.id, &self.grant, self.staging_bytes);
        runtime.waiting.wake_all();
    }
}
