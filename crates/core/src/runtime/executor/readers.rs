//! Gets a group's bytes ready for the link. Reader threads do what takes time, as soon as a copy
//! is queued and well before its fence has passed.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};

use bytes::Bytes;
use parking_lot::Mutex;

use super::staging::{Slot, Staging};
use super::workers::Threads;
use crate::device::{Chunk, Device, Fault, Tensor};
use crate::runtime::registry::{HostGroup, Member};
use crate::storage::{Host, Pages, Pinning};

/// A disk needs several requests at once, however few cores there are.
const MIN_READERS: usize = 4;

/// A group's chunks, in the order in which they will be ready.
pub(super) struct PendingChunks {
    parts: Vec<(u64, Part)>,
    /// Whether this copy includes work that is done only once, such as pinning. Its time then says
    /// nothing about later copies.
    pub is_first: bool,
    pub is_from_file: bool,
}

enum Part {
    Ready(Bytes),
    Coming(Receiver<Result<Bytes, Fault>>),
}

impl PendingChunks {
    /// Waits for each chunk. Offsets count from `start`.
    pub fn wait(self, start: u64) -> impl Iterator<Item = Result<Chunk, Fault>> {
        self.parts.into_iter().map(move |(offset, part)| {
            let bytes = match part {
                Part::Ready(bytes) => bytes,
                Part::Coming(reply) => {
                    reply.recv().map_err(|_| Fault("a reader has died".to_owned()))??
                }
            };
            Ok(Chunk { offset: start + offset, bytes })
        })
    }
}

enum Work {
    /// Pin the pages that these bytes lie in.
    Pin(Arc<Pages>, Bytes),
    /// Read the weight into RAM, where it stays.
    Cache(Pages),
    /// Read it into memory that lasts as long as its place on the device.
    Whole,
    Piece(Range<usize>),
}

struct Task {
    member: Arc<Member>,
    work: Work,
    reply: SyncSender<Result<Bytes, Fault>>,
}

pub(super) struct Readers {
    host: Arc<Host>,
    staging: Arc<Staging>,
    stages: bool,
    tasks: Sender<Task>,
    /// Dropped after the sender, whose closing is what ends the threads.
    _threads: Threads,
}

impl Readers {
    pub fn start<T: Tensor>(device: &Arc<dyn Device<T>>, host: &Arc<Host>) -> io::Result<Self> {
        let mut readers = Threads::default();
        let (tasks, queue) = channel();
        let (queue, staging) = (Arc::new(Mutex::new(queue)), Arc::<Staging>::default());
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..(cores * 3 / 4).clamp(MIN_READERS, Host::MAX_READERS) {
            let (device, queue, staging) = (device.clone(), queue.clone(), staging.clone());
            let host = host.clone();
            readers.spawn("offload-reader", move || serve(&*device, &queue, &staging, &host))?;
        }
        if device.capabilities().limits_pinning {
            staging.fill(host, |pages| device.pin(pages))?;
        }
        let stages = device.capabilities().copies_in_place;
        Ok(Self { host: host.clone(), staging, stages, tasks, _threads: readers })
    }

    pub fn staging(&self) -> &Staging {
        &self.staging
    }

    /// Starts reading a group. Unless it `streams`, it is copied only once, and is not worth
    /// pinning.
    pub fn request(&self, group: &HostGroup, streams: bool) -> PendingChunks {
        let mut pending = PendingChunks { parts: Vec::new(), is_first: false, is_from_file: false };
        for member in group.members() {
            // Only a device that copies in place takes a weight in several chunks.
            let in_memory = member.in_memory().filter(|(pages, chunks)| match self.stages {
                true => !matches!(pages.pinning(), Some(Pinning::Refused)),
                false => chunks[0].1.len() as u64 == member.bytes(),
            });
            let Some((pages, chunks)) = in_memory else {
                pending.is_from_file |= member.weight().is_in_file() && member.pages().is_none();
                match self.room_to_cache(member) {
                    Some(pages) => self.ask(&mut pending, member, 0, Work::Cache(pages)),
                    None if self.stages => self.ask_for_pieces(&mut pending, member),
                    None => self.ask(&mut pending, member, 0, Work::Whole),
                }
                continue;
            };
            let mut unpinned =
                (streams && self.stages && pages.pinning().is_none()).then_some(pages);
            for (start, bytes) in chunks {
                match unpinned.take() {
                    Some(pages) => self.ask(&mut pending, member, start, Work::Pin(pages, bytes)),
                    None => {
                        pending.parts.push((member.offset() + start as u64, Part::Ready(bytes)))
                    }
                }
            }
        }
        pending
    }

    /// `work` gives the weight's bytes from `start` on.
    fn ask(&self, pending: &mut PendingChunks, member: &Arc<Member>, start: usize, work: Work) {
        pending.is_first |= matches!(work, Work::Pin(..) | Work::Cache(_));
        let (reply, part) = sync_channel(1);
        let task = Task { member: member.clone(), work, reply };
        self.tasks.send(task).expect("the readers outlive their queue");
        pending.parts.push((member.offset() + start as u64, Part::Coming(part)));
    }

    fn ask_for_pieces(&self, pending: &mut PendingChunks, member: &Arc<Member>) {
        let (len, piece) = (member.bytes() as usize, self.host.reads.piece_bytes());
        for start in (0..len).step_by(piece) {
            self.ask(pending, member, start, Work::Piece(start..len.min(start + piece)));
        }
    }

    fn room_to_cache(&self, member: &Member) -> Option<Pages> {
        member.wants_cache().then_some(())?;
        Pages::new(member.bytes() as usize, Some(self.host.quota.reserve(member.bytes())?)).ok()
    }
}

fn serve<T: Tensor>(
    device: &dyn Device<T>,
    queue: &Mutex<Receiver<Task>>,
    staging: &Arc<Staging>,
    host: &Host,
) {
    loop {
        // Slots go out in the order of the tasks. Otherwise later pieces could hold them all while
        // the link waits for an earlier one.
        let queue = queue.lock();
        let Ok(Task { member, work, reply }) = queue.recv() else { return };
        let outcome = Fault::catch(|| {
            let slot = matches!(work, Work::Piece(_))
                .then(|| staging.take(host, |pages| device.pin(pages)));
            drop(queue);
            Ok(perform(device, host, &member, work, slot)?)
        });
        // The weight may be freed as soon as the copy has ended.
        drop(member);
        let _ = reply.send(outcome);
    }
}

fn perform<T: Tensor>(
    device: &dyn Device<T>,
    host: &Host,
    member: &Member,
    work: Work,
    slot: Option<io::Result<Slot>>,
) -> io::Result<Bytes> {
    match work {
        Work::Pin(pages, bytes) => {
            device.pin(&pages);
            Ok(bytes)
        }
        Work::Cache(pages) => {
            let mut pages = host.exchange(pages);
            member.weight().read_all_into(&mut pages)?;
            device.pin(&pages);
            let pages = Arc::new(pages);
            member.offer_cache(&pages);
            Ok(pages.share())
        }
        Work::Whole => member.weight().bytes(),
        Work::Piece(range) => {
            let mut slot = slot.expect("a piece comes with a slot")?;
            member.weight().read_into(range.start, &mut slot.pages()[..range.len()])?;
            Ok(Bytes::from_owner(slot).slice(..range.len()))
        }
    }
}
