//! Runs the engine against a device. Owns the locks and the worker threads.
//!
//! # Lock order
//!
//! 1. The wait lock, in `waiting.rs`. A thread that holds a lease never takes it.
//! 2. The state. Actions run under it, so they reach the workers in the engine's order. Workers
//!    and readers never take it, so its holder may wait for them.
//! 3. The readers' queue, and under it the staging ring. Only readers take these.
//! 4. Locks under which no other is taken: a weight's cache, the workers' progress, and the list
//!    of ended threads.
//!
//! A front end may hold a lock of its own while it adds or drops slices, which takes the state's.

mod advice;
mod banks;
mod budget;
mod ended_threads;
mod executor;
mod handles;
mod lease;
mod op_pool;
mod registry;
mod reporting;
mod scratch;
mod slices;
mod state;
mod stats;
mod trace;
mod waiting;

use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

pub use banks::{Bank, BankLease};
pub use handles::{ModelHandle, Registered, Registration};
pub use lease::{Lease, Request};
pub use op_pool::{OpKind, is_rayon_worker, run_on_op_pool};
pub use registry::{GroupContents, ModelContents, Requirements};
pub use slices::Route;
pub use trace::Trace;

use crate::device::{Capabilities, Device, Stream, Tensor};
use crate::engine::{Engine, ModelId};
use crate::error::NewError;
use crate::grouping::{Arrangement, specs};
use crate::storage::{Host, WeightStore};
use crate::{Error, MemorySize, OffloadConfig, Report};
use ended_threads::EndedThreads;
use executor::{Executor, Workers};
use state::State;
use waiting::Waiting;

pub struct Runtime<T: Tensor> {
    device: Arc<dyn Device<T>>,
    capabilities: Capabilities,
    host: Arc<Host>,
    /// Lets an op wait for a copy without the state's lock.
    workers: Arc<Workers<T>>,
    waiting: Waiting,
    ended_threads: EndedThreads,
    state: Mutex<State<T>>,
}

/// The plan that a model would start with.
pub(crate) struct Preview {
    pub budget_bytes: u64,
    pub window_bytes: u64,
    pub scratch_bytes: u64,
    pub resident: Vec<bool>,
}

impl<T: Tensor> Runtime<T> {
    pub fn new(device: Arc<dyn Device<T>>, config: &OffloadConfig) -> Result<Self, Error> {
        let (capabilities, host) =
            (device.capabilities(), Host::new(config, device.host_access())?);
        let workers = Arc::new(Workers::start().map_err(Error::device)?);
        let executor = Executor::start(device.clone(), workers.clone(), host.clone())
            .map_err(Error::device)?;
        Ok(Self {
            state: Mutex::new(State::new(executor, config)?),
            waiting: Waiting::new(capabilities.may_compute_on_host),
            ended_threads: EndedThreads::default(),
            device,
            capabilities,
            host,
            workers,
        })
    }

    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    /// For a model of so many float elements.
    pub fn weight_store(&self, elements: u64) -> WeightStore {
        WeightStore::new(self.host.clone(), self.capabilities.padding, elements)
    }

    /// What the budget must cover for the models that are registered.
    pub fn requirements(&self) -> Requirements {
        self.state.lock().requirements()
    }

    /// Plans for a model as if it alone were looping, in the order of its groups. `kept_bytes` are
    /// those of all models.
    pub(crate) fn preview(&self, model: &Arrangement, kept_bytes: u64) -> Preview {
        let (state, demands) = (self.state.lock(), model.groups.iter().map(|it| it.demand));
        let ((attainable, streaming), fit) =
            (state.attainable_budget(), state.fit_with(model.kept_bytes, demands.clone()));
        drop(state);
        let (mut engine, scratch_bytes) = (Engine::new(0, streaming), fit.scratch);
        let groups = engine.add_model(ModelId(0), &specs(model.demands()));
        for (&group, demand) in groups.iter().zip(demands) {
            engine.set_oversized(group, fit.is_oversized(demand));
        }
        let set_aside = kept_bytes + scratch_bytes;
        let budget_bytes = attainable.unwrap_or(set_aside + engine.groups().min_streaming_budget());
        engine.set_budget(budget_bytes.saturating_sub(set_aside));
        let resident =
            groups.into_iter().map(|group| engine.groups()[group].is_resident()).collect();
        Preview {
            budget_bytes,
            window_bytes: engine.memory().window_bytes(),
            scratch_bytes,
            resident,
        }
    }

