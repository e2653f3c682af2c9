//! CubeCL's server for one device, with Fusion's in front of it if the backend has that.

use std::any::Any;
use std::sync::Arc;
use std::sync::mpsc::RecvError;

use burn_backend::{Backend, Device as _, DeviceHandle, StreamId};
use burn_cubecl::CubeRuntime;
use burn_offload_core::device::{Fault, Stream};
use cubecl::Runtime;
use cubecl::client::ComputeClient;
use cubecl::future::block_on;
use cubecl::server::{ComputeServer, Handle, ServerError};
use cubecl_runtime::storage::ComputeStorage;

use super::leaks::{Leaks, LiesIn};
use super::{BackendKind, FusionThread};
use crate::device::free_pool;
use crate::device::health::panics;

/// CubeCL has a pool for each stream. Blocks get one that no thread is likely to share, so that
/// activations never land in it and cleaning it leaves theirs alone.
pub(in crate::device) const ALLOCATING_STREAM: StreamId = StreamId { value: u64::MAX };

/// The driver's own name for a handle's memory.
pub(super) type Resource<R> =
    <<<R as Runtime>::Server as ComputeServer>::Storage as ComputeStorage>::Resource;

pub(in crate::device) fn server_fault(error: ServerError) -> Fault {
    Fault(format!("CubeCL reports: {error}"))
}

pub(in crate::device) fn lost_fence(_: RecvError) -> Fault {
    Fault("a thread of Burn's failed while making a fence".to_owned())
}

pub(in crate::device) struct CubeServer<R: CubeRuntime> {
    pub client: ComputeClient<R>,
    pub handle: DeviceHandle<R::Server>,
    pub(super) device: R::Device,
    pub(super) kind: BackendKind<R>,
    pub(super) leaks: Leaks<R>,
    /// `None` on the unfused backend.
    fusion_thread: Option<FusionThread<R>>,
}

impl<R: CubeRuntime> CubeServer<R> {
    /// `B` must be one of `R`'s two backends.
    pub fn new<B: Backend>(of_backend: &B::Device, lies_in: LiesIn<R>) -> Arc<Self> {
        let device = BackendKind::<R>::device_of::<B>(of_backend).expect("the caller has checked");
        Arc::new(Self {
            client: R::client(device),
            handle: DeviceHandle::new(device.to_id()),
            device: device.clone(),
            kind: BackendKind::of::<B>(device),
            leaks: Leaks::new(lies_in),
            fusion_thread: FusionThread::of::<B>(of_backend),
        })
    }

    /// Returns at once. `then` runs on CubeCL's thread, behind the ops queued on the stream so far.
    pub fn after_ops(&self, stream: StreamId, then: impl FnOnce(&mut R::Server) + Send + 'static) {
        let handle = self.handle.clone();
        let submit = move || {
            handle.submit(then);
            handle.flush_queue();
        };
        let Some(thread) = &self.fusion_thread else { return stream.executes(submit) };
        stream.executes(|| thread.queue_drained(submit));
        thread.flush();
    }

    /// Memory for a block, and what `describe` makes of its resource. Returns `None` if the device
    /// has no room. No op has the memory yet, so that failure spoils nothing and may be retried.
    pub fn allocate<T: Send + 'static>(
        &self,
        bytes: u64,
        describe: fn(&Resource<R>) -> T,
    ) -> Result<Option<(Handle, T)>, Fault> {
        let client = &self.client;
        let allocate = || {
            let handle = client.memory_persistent_allocation((), |()| client.empty(bytes as usize));
            let resource = client.get_resource(handle.clone().ok()?).ok()?;
            Some((handle.ok()?, describe(resource.resource())))
        };
        let attempt = || ALLOCATING_STREAM.executes(|| panics::expecting(allocate).ok().flatten());
        client.exclusive(attempt).map_err(server_fault)
    }

    pub fn reclaim(&self) {
        self.leaks.drop_leaked_tensors(&self.client, &self.kind);
        // Fusion holds on to a dropped tensor until its queue is drained.
        self.kind.drained(StreamId::current(), || ());
        let reclaimed = ALLOCATING_STREAM.executes(|| {
            self.client.memory_cleanup();
            self.client.flush()?;
            block_on(self.client.sync())
        });
        if let Err(error) = reclaimed {
            tracing::warn!(%error, "could not return memory to the driver");
        }
    }

    pub fn note_panic(&self) {
        self.leaks.note_panic();
    }

    pub fn free_pool<B: Backend>(&self, stream: Option<Stream>) -> Result<(), Fault> {
        let device = (&self.device as &dyn Any).downcast_ref();
        free_pool::<B>(device.expect("it was opened for this backend"), stream)
    }

    pub fn flush(&self) {
        if let BackendKind::Fused(fusion) = &self.kind {
            fusion.flush_queue();
        }
        self.handle.flush_queue();
    }
}
