//! The threads that wait, so that the model's thread need not.
//!
//! The *copier* starts each copy once its fence has passed. Two *watchers* wait for fences and
//! for copies, each in order, and publish their progress. After a failure they go on
//! counting, so nobody hangs, but no copy is started and no lease is given.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::readers::PendingChunks;
use crate::device::{Block, Fault, Signal, Tensor};
use crate::engine::{CopyId, FenceId};

/// Waking a thread takes tens of microseconds, which shows beside a copy that is shorter than this.
const MAX_POLL: Duration = Duration::from_micros(500);

pub(super) struct CopyJob<T: Tensor> {
    pub copy: CopyId,
    pub after: FenceId,
    pub name: Arc<str>,
    pub chunks: PendingChunks,
    /// `None` if its allocation failed.
    pub block: Option<Arc<dyn Block<T>>>,
    pub offset: u64,
    pub times_the_link: bool,
}

pub(super) enum Event {
    FencePassed { fence: FenceId, launched: Duration, at: Duration },
    CopyFinished(FinishedCopy),
}

pub(super) struct FinishedCopy {
    pub copy: CopyId,
    pub name: Arc<str>,
    pub bytes: u64,
    pub times_the_link: bool,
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

struct Monitor {
    progress: Mutex<Progress>,
    changed: Condvar,
    epoch: Instant,
}

impl Monitor {
    fn publish(&self, outcome: Result<(), Fault>, update: impl FnOnce(&mut Progress)) {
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

enum Started {
    Chunk(Signal),
    /// All chunks of this copy have been started.
    Copy(FinishedCopy),
}

pub(in crate::runtime) struct Workers<T: Tensor> {
    monitor: Arc<Monitor>,
    fences: Sender<(FenceId, Signal<Instant>)>,
    copies: Sender<CopyJob<T>>,
    /// Dropped after the senders, whose closing is what ends the threads.
    _threads: Threads,
}

impl<T: Tensor> Workers<T> {
    pub fn start() -> std::io::Result<Self> {
        let mut threads = Threads::default();
        let (progress, changed) = Default::default();
        let monitor = Arc::new(Monitor { progress, changed, epoch: Instant::now() });
        let (fences, fence_queue) = channel();
        let (copies, copy_queue) = channel();
        let (started, started_queue) = channel();

        let [for_fences, for_copier, for_copies] = [(); 3].map(|()| monitor.clone());
        threads.spawn("offload-fences", move || watch_fences(&for_fences, fence_queue))?;
        threads.spawn("offload-copier", move || start_copies(&for_copier, copy_queue, &started))?;
        threads.spawn("offload-copies", move || watch_copies(&for_copies, started_queue))?;
        Ok(Self { monitor, fences, copies, _threads: threads })
    }

    pub fn now(&self) -> Duration {
        self.monitor.epoch.elapsed()
    }

    pub fn watch(&self, fence: FenceId, signal: Signal<Instant>) {
        self.fences.send((fence, signal)).expect("the watcher outlives its queue");
    }

    pub(super) fn copy(&self, job: CopyJob<T>) {
        self.copies.send(job).expect("the copier outlives its queue");
    }

    pub fn has_copied(&self, copy: CopyId) -> bool {
        self.monitor.progress.lock().last_copy >= copy
    }

    /// Keeps the calling thread busy until the copy has finished, or has turned out to be long.
    pub fn poll_briefly(&self, copy: CopyId) {
        let start = Instant::now();
        while !self.has_copied(copy) && start.elapsed() < MAX_POLL {
            std::hint::spin_loop();
        }
    }

    /// Waits for both, then fails if anything ever has.
    pub fn wait(&self, fence: FenceId, copy: CopyId) -> Result<(), Fault> {
        self.monitor.wait(fence, copy)
    }

    pub(super) fn take_events(&self) -> Vec<Event> {
        std::mem::take(&mut self.monitor.progress.lock().events)
    }
}

fn watch_fences(monitor: &Monitor, queue: Receiver<(FenceId, Signal<Instant>)>) {
    for (fence, signal) in queue {
        let outcome = Fault::catch(signal);
        let at = monitor.epoch.elapsed();
        let launched = outcome.as_ref().map_or(at, |it| it.duration_since(monitor.epoch));
        monitor.publish(outcome.map(drop), |progress| {
            progress.last_fence = fence;
            progress.events.push(Event::FencePassed { fence, launched, at });
        });
    }
}

fn start_copies<T: Tensor>(
    monitor: &Monitor,
    queue: Receiver<CopyJob<T>>,
    started: &Sender<Started>,
) {
    let send = |message| started.send(message).expect("the watcher outlives its queue");
    for CopyJob { copy, after, name, chunks, block, offset, times_the_link } in queue {
        let is_safe = monitor.wait(after, CopyId::default()).is_ok();
        let start = monitor.epoch.elapsed();
        let block = block.filter(|_| is_safe);
        let mut bytes = 0;
        for chunk in chunks.wait(offset) {
            let Some(block) = block.clone() else { continue };
            bytes += chunk.as_ref().map_or(0, |chunk| chunk.bytes.len() as u64);
            let written = Fault::catch(|| block.write(chunk?));
            send(Started::Chunk(written.unwrap_or_else(|fault| Box::new(|| Err(fault)))));
        }
        // The block may be freed as soon as the copy is published.
        drop(block);
        send(Started::Copy(FinishedCopy { copy, name, bytes, times_the_link, start, end: start }));
    }
}

fn watch_copies(monitor: &Monitor, queue: Receiver<Started>) {
    let (mut link_free, mut outcome) = (Duration::ZERO, Ok(()));
    for started in queue {
        match started {
            Started::Chunk(done) => outcome = outcome.and(Fault::catch(done)),
            Started::Copy(mut record) => {
                (record.start, record.end) = (record.start.max(link_free), monitor.epoch.elapsed());
                link_free = record.end;
                monitor.publish(outcome.clone(), |progress| {
                    progress.last_copy = record.copy;
                    progress.events.push(Event::CopyFinished(record));
                });
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Threads(Vec<JoinHandle<()>>);

impl Threads {
    pub fn spawn(
        &mut self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> std::io::Result<()> {
        self.0.push(thread::Builder::new().name(name.to_owned()).spawn(work)?);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::signalled;

    #[test]
    fn after_a_failed_fence_every_wait_ends_with_its_cause() {
        let workers = Workers::<()>::start().unwrap();
        let wait = |fence| workers.wait(FenceId(fence), CopyId::default()).map_err(|it| it.0);
        workers.watch(FenceId(1), signalled(Instant::now()));
        assert_eq!(wait(1), Ok(()));
        workers.watch(FenceId(2), Box::new(|| panic!("the device is lost")));
        workers.watch(FenceId(3), signalled(Instant::now()));
        assert_eq!(wait(3), Err("the device is lost".to_owned()));
        assert_eq!(workers.take_events().len(), 3);
    }
}
