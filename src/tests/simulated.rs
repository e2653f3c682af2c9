//! A device for tests, whose memory really is overwritten in place and which is as late as its
//! fences allow. A copy poisons its target at once and lands when it is waited for. Flex computes
//! at once, so each read is repeated when its stream is fenced, and must find the same bytes.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use burn_backend::tensor::FloatTensor;
use burn_backend::{StreamId, TensorPrimitive};
use burn_flex::Flex;
use burn_offload_core::device::{
    Block, Capabilities, Chunk, Device, DeviceMemory, Fault, Signal, Stored, Stream, TransportKind,
    signalled,
};
use burn_offload_core::storage::{Form, Pages, Pinning};
use burn_offload_core::tensor::{Axes, Padding};
use parking_lot::Mutex;

use crate::device::{arrange, upload};

/// As a float of any size, this is not a number.
const POISON: u8 = 0xff;

#[derive(Clone, Debug)]
pub(crate) struct Behaviour {
    pub seed: u64,
    pub kernel_delay: Duration,
    pub copy_delay: Duration,
    pub total_memory: u64,
    /// Counted from 0.
    pub failing_pins: Range<usize>,
    pub pinnable_bytes: Option<u64>,
    pub failing_copy: Option<usize>,
    pub crashes_in: Option<Duty>,
    pub has_release_fence: bool,
    pub has_ready_fence: bool,
}

/// The work of one of the runtime's threads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Duty {
    Pinning,
    StartingCopies,
    WatchingCopies,
    WatchingFences,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self {
            seed: 0,
            kernel_delay: Duration::ZERO,
            copy_delay: Duration::ZERO,
            total_memory: 1 << 30,
            failing_pins: 0..0,
            pinnable_bytes: None,
            failing_copy: None,
            crashes_in: None,
            has_release_fence: true,
            has_ready_fence: true,
        }
    }
}

#[derive(Default)]
pub(crate) struct Usage {
    pub allocated: u64,
    pub peak: u64,
    /// Taken by activations or other processes.
    pub foreign: u64,
    pub copied_bytes: u64,
    pub pinned_bytes: u64,
    pins: usize,
    copies: usize,
    dropped: u64,
    queued_reads: HashMap<u64, Vec<Read>>,
    races: Vec<&'static str>,
}

/// What a kernel expects to find.
struct Read {
    memory: Weak<Mutex<Memory>>,
    place: Range<usize>,
    bytes: Vec<u8>,
}

struct Memory {
    bytes: Vec<u8>,
    /// The tensors that have been made over it. One that is shared still has an alias.
    tensors: Vec<(Range<usize>, FloatTensor<Flex>)>,
}

#[derive(Clone)]
pub(crate) struct Simulated {
    behaviour: Arc<Mutex<Behaviour>>,
    pub usage: Arc<Mutex<Usage>>,
}

impl Simulated {
    pub fn new(behaviour: Behaviour) -> Self {
        Self { behaviour: Arc::new(Mutex::new(behaviour)), usage: Arc::default() }
    }

    /// Runs every kernel that is still queued, and says what has gone wrong so far.
    pub fn races(&self) -> Vec<&'static str> {
        let queues = std::mem::take(&mut self.usage.lock().queued_reads);
        queues.into_values().for_each(|reads| self.run(reads));
        self.usage.lock().races.clone()
    }

    fn run(&self, reads: Vec<Read>) {
        for Read { memory, place, bytes } in reads {
            let race = match memory.upgrade() {
                None => Some("freed under a queued kernel"),
                Some(memory) => {
                    (memory.lock().bytes[place] != bytes).then_some("changed under a queued kernel")
                }
            };
            self.usage.lock().races.extend(race);
        }
    }

    fn perform(&self, duty: Duty) {
        assert!(self.behaviour.lock().crashes_in != Some(duty), "{duty:?} has crashed");
    }

    fn delay(&self, longest: fn(&Behaviour) -> Duration) -> Duration {
        let mut behaviour = self.behaviour.lock();
        behaviour.seed = behaviour.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        longest(&behaviour) * (behaviour.seed >> 60) as u32 / 15
    }
}

