//! Keeps the work of ops that hold leases off the user's rayon pools.
//!
//! A rayon worker that waits for part of its job steals other jobs meanwhile. If one of those is a
//! request that waits for a lease, it can sit on top of the very work that would end that lease.
//! So once a worker has asked for a lease, ops run on a pool that only ever runs ops, and their
//! callers block without stealing.

use std::panic::resume_unwind;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use rayon::{ThreadPool, ThreadPoolBuilder};

static POOL: LazyLock<ThreadPool> = LazyLock::new(|| {
    let builder = ThreadPoolBuilder::new().num_threads(rayon::current_num_threads());
    let builder = builder.thread_name(|index| format!("offload-op-{index}"));
    builder.build().unwrap_or_else(|error| panic!("could not start threads for ops: {error}"))
});

/// What an op may do while it holds its lease.
#[derive(Clone, Copy, PartialEq)]
pub enum OpKind {
    /// One of the inner backend's, which can run on any thread.
    Builtin,
    /// A user's closure, which must stay on its thread and may use any pool.
    Custom,
}

/// Where an op runs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Placement {
    /// On the caller's thread, because it does not use rayon.
    Inline,
    /// On the caller's thread, although it may need a rayon worker that is itself waiting for a
    /// lease.
    Exposed,
    Isolated,
}

pub(super) struct RayonGuard {
    /// Whether the backend's own ops may use rayon.
    computes_on_host: bool,
    has_served_a_worker: AtomicBool,
    exposed_ops: AtomicUsize,
}

impl RayonGuard {
    pub fn new(computes_on_host: bool) -> Self {
        Self { computes_on_host, has_served_a_worker: false.into(), exposed_ops: 0.into() }
    }

    /// Call it before waiting for a lease.
    pub fn note_caller(&self) {
        if is_rayon_worker() {
            self.has_served_a_worker.store(true, SeqCst);
        }
    }

    /// Places an op that has got its lease. Pair it with [`end`](Self::end).
    pub fn begin(&self, kind: OpKind) -> Placement {
        match kind {
            OpKind::Builtin if !self.computes_on_host => Placement::Inline,
            OpKind::Builtin if self.has_served_a_worker.load(SeqCst) => Placement::Isolated,
            _ => {
                self.exposed_ops.fetch_add(1, SeqCst);
                Placement::Exposed
            }
        }
    }

    pub fn end(&self, placement: Placement) {
        if placement == Placement::Exposed {
            self.exposed_ops.fetch_sub(1, SeqCst);
        }
    }

    /// Whether this thread is a rayon worker that a running op may need. If so, waiting for that
    /// op's lease could deadlock.
    pub fn may_be_needed(&self) -> bool {
        is_rayon_worker() && self.exposed_ops.load(SeqCst) > 0
    }
}

pub fn is_rayon_worker() -> bool {
    rayon::current_thread_index().is_some()
}

/// Runs `work` where it can steal no job of the user's. The caller blocks without stealing.
pub fn run_on_op_pool(work: &mut (dyn FnMut() + Send)) {
    let pool = &*POOL;
    let install = move || pool.install(work);
    if !is_rayon_worker() || pool.current_thread_index().is_some() {
        return install();
    }
    // A worker of another pool would steal while it waits in `install`, but not in `join`.
    thread::scope(|scope| scope.spawn(install).join()).unwrap_or_else(|panic| resume_unwind(panic));
}
