//! Gets a group's bytes ready for the link. Reader threads do what takes time, as soon as a copy
//! is queued and well before its fence has passed.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};

use burn_backend::Backend;
use bytes::Bytes;
use parking_lot::Mutex;

use super::cargo::{Cache, Cargo, Item};
use super::staging::{Slot, Staging};
use super::workers::Threads;
use crate::storage::{Host, Pages, Pinning};
use crate::transport::{Fault, Parcel, Transport};

/// A disk needs several requests at once, however few cores there are.
const FEWEST_READERS: usize = 4;

/// A group's parcels, in the order in which they will be ready.
pub(super) struct Delivery {
    parts: Vec<(u64, Part)>,
    /// Some of the work is done only once, so its time says nothing about later copies.
    pub is_first: bool,
    pub is_from_file: bool,
}

enum Part {
    Ready(Bytes),
    Coming(Receiver<Result<Bytes, Fault>>),
}

impl Delivery {
    /// Waits for each parcel. Offsets count from `start`.
    pub fn parcels(self, start: u64) -> impl Iterator<Item = Result<Parcel, Fault>> {
        self.parts.into_iter().map(move |(offset, part)| {
            let bytes = match part {
                Part::Ready(bytes) => bytes,
                Part::Coming(reply) => {
                    reply.recv().map_err(|_| Fault("a reader has died".to_owned()))??
                }
            };
            Ok(Parcel { offset: start + offset, bytes })
        })
    }
}

enum Work {
    Pin(Arc<Pages>),
    /// Read the weight into RAM, where it stays.
    Cache(Pages),
    /// Read it into memory that lasts as long as its place on the device.
    Whole,
    Piece(Range<usize>),
}

struct Task {
    item: Arc<Item>,
    work: Work,
    reply: SyncSender<Result<Bytes, Fault>>,
}

pub(super) struct Supply {
    host: Arc<Host>,
    pub staging: Arc<Staging>,
    stages: bool,
    tasks: Sender<Task>,
    /// Dropped after the sender, whose closing is what ends the threads.
    _readers: Threads,
}

impl Supply {
    pub fn start<B: Backend>(
        transport: &Arc<dyn Transport<B>>,
        host: &Arc<Host>,
    ) -> io::Result<Self> {
        let mut readers = Threads::default();
        let (tasks, queue) = channel();
        let (queue, staging) = (Arc::new(Mutex::new(queue)), Arc::<Staging>::default());
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..(cores * 3 / 4).clamp(FEWEST_READERS, Host::MOST_READERS) {
            let (transport, queue, staging) = (transport.clone(), queue.clone(), staging.clone());
            let slot_bytes = host.reads.piece_bytes();
            readers.spawn("offload-reader", move || {
                serve(&*transport, &queue, &staging, slot_bytes)
            })?;
        }
        let stages = transport.copies_in_place();
        Ok(Self { host: host.clone(), staging, stages, tasks, _readers: readers })
    }

    /// A group that only goes to a block of its own, and so not `streams`, is not worth pinning.
    pub fn order(&self, cargo: &Cargo, streams: bool) -> Delivery {
        let mut delivery = Delivery { parts: Vec::new(), is_first: false, is_from_file: false };
        for item in &cargo.items {
            let pages = item.pages();
            let work = match pages.as_ref().map(|pages| (pages, pages.pinning())) {
                Some((pages, None)) if streams && self.stages => vec![Work::Pin(pages.clone())],
                Some((_, Some(Pinning::Refused))) => self.pieces(item),
                Some((pages, _)) => {
                    delivery.parts.push((item.offset, Part::Ready(pages.share())));
                    continue;
                }
                None => match self.room_to_cache(item) {
                    Some(pages) => vec![Work::Cache(pages)],
                    None if self.stages => self.pieces(item),
                    None => vec![Work::Whole],
                },
            };
            delivery.is_first |= matches!(work[..], [Work::Pin(_) | Work::Cache(_)]);
            delivery.is_from_file |= pages.is_none();
            for work in work {
                let start = if let Work::Piece(range) = &work { range.start as u64 } else { 0 };
                let (reply, part) = sync_channel(1);
                let task = Task { item: item.clone(), work, reply };
                self.tasks.send(task).expect("the readers outlive their queue");
                delivery.parts.push((item.offset + start, Part::Coming(part)));
            }
        }
        delivery
    }

    fn pieces(&self, item: &Item) -> Vec<Work> {
        let (len, piece) = (item.bytes() as usize, self.host.reads.piece_bytes());
        (0..len).step_by(piece).map(|start| Work::Piece(start..len.min(start + piece))).collect()
    }

    fn room_to_cache(&self, item: &Item) -> Option<Pages> {
        matches!(*item.cache.lock(), Cache::Wanted).then_some(())?;
        Pages::new(item.bytes() as usize, Some(self.host.ledger.reserve(item.bytes())?)).ok()
    }
}

fn serve<B: Backend>(
    transport: &dyn Transport<B>,
    queue: &Mutex<Receiver<Task>>,
    staging: &Arc<Staging>,
    slot_bytes: usize,
) {
    loop {
        // Slots go out in the order of the tasks. Otherwise later pieces could hold them all while
        // the link waits for an earlier one.
        let queue = queue.lock();
        let Ok(Task { item, work, reply }) = queue.recv() else { return };
        let outcome = Fault::catch(|| {
            let slot = matches!(work, Work::Piece(_))
                .then(|| staging.take(slot_bytes, |pages| transport.pin(pages)));
            drop(queue);
            Ok(perform(transport, &item, work, slot)?)
        });
        // The weight may be freed as soon as the copy has ended.
        drop(item);
        let _ = reply.send(outcome);
    }
}

fn perform<B: Backend>(
    transport: &dyn Transport<B>,
    item: &Item,
    work: Work,
    slot: Option<io::Result<Slot>>,
) -> io::Result<Bytes> {
    match work {
        Work::Pin(pages) => {
            transport.pin(&pages);
            Ok(pages.share())
        }
        Work::Cache(mut pages) => {
            item.weight.read_into(0, &mut pages)?;
            transport.pin(&pages);
            let pages = Arc::new(pages);
            if let cache @ Cache::Wanted = &mut *item.cache.lock() {
                *cache = Cache::Held(pages.clone());
            }
            Ok(pages.share())
        }
        Work::Whole => item.weight.bytes(),
        Work::Piece(range) => {
            let mut slot = slot.expect("a piece comes with a slot")?;
            item.weight.read_into(range.start, &mut slot.pages()[..range.len()])?;
            Ok(Bytes::from_owner(slot).slice(..range.len()))
        }
    }
}
