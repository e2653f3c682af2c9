//! The threads that wait, so that the model's thread need not.
//!
//! The *copier* starts each copy once its fence has passed. Two *watchers* wait for fences and
//! for copies, each in order, and post their progress on a board. After a failure they go on
//! counting, so nobody hangs, but no copy is started and no lease is given.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use burn_backend::Backend;
use parking_lot::{Condvar, Mutex};

use crate::engine::{CopyId, FenceId};
use crate::storage::HostWeight;
use crate::transport::{Block, Fault, Parcel, Pin, Signal, Transport, signalled};

/// A group's weights on the host.
pub(super) struct Cargo {
    pub name: Arc<str>,
    /// Offsets count from the group's start.
    pub parcels: Vec<Parcel>,
    /// One for each parcel, made when the group first streams. A group that only ever goes to a
    /// block of its own is not worth pinning.
    pub pins: OnceLock<Vec<Result<Option<Pin>, Fault>>>,
}

impl Cargo {
    pub fn weights(&self) -> impl Iterator<Item = &Arc<HostWeight>> {
        self.parcels.iter().map(|parcel| &parcel.weight)
    }

    pub fn bytes(&self) -> u64 {
        self.weights().map(|weight| weight.bytes().len() as u64).sum()
    }
}

pub(super) struct CopyJob<B: Backend> {
    pub copy: CopyId,
    pub after: FenceId,
    pub cargo: Arc<Cargo>,
    /// Absent if its allocation failed.
    pub block: Option<Arc<dyn Block<B>>>,
    pub offset: u64,
    pub streams: bool,
}

pub(super) enum Event {
    FencePassed { fence: FenceId, launched: Duration, at: Duration },
    CopyFinished(FinishedCopy),
}

pub(super) struct FinishedCopy {
    pub copy: CopyId,
    pub name: Arc<str>,
    pub bytes: u64,
    pub streams: bool,
    pub start: Duration,
    pub end: Duration,
}

#[derive(Default)]
struct Progress {
    last_fence: FenceId,
    last_copy: CopyId,
    failure: Option<Fault>,
    events: Vec<Event>,
}

struct Board {
    progress: Mutex<Progress>,
    changed: Condvar,
    epoch: Instant,
}

impl Board {
    fn post(&self, outcome: Result<(), Fault>, update: impl FnOnce(&mut Progress)) {
        let mut progress = self.progress.lock();
        progress.failure = progress.failure.take().or(outcome.err());
        update(&mut progress);
        drop(progress);
        self.changed.notify_all();
    }

    fn wait(&self, fence: FenceId, copy: CopyId) -> Result<(), Fault> {
        let mut progress = self.progress.lock();
        self.changed.wait_while(&mut progress, |it| it.last_fence < fence || it.last_copy < copy);
        progress.failure.clone().map_or(Ok(()), Err)
    }
}

struct StartedCopy {
    done: Signal,
    /// Kept so that the pins outlast the copy.
    cargo: Arc<Cargo>,
    record: FinishedCopy,
}

pub(super) struct Workers<B: Backend> {
    board: Arc<Board>,
    fences: Sender<(FenceId, Signal<Instant>)>,
    copies: Sender<CopyJob<B>>,
    /// Dropped after the senders, whose closing is what ends the threads.
    _threads: Threads,
}

impl<B: Backend> Workers<B> {
    pub fn start(transport: &Arc<dyn Transport<B>>) -> std::io::Result<Self> {
        let mut threads = Threads(Vec::new());
        let (progress, changed) = Default::default();
        let board = Arc::new(Board { progress, changed, epoch: Instant::now() });
        let (fences, fence_queue) = channel();
        let (copies, copy_queue) = channel();
        let (started, started_queue) = channel();
        let transport = transport.clone();

        threads.spawn("offload-fences", &board, |board| watch_fences(board, fence_queue))?;
        threads.spawn("offload-copier", &board, move |board| {
            start_copies(board, &*transport, copy_queue, &started);
        })?;
        threads.spawn("offload-copies", &board, |board| watch_copies(board, started_queue))?;
        Ok(Self { board, fences, copies, _threads: threads })
    }

