//! Runs a task on Fusion's thread, without making the caller wait for it.
//!
//! Fusion's `sync`, which launches a stream's queued ops, blocks its caller for about half a
//! millisecond. On Fusion's own thread it is a plain call. Fusion is a CubeCL `DeviceService` of the
//! stage `Upstream`, and all such services of a device share one thread and one queue. So a service
//! of ours, with no state, can put a task on that thread behind the ops queued so far.

use std::sync::Arc;

use burn_backend::{
    DeviceHandle, DeviceId, DeviceService, DeviceServiceStage, ServerUtilitiesHandle,
};

#[derive(Clone)]
pub(super) struct FusionThread(DeviceHandle<Empty>);

impl FusionThread {
    pub fn of(device: DeviceId) -> Self {
        Self(DeviceHandle::new(device))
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