    /// Adds a model, and makes room for the weights that the caller will keep on the device.
    pub fn register(self: &Arc<Self>, model: ModelContents) -> Result<Registered<T>, Error> {
        let (id, groups) = self.between_ops(|state| state.register(&model))?;
        Ok(handles::of_model(self, id, groups, &model))
    }

    /// Makes sure that the device has `bytes` free for ordinary tensors, evicting if need be.
    pub fn make_room(&self, needed_bytes: u64) -> Result<(), Error> {
        let Some(memory) = self.device.memory().filter(|it| it.free < needed_bytes) else {
            return Ok(());
        };
        let free_bytes = memory.free + self.state.lock().block_bytes();
        if free_bytes < needed_bytes {
            return Err(Error::DeviceFull { needed_bytes, free_bytes });
        }
        self.evict_all();
        Ok(())
    }

    pub fn set_budget(&self, size: Option<MemorySize>) -> Result<(), Error> {
        let was_over = self.between_ops(|state| state.set_budget(size))?;
        if was_over {
            self.evict_all();
        }
        Ok(())
    }

    /// Frees all device memory except that of kept weights. A driver takes memory back in large
    /// pieces, and one block or idle page of the backend's pool keeps a whole piece. So both are
    /// freed.
    pub fn evict_all(&self) {
        self.between_ops(State::evict_all);
        self.clean_up_after_ended_threads();
        self.free_pool();
    }

    /// Hands back the memory that the backend's pool keeps for this thread's future tensors.
    pub fn free_pool(&self) {
        self.free_pool_of(None);
    }

    pub fn trace(&self) -> Option<Trace> {
        self.state.lock().trace()
    }

    pub fn report(&self) -> Report {
        let memory = self.device.memory();
        let snapshot = self.state.lock().snapshot(memory);
        // Predictions can take tenths of a second, for which ops should not wait.
        snapshot.into_report()
    }

    fn free_pool_of(&self, stream: Option<Stream>) {
        if let Err(fault) = self.device.free_pool(stream) {
            // Freeing the pool has taken an earlier op's error from the backend, so the next op
            // must report it.
            self.state.lock().defer(fault);
        }
    }

    /// Frees the memory pools of threads that have ended. Tensors that they passed to other threads
    /// stay valid.
    fn clean_up_after_ended_threads(&self) {
        for stream in self.ended_threads.take() {
            self.state.lock().stream_ended(stream);
            self.free_pool_of(Some(stream));
        }
    }

    /// Makes a change while no op holds a lease, so that all it frees is freed at once.
    fn between_ops<R>(&self, change: impl FnOnce(&mut State<T>) -> R) -> R {
        let mut permit = self.waiting.permit();
        let mut state = self.state.lock();
        while permit.is_some() && state.has_leases() {
            self.waiting.wait_for_a_lease(&mut state, &mut permit);
        }
        let changed = change(&mut state);
        state.execute_or_defer();
        changed
    }

    /// For a change in a `Drop`. Fusion skips a tensor's drop on a panicking thread, which would
    /// leak its memory, so the change then runs on another.
    fn change_on_drop(&self, change: impl FnOnce(&mut State<T>) + Send) {
        let run = || change(&mut self.state.lock());
        if thread::panicking() {
            thread::scope(|scope| drop(scope.spawn(run).join()));
        } else {
            run();
        }
    }
}
