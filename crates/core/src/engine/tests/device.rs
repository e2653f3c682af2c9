//! A device with a compute queue for each stream and one copy queue. Every queue is first in,
//! first out, so each item's time is known when it is queued. The accesses are noted, and then
//! played over memory in the order of their times.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use crate::engine::{Action, BlockId, CopyId, Engine, FenceId, GroupId, Location, Stream};

/// Group sizes are multiples of this, and memory is checked in cells of it.
pub const MIB: u64 = 1 << 20;
/// In bytes a second: a MiB takes 100 µs.
pub const LINK_SPEED: f64 = MIB as f64 * 1e4;
/// Like Fusion, a stream holds back this many ops unless something sends them off.
const OPS_HELD_BACK: usize = 3;
const SIGNAL_LATENCY: Duration = Duration::from_micros(10);

/// The longest random delays before a kernel and before a copy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Schedule {
    pub seed: u64,
    pub kernel_delay: Duration,
    pub copy_delay: Duration,
}

impl Schedule {
    fn delay(&mut self, longest: Duration) -> Duration {
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        longest.mul_f64((self.seed >> 40) as f64 / (1 << 24) as f64)
    }
}

pub struct Kernel {
    pub reads: Vec<(GroupId, Location)>,
    pub takes: Duration,
}

#[derive(Default)]
struct ComputeQueue {
    held_back: Vec<Kernel>,
    idle_from: Duration,
}

/// Of accesses at one instant, those that end something come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Access {
    ReadEnds,
    WriteEnds,
    ReadBegins,
    WriteBegins,
}

#[derive(Default)]
pub struct Device {
    pub schedule: Schedule,
    /// From sending ops off to their arrival on the device.
    pub launch_latency: Duration,
    /// What a group's first copy spends on pinning. No op is launched meanwhile.
    pub pinning: Duration,
    /// In bytes a second, if it is not [`LINK_SPEED`].
    pub link_speed: Option<f64>,
    pub ignores_release_fence: bool,
    pub sizes: HashMap<GroupId, u64>,
    pub allocated: u64,
    pub peak: u64,
    pub allocations: u64,
    pub copied_bytes: u64,
    queues: BTreeMap<Stream, ComputeQueue>,
    /// When each passes or ends, by id from 1.
    fences: Vec<Duration>,
    copies: Vec<Duration>,
    unreported_fences: VecDeque<(FenceId, Duration)>,
    /// The time of a copy that pinned is absent.
    unreported_copies: VecDeque<(CopyId, u64, Option<Duration>)>,
    pinned: HashMap<GroupId, Range<Duration>>,
    /// Each block's size, and when it was freed.
    blocks: HashMap<BlockId, (u64, Option<Duration>)>,
    accesses: Vec<(Duration, Access, GroupId, BlockId, Range<usize>)>,
}

impl Device {
    /// Returns when the host can go on, since a free makes it wait.
    pub fn carry_out(&mut self, action: Action, now: Duration) -> Duration {
        match action {
            Action::Allocate { block, bytes } => {
                self.blocks.insert(block, (bytes, None));
                self.allocated += bytes;
                self.peak = self.peak.max(self.allocated);
                self.allocations += 1;
            }
            Action::Fence { stream, fence } => {
                let passes = self.drain(stream, now) + SIGNAL_LATENCY;
                self.fences.push(passes.max(self.fences.last().copied().unwrap_or_default()));
                self.unreported_fences.push_back((fence, now + self.launch_latency));
            }
            Action::Fill { copy, group, location, after } => {
                let link_free = self.copies.last().copied().unwrap_or_default();
                let mut begins = now.max(link_free).max(self.passes(after));
                let pins = !self.pinning.is_zero() && !self.pinned.contains_key(&group);
                if pins {
                    self.pinned.insert(group, begins..begins + self.pinning);
                    begins += self.pinning;
                }
                let bytes = self.sizes[&group];
                let takes =
                    Duration::from_secs_f64(bytes as f64 / self.link_speed.unwrap_or(LINK_SPEED))
                        + self.schedule.delay(self.schedule.copy_delay);
                self.note(begins, Access::WriteBegins, group, location);
                self.note(begins + takes, Access::WriteEnds, group, location);
                self.copies.push(begins + takes);
                self.unreported_copies.push_back((copy, bytes, (!pins).then_some(takes)));
                self.copied_bytes += bytes;
            }
            Action::Free { block, after, last_copy } => {
                let freed = now.max(self.passes(after)).max(self.ends(last_copy));
                let (bytes, freed_at) = self.blocks.get_mut(&block).expect("it was allocated");
                assert!(freed_at.replace(freed).is_none(), "{block:?} is freed twice");
                self.allocated -= *bytes;
                return freed;
            }
        }
        now
    }

