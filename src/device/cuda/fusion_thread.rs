//! Runs a task on Fusion's thread, without making the caller wait for it.
//!
//! Fusion's only way to drain a stream blocks its caller for about half a millisecond, after which
//! Fusion's thread is idle until the caller has queued more ops. But CubeCL runs all the upstream
//! services of a device on one thread, from one queue. So an empty service can put a task there,
//! behind the ops queued so far, and that task drains the stream with no hand-over.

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
