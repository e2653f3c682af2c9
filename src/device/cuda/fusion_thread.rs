//! Runs a task on Fusion's thread, without making the caller wait for it.
//!
//! Fusion's `sync`, which launches a stream's queued ops, blocks its caller for about half a
//! millisecond. On Fusion's own thread it is a plain call. Fusion is a CubeCL `DeviceService` of
//! the stage `Upstream`, and all such services of a device share one thread and one queue. So a
//! service of ours, with no state, can put a task on that thread behind the ops queued so far.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn_backend::{
    Backend, Device as _, DeviceHandle, DeviceId, DeviceService, DeviceServiceStage,
    ServerUtilitiesHandle, StreamId,
};
use cubecl::cuda::CudaRuntime;
use parking_lot::Mutex;

use crate::device::cube::BackendKind;

/// By the device's index.
static THREADS: Mutex<BTreeMap<usize, FusionThread>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub(super) struct FusionThread(DeviceHandle<Empty>);

impl FusionThread {
    /// Returns `None` unless `B` is CUDA under Fusion.
    ///
    /// CubeCL starts a service on that thread while it holds a lock which ops there take too. So
    /// the first call must find the thread idle: make it before a thread's first op.
    pub fn of<B: Backend>(device: &B::Device) -> Option<Self> {
        type Kind = BackendKind<CudaRuntime>;
        let device = Kind::device_of::<B>(device).filter(|_| Kind::is_fused::<B>())?;
        let start = || {
            // The plain backend may have queued ops.
            Kind::of::<B>(device).drained(StreamId::current(), || ());
            Self(DeviceHandle::new(device.to_id()))
        };
        Some(THREADS.lock().entry(device.index).or_insert_with(start).clone())
    }

    /// If `task` panics, it is dropped and the thread goes on.
    pub fn run(&self, task: impl FnOnce() + Send + 'static) {
        self.0.submit(|_| task());
        self.0.flush_queue();
    }
}

struct Empty;

impl DeviceService for Empty {
    fn init(_: DeviceId) -> Self {
        Self
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        Arc::new(())
    }

    fn stage() -> DeviceServiceStage {
        DeviceServiceStage::Upstream
    }
}
