//! Runs a task on Fusion's thread, without making the caller wait for it.
//!
//! Fusion's `sync`, which launches a stream's queued ops, blocks its caller for about half a
//! millisecond. On Fusion's own thread it is a plain call. Fusion is a CubeCL `DeviceService` of
//! the stage `Upstream`, and all such services of a device share one thread and one queue. So a
//! service of ours, with no state, can put a task on that thread behind the ops queued so far.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::sync::Arc;

use burn_backend::{
    Backend, Device as _, DeviceHandle, DeviceId, DeviceService, DeviceServiceStage,
    ServerUtilitiesHandle, StreamId,
};
use burn_cubecl::CubeRuntime;
use parking_lot::Mutex;

use super::BackendKind;

/// By the runtime and the device.
static THREADS: Mutex<BTreeMap<(TypeId, DeviceId), Box<dyn Any + Send>>> =
    Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub(crate) struct FusionThread<R: CubeRuntime> {
    queue: DeviceHandle<Empty>,
    fusion: BackendKind<R>,
}

impl<R: CubeRuntime> FusionThread<R> {
    /// Returns `None` unless `B` is `R` under Fusion.
    ///
    /// CubeCL starts a service on that thread while it holds a lock which ops there take too. So
    /// the first call must find the thread idle: make it before a thread's first op.
    pub fn of<B: Backend>(device: &B::Device) -> Option<Self> {
        BackendKind::<R>::is_fused::<B>().then_some(())?;
        let device = BackendKind::<R>::device_of::<B>(device)?;
        let start = || -> Box<dyn Any + Send> {
            let fusion = BackendKind::<R>::of::<B>(device);
            // The plain backend may have queued ops.
            fusion.drained(StreamId::current(), || ());
            Box::new(Self { queue: DeviceHandle::new(device.to_id()), fusion })
        };
        let key = (TypeId::of::<R>(), device.to_id());
        THREADS.lock().entry(key).or_insert_with(start).downcast_ref().cloned()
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