    pub fn now(&self) -> Duration {
        self.board.epoch.elapsed()
    }

    pub fn watch(&self, fence: FenceId, signal: Signal<Instant>) {
        self.fences.send((fence, signal)).expect("the watcher outlives its queue");
    }

    pub fn copy(&self, job: CopyJob<B>) {
        self.copies.send(job).expect("the copier outlives its queue");
    }

    /// Waits for both, then fails if anything ever has.
    pub fn wait(&self, fence: FenceId, copy: CopyId) -> Result<(), Fault> {
        self.board.wait(fence, copy)
    }

    pub fn take_events(&self) -> Vec<Event> {
        std::mem::take(&mut self.board.progress.lock().events)
    }
}

fn watch_fences(board: &Board, queue: Receiver<(FenceId, Signal<Instant>)>) {
    for (fence, signal) in queue {
        let outcome = Fault::catch(signal);
        let at = board.epoch.elapsed();
        let launched = outcome.as_ref().map_or(at, |it| it.duration_since(board.epoch));
        board.post(outcome.map(drop), |progress| {
            progress.last_fence = fence;
            progress.events.push(Event::FencePassed { fence, launched, at });
        });
    }
}

fn start_copies<B: Backend>(
    board: &Board,
    transport: &dyn Transport<B>,
    queue: Receiver<CopyJob<B>>,
    started: &Sender<StartedCopy>,
) {
    for CopyJob { copy, after, cargo, block, offset, streams } in queue {
        if streams {
            cargo.pins.get_or_init(|| cargo.weights().map(|it| pin(transport, it)).collect());
        }
        let is_safe = board.wait(after, CopyId::default()).is_ok();
        let start = board.epoch.elapsed();
        let (done, bytes) = match block.filter(|_| is_safe) {
            Some(block) => (write(block, offset, &cargo), cargo.bytes()),
            None => (signalled(()), 0),
        };
        let name = cargo.name.clone();
        let record = FinishedCopy { copy, name, bytes, streams, start, end: start };
        started.send(StartedCopy { done, cargo, record }).expect("the watcher outlives its queue");
    }
}

fn pin<B: Backend>(
    transport: &dyn Transport<B>,
    weight: &Arc<HostWeight>,
) -> Result<Option<Pin>, Fault> {
    Fault::catch(|| transport.pin(weight))
        .inspect_err(|fault| tracing::warn!(%fault, "a weight streams unpinned, which is slower"))
}

fn write<B: Backend>(block: Arc<dyn Block<B>>, offset: u64, cargo: &Cargo) -> Signal {
    let place = |it: &Parcel| Parcel { offset: offset + it.offset, weight: it.weight.clone() };
    let parcels = cargo.parcels.iter().map(place).collect();
    Fault::catch(|| block.write(parcels)).unwrap_or_else(|fault| Box::new(|| Err(fault)))
}

fn watch_copies(board: &Board, queue: Receiver<StartedCopy>) {
    let mut link_free = Duration::ZERO;
    for StartedCopy { done, cargo, mut record } in queue {
        let outcome = Fault::catch(done);
        record.start = record.start.max(link_free);
        record.end = board.epoch.elapsed();
        link_free = record.end;
        drop(cargo);
        board.post(outcome, |progress| {
            progress.last_copy = record.copy;
            progress.events.push(Event::CopyFinished(record));
        });
    }
}

struct Threads(Vec<JoinHandle<()>>);

impl Threads {
    fn spawn(
        &mut self,
        name: &str,
        board: &Arc<Board>,
        work: impl FnOnce(&Board) + Send + 'static,
    ) -> std::io::Result<()> {
        let board = board.clone();
        self.0.push(thread::Builder::new().name(name.to_owned()).spawn(move || work(&board))?);
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        for thread in self.0.drain(..) {
            if thread.join().is_err() {
                tracing::warn!("a worker thread panicked");
            }
        }
    }
}
