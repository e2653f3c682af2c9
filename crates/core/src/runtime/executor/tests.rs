//! The executor between a real engine and a device that only logs what it is asked.

use std::time::Instant;

use parking_lot::Mutex;

use super::*;
use crate::OffloadConfig;
use crate::device::{Chunk, DeviceMemory, Signal, Stream, TransportKind, signalled};
use crate::engine::{FenceId, GroupId, Streaming};
use crate::grouping::Demand;
use crate::runtime::{GroupContents, ModelContents};
use crate::storage::{Form, Pages, WeightStore};
use crate::tensor::{DType, Padding};

const WEIGHT_BYTES: usize = 512;

#[derive(Clone, Default)]
struct Logging {
    log: Arc<Mutex<Vec<String>>>,
    is_full: bool,
    tensors_outlive_leases: bool,
}

impl Device<()> for Logging {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            transport: TransportKind::Cuda,
            padding: Padding::None,
            copies_in_place: true,
            overlaps_copies: true,
            tensors_outlive_leases: self.tensors_outlive_leases,
            maps_host_memory: false,
            limits_pinning: false,
            may_compute_on_host: false,
            lookup_latency_bytes: 0,
            lookup_slowdown: 1,
        }
    }

    fn memory(&self) -> Option<DeviceMemory> {
        None
    }

    fn pin(&self, _: &Pages) {}

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<()>>, Fault> {
        assert!(!self.is_full, "out of memory");
        self.log.lock().push(format!("allocate {bytes}"));
        Ok(Arc::new(self.clone()))
    }

    fn reclaim(&self) {
        self.log.lock().push("reclaim".to_owned());
    }

    fn free_pool(&self, _: Option<Stream>) -> Result<(), Fault> {
        Ok(())
    }

    fn fence(&self, _: Stream) -> Result<Signal<Instant>, Fault> {
        Ok(signalled(Instant::now()))
    }
}

impl Block<()> for Logging {
    fn write(self: Arc<Self>, chunk: Chunk) -> Result<Signal, Fault> {
        self.log.lock().push(format!("write {}", chunk.bytes.len()));
        Ok(signalled(()))
    }

    fn tensor(&self, _: u64, _: &Form, _: &Axes, _: &Arc<str>) {}
}

/// One weight, under a budget that holds it.
struct Setting {
    executor: Executor<()>,
    engine: Engine,
    registry: Registry,
    group: GroupId,
}

impl Setting {
    fn on(device: &Logging) -> Self {
        let host = Host::new(&OffloadConfig::new(), Default::default()).unwrap();
        let mut store = WeightStore::new(host.clone(), Padding::None, 0);
        let weight = store.store("w", [WEIGHT_BYTES].into(), DType::U8, &[1; WEIGHT_BYTES]);
        let weights = vec![("w".to_owned(), Arc::new(weight.unwrap()))];
        let demand = Demand::whole(WEIGHT_BYTES as u64);
        let group = GroupContents { name: "w".to_owned(), weights, demand, divisible: None };
        let model = ModelContents {
            name: "model".to_owned(),
            groups: vec![group],
            kept_data_bytes: 0,
            kept_bytes: 0,
            float: DType::F32,
            has_native_storage: true,
            unused_tensors: Vec::new(),
        };
        let mut engine = Engine::new(WEIGHT_BYTES as u64, Streaming::Overlapped);
        let mut registry = Registry::default();
        let group = registry.add(&model, None, &mut engine).unwrap().1[0].0;
        let workers = Arc::new(Workers::start().unwrap());
        let executor = Executor::start(Arc::new(device.clone()), workers, host).unwrap();
        Self { executor, engine, registry, group }
    }

    fn execute(&mut self) -> Result<(), Fault> {
        self.executor.execute(&mut self.engine, &mut self.registry, &mut Stats::new(false), 0)
    }

    /// Leases the weight, waits for its copy, and releases it.
    fn run_an_op(&mut self) -> Result<(), Fault> {
        let (stream, groups, now) = (Stream(0), [self.group], Duration::ZERO);
        self.engine.announce(stream, &groups, now);
        let grant = self.engine.grant(stream, &groups, now, false).unwrap();
        let outcome = self.execute();
        self.executor.workers.wait(FenceId::default(), grant.ready_after).unwrap();
        self.engine.release(stream, &groups, now, now);
        outcome
    }
}

#[test]
fn a_block_is_allocated_filled_and_handed_back() {
    let device = Logging::default();
    let mut setting = Setting::on(&device);
    setting.run_an_op().unwrap();
    assert_eq!(setting.executor.block_bytes(), 512);
    setting.engine.evict_all();
    setting.execute().unwrap();
    assert_eq!(setting.executor.block_bytes(), 0);
    assert_eq!(*device.log.lock(), ["allocate 512", "write 512", "reclaim"]);
}

#[test]
fn a_failed_allocation_is_reported_and_its_copy_ends_without_a_write() {
    let device = Logging { is_full: true, ..Logging::default() };
    let mut setting = Setting::on(&device);
    assert_eq!(setting.run_an_op().unwrap_err().0, "out of memory");
    assert_eq!(setting.executor.block_bytes(), 0);
    assert_eq!(*device.log.lock(), [""; 0]);
}

#[test]
fn a_freed_block_is_reused_unless_the_program_may_still_read_it() {
    let log = |tensors_outlive_leases| {
        let device = Logging { tensors_outlive_leases, ..Logging::default() };
        let mut setting = Setting::on(&device);
        setting.run_an_op().unwrap();
        let block = *setting.executor.blocks.keys().next().unwrap();
        setting.executor.cache_tensor(block, 0, &Axes::default(), &());
        setting.engine.evict_all();
        setting.run_an_op().unwrap();
        device.log.lock()[2..].to_vec()
    };
    assert_eq!(log(false), ["write 512"]);
    assert_eq!(log(true), ["reclaim", "allocate 512", "write 512"]);
}
