//! Carries out the engine's actions. Owns the locks, the worker threads and the counters.
//!
//! Actions run under the state's lock, so they reach the workers in the engine's order. Workers
//! never take that lock, which lets its holder wait for them.

mod actions;
mod advice;
mod budget;
mod caching;
mod cargo;
mod departures;
mod lease;
mod models;
mod rayon_pool;
mod reporting;
mod scratch;
mod staging;
mod supply;
mod trace;
mod turn;
mod weight;
mod workers;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use burn_backend::{Backend, DType, get_device_settings};
use parking_lot::{Condvar, Mutex};

pub(crate) use crate::engine::GroupSpec;
pub(crate) use crate::storage::{Axes, Form, Keeper, Layout, Padding, View};
pub(crate) use crate::transport::arrange;
pub(crate) use lease::{Lease, Request};
pub(crate) use models::{Commitments, GroupContents, ModelClaim, ModelContents};
pub(crate) use rayon_pool::{OpKind, isolate};
pub(crate) use weight::{Home, Weight};

use crate::engine::{BlockId, Engine, GroupId, ModelId, Streaming};
use crate::storage::Host;
use crate::transport::{self, Fault, Transport, failures};
use crate::{Error, MemorySize, OffloadConfig};
use actions::HeldBlock;
use budget::Budget;
use departures::Departures;
use models::{GroupRecord, ModelRecord};
use rayon_pool::RayonGuard;
use reporting::Totals;
use scratch::Scratch;
use supply::Supply;
use trace::Trace;
use workers::Workers;

pub(crate) struct Runtime<B: Backend> {
    device: B::Device,
    transport: Arc<dyn Transport<B>>,
    /// Held while waiting for leases to end, so that new ones cannot starve the waiter.
    turnstile: Mutex<()>,
    state: Mutex<State<B>>,
    lease_ended: Condvar,
    rayon: RayonGuard,
    departures: Departures,
    host: Arc<Host>,
    workers: Workers<B>,
    supply: Supply,
}

struct State<B: Backend> {
    engine: Engine,
    budget: Budget,
    blocks: HashMap<BlockId, HeldBlock<B>>,
    /// The size of `blocks`.
    block_bytes: u64,
    groups: BTreeMap<GroupId, GroupRecord>,
    /// The count of plans when the caches last followed one.
    cached_for_plan: u64,
    models: BTreeMap<ModelId, ModelRecord>,
    /// The weights of all models that never leave the device.
    kept_bytes: u64,
    scratch: Scratch,
    totals: Totals,
    trace: Option<Trace>,
    /// A failure that came to light outside any op. The next op reports it.
    unreported: Option<Fault>,
}

impl<B: Backend> State<B> {
    fn weight_bytes(&self) -> u64 {
        self.kept_bytes + self.block_bytes + self.scratch.in_use
    }

    fn note_peak(&mut self) {
        self.totals.peak_weight_bytes = self.totals.peak_weight_bytes.max(self.weight_bytes());
    }

    /// The part of the budget that the engine does not get.
    fn set_aside(&self) -> u64 {
        self.kept_bytes + self.scratch.reserved
    }
}

impl<B: Backend> Runtime<B> {
    pub fn open(device: &B::Device, config: &OffloadConfig) -> Result<Self, Error> {
        let transport = transport::open::<B>(device).map_err(Error::device)?;
        failures::clear(device);
        let runtime = Self::over(transport, device, config)?;
        if runtime.host.budget < Host::SMALLEST_BUDGET {
            let smallest_budget = MemorySize::bytes(Host::SMALLEST_BUDGET);
            return Err(Error::HostBudgetTooSmall {
                budget_bytes: runtime.host.budget,
                smallest_budget,
            });
        }
        Ok(runtime)
    }