impl Device<TensorPrimitive<Flex>> for Simulated {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            transport: TransportKind::Cuda,
            padding: Padding::Pitched(64),
            copies_in_place: true,
            overlaps_copies: true,
            tensors_outlive_leases: false,
            maps_host_memory: false,
            limits_pinning: self.behaviour.lock().pinnable_bytes.is_some(),
            may_compute_on_host: true,
            lookup_latency_bytes: 0,
            lookup_slowdown: 2,
        }
    }

    fn memory(&self) -> Option<DeviceMemory> {
        let total = self.behaviour.lock().total_memory;
        let usage = self.usage.lock();
        Some(DeviceMemory { free: total.saturating_sub(usage.allocated + usage.foreign), total })
    }

    fn pin(&self, pages: &Pages) {
        self.perform(Duty::Pinning);
        pages.pin_with(|bytes| {
            let Behaviour { failing_pins, pinnable_bytes, .. } = self.behaviour.lock().clone();
            let (mut usage, bytes) = (self.usage.lock(), bytes.len() as u64);
            usage.pins += 1;
            let is_over = pinnable_bytes.is_some_and(|most| usage.pinned_bytes + bytes > most);
            if is_over || failing_pins.contains(&(usage.pins - 1)) {
                return Pinning::Refused;
            }
            usage.pinned_bytes += bytes;
            Pinning::Pinned { _guard: Box::new(Pinned { device: self.clone(), bytes }) }
        });
    }

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<TensorPrimitive<Flex>>>, Fault> {
        if self.memory().is_some_and(|memory| memory.free < bytes) {
            return Err(Fault("the device is out of memory".to_owned()));
        }
        let mut usage = self.usage.lock();
        usage.allocated += bytes;
        usage.peak = usage.peak.max(usage.allocated);
        let memory = Memory { bytes: vec![POISON; bytes as usize], tensors: Vec::new() };
        Ok(Arc::new(SimulatedBlock { device: self.clone(), memory: Arc::new(Mutex::new(memory)) }))
    }

    fn reclaim(&self) {
        let mut usage = self.usage.lock();
        usage.allocated -= std::mem::take(&mut usage.dropped);
    }

    /// Flex has no pool.
    fn free_pool(&self, _: Option<Stream>) -> Result<(), Fault> {
        Ok(())
    }

    fn fence(&self, stream: Stream) -> Result<Signal<Instant>, Fault> {
        let launched = Instant::now();
        if !self.behaviour.lock().has_release_fence {
            return Ok(signalled(launched));
        }
        let reads = self.usage.lock().queued_reads.remove(&stream.0).unwrap_or_default();
        let (device, delay) = (self.clone(), self.delay(|it| it.kernel_delay));
        Ok(Box::new(move || {
            thread::sleep(delay);
            device.run(reads);
            device.perform(Duty::WatchingFences);
            Ok(launched)
        }))
    }
}

struct Pinned {
    device: Simulated,
    bytes: u64,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.device.usage.lock().pinned_bytes -= self.bytes;
    }
}

struct SimulatedBlock {
    device: Simulated,
    memory: Arc<Mutex<Memory>>,
}

impl Drop for SimulatedBlock {
    fn drop(&mut self) {
        let bytes = self.memory.lock().bytes.len() as u64;
        self.device.usage.lock().dropped += bytes;
    }
}

impl Block<TensorPrimitive<Flex>> for SimulatedBlock {
    fn write(self: Arc<Self>, chunk: Chunk) -> Result<Signal, Fault> {
        self.device.perform(Duty::StartingCopies);
        let behaviour = self.device.behaviour.lock().clone();
        let (mut memory, mut usage) = (self.memory.lock(), self.device.usage.lock());
        usage.copies += 1;
        if behaviour.failing_copy == Some(usage.copies - 1) {
            return Err(Fault("the link is down".to_owned()));
        }
        memory.tensors.retain(|(_, tensor)| !tensor.is_unique());
        let place = chunk.offset as usize..chunk.offset as usize + chunk.bytes.len();
        if memory.tensors.iter().any(|(it, _)| it.start < place.end && place.start < it.end) {
            usage.races.push("overwritten under a live tensor");
        }
        usage.copied_bytes += place.len() as u64;
        memory.bytes[place.clone()].fill(POISON);
        drop((memory, usage));

        let delay = self.device.delay(|it| it.copy_delay);
        let land = move || {
            thread::sleep(delay);
            self.device.perform(Duty::WatchingCopies);
            self.memory.lock().bytes[place].copy_from_slice(&chunk.bytes);
            Ok(())
        };
        if behaviour.has_ready_fence {
            return Ok(Box::new(land));
        }
        thread::spawn(land);
        Ok(signalled(()))
    }

    fn tensor(&self, offset: u64, form: &Form, axes: &Axes, _: &Arc<str>) -> TensorPrimitive<Flex> {
        let place = offset as usize..offset as usize + form.byte_len();
        let bytes = self.memory.lock().bytes[place.clone()].to_vec();
        let tensor = upload::<Flex>(form.to_data(bytes.clone().into()), &Default::default());
        let alias = match &tensor {
            TensorPrimitive::Float(float) => form.is_plain().then_some(float),
            TensorPrimitive::QFloat(quantized) => Some(quantized.tensor()),
        };
        self.memory.lock().tensors.extend(alias.map(|alias| (place.clone(), alias.clone())));

        self.queue_read(place, bytes);
        arrange::<Flex>(tensor, axes)
    }

    fn stored(&self, offset: u64, len: usize) -> Option<Stored> {
        let place = offset as usize..offset as usize + len;
        let bytes = self.memory.lock().bytes[place.clone()].to_vec();
        self.queue_read(place, bytes.clone());
        Some(Stored::Host(bytes.into()))
    }
}

impl SimulatedBlock {
    fn queue_read(&self, place: Range<usize>, bytes: Vec<u8>) {
        let read = Read { memory: Arc::downgrade(&self.memory), place, bytes };
        let stream = StreamId::current().value;
        self.device.usage.lock().queued_reads.entry(stream).or_default().push(read);
    }
}
