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

type Kind = BackendKind<CudaRuntime>;

/// By the device's index.
static THREADS: Mutex<BTreeMap<usize, FusionThread>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub(crate) struct FusionThread {
    queue: DeviceHandle<Empty>,
    fusion: Kind,
}

impl FusionThread {
    /// Returns `None` unless `B` is CUDA under Fusion.
    ///
    /// CubeCL starts a service on that thread while it holds a lock which ops there take too. So
    /// the first call must find the thread idle: make it before a thread's first op.
    pub fn of<B: Backend>(device: &B::Device) -> Option<Self> {
        let device = Kind::device_of::<B>(device).filter(|_| Kind::is_fused::<B>())?;
        let start = || {
            let fusion = Kind::of::<B>(device);
            // The plain backend may have queued ops.
            fusion.drained(StreamId::current(), || ());
            Self { queue: DeviceHandle::new(device.to_id()), fusion }
        };
        Some(THREADS.lock().entry(device.index).or_insert_with(start).clone())
    }

    /// `task` runs on this stream, once the ops queued on it so far have reached CubeCL. If it panics,
    /// it is dropped and the thread goes on.
    pub fn queue_drained(&self, task: impl FnOnce() + Send + 'static) {
        let (fusion, stream) = (self.fusion.clone(), StreamId::current());
        self.queue.submit(move |_| fusion.drained(stream, task));
    }

    /// Without it, the thread starts on its queue only when that is full or a read waits.
    pub fn flush(&self) {
        self.queue.flush_queue();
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