    pub fn over(
        transport: Arc<dyn Transport<B>>,
        device: &B::Device,
        config: &OffloadConfig,
    ) -> Result<Self, Error> {
        let streaming = match (config.prefetch, transport.copies_in_place()) {
            (true, true) => Streaming::Overlapped,
            (true, false) => Streaming::Serial,
            (false, _) => Streaming::OnDemand,
        };
        let state = State {
            engine: Engine::new(0, streaming),
            budget: Budget::new(config, transport.memory())?,
            blocks: HashMap::new(),
            block_bytes: 0,
            groups: BTreeMap::new(),
            cached_for_plan: 0,
            models: BTreeMap::new(),
            kept_bytes: 0,
            scratch: Scratch::default(),
            totals: Totals::default(),
            trace: config.trace.then(Trace::default),
            unreported: None,
        };
        let host = Host::new(config)?;
        Ok(Self {
            device: device.clone(),
            workers: Workers::start().map_err(Error::device)?,
            supply: Supply::start(&transport, &host).map_err(Error::device)?,
            host,
            rayon: RayonGuard::new(transport.may_compute_on_host()),
            transport,
            turnstile: Mutex::new(()),
            state: Mutex::new(state),
            lease_ended: Condvar::new(),
            departures: Departures::default(),
        })
    }

    pub fn device(&self) -> &B::Device {
        &self.device
    }

    /// The type that floats have unless they say otherwise.
    pub fn float_dtype(&self) -> DType {
        get_device_settings::<B>(&self.device).float_dtype.into()
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    /// For a model of so many float elements.
    pub fn keeper(&self, elements: u64) -> Keeper {
        Keeper::new(self.host.clone(), self.padding(), elements)
    }

    pub fn padding(&self) -> Padding {
        self.transport.padding()
    }

    /// Makes sure that the device has `bytes` free for ordinary tensors, vacating it if need be.
    pub fn make_room(&self, needed_bytes: u64) -> Result<(), Error> {
        let Some(memory) = self.transport.memory().filter(|it| it.free < needed_bytes) else {
            return Ok(());
        };
        let free_bytes = memory.free + self.state.lock().block_bytes;
        if free_bytes < needed_bytes {
            return Err(Error::DeviceFull { needed_bytes, free_bytes });
        }
        self.vacate();
        Ok(())
    }

    pub fn set_budget(&self, size: Option<MemorySize>) -> Result<(), Error> {
        let was_over = self.between_ops(|state| {
            let budget = state.budget.with_size(size, self.transport.memory())?;
            state.commitments(budget.fixed()).check()?;
            state.budget = budget;
            state.reset_scratch();
            self.apply_budget(state);
            Ok::<_, Error>(state.block_bytes > state.engine.budget())
        })?;
        if was_over {
            self.vacate();
        }
        Ok(())
    }

    /// Frees all device memory except that of kept weights.
    ///
    /// A driver takes memory back in large pieces. Each block that stayed would hold on to some,
    /// and so does each idle page of the backend's pool that lies between the blocks.
    pub fn vacate(&self) {
        self.between_ops(|state| state.engine.evict_all());
        self.clear_up_after_ended_threads();
        self.free_pool();
    }

    /// Vacates the device, and trusts its results again after a failed allocation.
    pub fn release(&self) {
        self.vacate();
        failures::clear(&self.device);
    }

    /// Hands back the memory that the backend's pool keeps for this thread's future tensors.
    pub fn free_pool(&self) {
        // The first sync sends queued drops off, and the second waits for the memory to go.
        let freed = B::sync(&self.device).and_then(|()| {
            B::memory_cleanup(&self.device);
            B::sync(&self.device)
        });
        if let Err(error) = freed {
            // The sync has consumed an earlier op's failure, which the next op must report.
            self.state.lock().unreported.get_or_insert(Fault(error.to_string()));
        }
    }

    /// Makes a change while no op holds a lease, so that all it frees is freed at once.
    fn between_ops<T>(&self, change: impl FnOnce(&mut State<B>) -> T) -> T {
        let mut turn = self.take_turn();
        let mut state = self.state.lock();
        while turn.is_some() && state.engine.has_leases() {
            self.wait_for_a_lease(&mut state, &mut turn);
        }
        let changed = change(&mut state);
        self.carry_out_quietly(&mut state);
        changed
    }

    /// Gives the engine what the budget leaves after the kept weights and the scratch memory.
    fn apply_budget(&self, state: &mut State<B>) {
        let bytes =
            state.budget.for_groups(state.set_aside(), state.engine.least_streaming_budget());
        state.engine.set_budget(bytes);
    }
}