    pub fn fence_count(&self) -> usize {
        self.fences.len()
    }

    pub fn launch(&mut self, stream: Stream, kernel: Kernel, now: Duration) {
        let held_back = &mut self.queues.entry(stream).or_default().held_back;
        held_back.push(kernel);
        if held_back.len() > OPS_HELD_BACK {
            self.drain(stream, now);
        }
    }

    /// Sends off the stream's ops, and returns when they will have run.
    pub fn drain(&mut self, stream: Stream, now: Duration) -> Duration {
        let queue = self.queues.remove(&stream).unwrap_or_default();
        let mut idle_from = queue.idle_from.max(now + self.launch_latency);
        for Kernel { reads, takes } in queue.held_back {
            let pinning = self.pinned.values().find(|during| during.contains(&idle_from));
            idle_from = pinning.map_or(idle_from, |during| during.end);
            let begins = idle_from + self.schedule.delay(self.schedule.kernel_delay);
            idle_from = begins + takes;
            for (group, location) in reads {
                self.note(begins, Access::ReadBegins, group, location);
                self.note(idle_from, Access::ReadEnds, group, location);
            }
        }
        self.queues.insert(stream, ComputeQueue { held_back: Vec::new(), idle_from });
        idle_from
    }

    pub fn ends(&self, copy: CopyId) -> Duration {
        copy.0.checked_sub(1).map_or(Duration::ZERO, |index| self.copies[index as usize])
    }

    /// Tells the engine of all that has finished by `now`.
    pub fn report(&mut self, engine: &mut Engine, now: Duration) {
        if let Some(&(copy, ..)) = self.unreported_copies.iter().rfind(|it| it.2.is_none()) {
            engine.expect_pinning(copy);
        }
        while let Some(&(fence, launched)) = self.unreported_fences.front()
            && self.fences[fence.0 as usize - 1] <= now
        {
            engine.fence_passed(fence, launched, self.fences[fence.0 as usize - 1]);
            self.unreported_fences.pop_front();
        }
        while let Some(&(copy, bytes, took)) = self.unreported_copies.front()
            && self.ends(copy) <= now
        {
            engine.copy_finished(copy, bytes, took);
            self.unreported_copies.pop_front();
        }
    }

    /// Fails if a kernel ever saw anything but its own group. Memory is poisoned while it is
    /// fresh, being written or freed.
    pub fn audit(&mut self) -> Result<(), String> {
        let poisoned = |(&block, &(bytes, _)): (&BlockId, &(u64, _))| {
            (block, vec![None; (bytes / MIB) as usize])
        };
        let mut memory: HashMap<_, _> = self.blocks.iter().map(poisoned).collect();
        self.accesses.sort_by_key(|&(time, access, ..)| (time, access));
        for (time, access, group, block, cells) in self.accesses.iter().cloned() {
            if self.blocks[&block].1.is_some_and(|freed| freed < time) {
                return Err(format!("{access:?} of {group:?} at {time:?} is in freed memory"));
            }
            let cells = &mut memory.get_mut(&block).expect("it was allocated")[cells];
            match access {
                Access::WriteBegins => cells.fill(None),
                Access::WriteEnds => cells.fill(Some(group)),
                _ if cells.iter().all(|&cell| cell == Some(group)) => {}
                _ => return Err(format!("{access:?} of {group:?} at {time:?} finds {cells:?}")),
            }
        }
        Ok(())
    }

    fn passes(&self, fence: FenceId) -> Duration {
        let index = fence.0.checked_sub(1).filter(|_| !self.ignores_release_fence);
        index.map_or(Duration::ZERO, |index| self.fences[index as usize])
    }

    fn note(&mut self, time: Duration, access: Access, group: GroupId, location: Location) {
        let cell = |offset| (offset / MIB) as usize;
        let cells = cell(location.offset)..cell(location.offset + self.sizes[&group]);
        self.accesses.push((time, access, group, location.block, cells));
    }
}
