//! The transport for any backend, which uploads with the backend's own `from_data`.

use std::sync::Arc;
use std::time::Instant;

use burn_backend::{Backend, TensorPrimitive};
use burn_offload_core::device::table::Table;
use burn_offload_core::device::{
    Block, Capabilities, Chunk, Device, DeviceMemory, Fault, Signal, Stored, Stream, signalled,
};
use burn_offload_core::storage::{Form, Pages, Pinning};
use burn_offload_core::tensor::Axes;
use bytes::Bytes;
use derive_new::new;

use super::health::Health;
use super::sharing::Sharing;
use super::{arrange, free_pool, stream_id, upload};

#[derive(Clone)]
pub(super) struct Portable<B: Backend> {
    device: B::Device,
    sharing: Arc<Sharing<B>>,
}

impl<B: Backend> Portable<B> {
    pub fn new(device: B::Device) -> Self {
        Self { sharing: Arc::new(Sharing::new(device.clone())), device }
    }
}

impl<B: Backend> Device<TensorPrimitive<B>> for Portable<B> {
    fn capabilities(&self) -> Capabilities {
        Capabilities::PORTABLE
    }

    fn memory(&self) -> Option<DeviceMemory> {
        None
    }

    fn pin(&self, pages: &Pages) {
        pages.pin_with(|_| Pinning::Needless);
    }

    fn allocate(&self, _: u64) -> Result<Arc<dyn Block<TensorPrimitive<B>>>, Fault> {
        Ok(Arc::new(TensorTable::<B>::new(self.clone())))
    }

    fn reclaim(&self) {
        B::memory_cleanup(&self.device);
    }

    fn free_pool(&self, stream: Option<Stream>) -> Result<(), Fault> {
        free_pool::<B>(&self.device, stream)
    }

    fn fence(&self, stream: Stream) -> Result<Signal<Instant>, Fault> {
        let launched = Instant::now();
        self.sharing.fence(stream_id(stream))?;
        Ok(signalled(launched))
    }
}

struct Uploaded<B: Backend> {
    /// Holding a reference also keeps ops from working in place.
    tensor: TensorPrimitive<B>,
    /// The stored bytes, where the tensor shares them, as a plain one does on Flex.
    shared: Option<Bytes>,
}

#[derive(new)]
struct TensorTable<B: Backend> {
    portable: Portable<B>,
    #[new(default)]
    table: Table<Uploaded<B>>,
}

impl<B: Backend> Drop for TensorTable<B> {
    fn drop(&mut self) {
        if let Err(fault) = Fault::catch(|| self.portable.sharing.note_caller()) {
            tracing::warn!(%fault, "could not wait for another thread's ops");
        }
    }
}

impl<B: Backend> Block<TensorPrimitive<B>> for TensorTable<B> {
    fn write(self: Arc<Self>, chunk: Chunk) -> Result<Signal, Fault> {
        Ok(self.table.write(chunk))
    }

    fn tensor(&self, offset: u64, form: &Form, axes: &Axes, _: &Arc<str>) -> TensorPrimitive<B> {
        let Portable { device, sharing } = &self.portable;
        sharing.note_caller().unwrap_or_else(|fault| panic!("{fault}"));
        let (slot, tensor) =
            (self.table.slot(offset), |bytes| upload::<B>(form.to_data(bytes), device));
        if form.codec().is_some() {
            return arrange(tensor(slot.bytes()), axes);
        }
        let uploaded = slot.uploaded(|bytes| {
            let is_shared = form.is_plain() && Health::of::<B>(device).is_flex();
            Uploaded { tensor: tensor(bytes.clone()), shared: is_shared.then_some(bytes) }
        });
        arrange(uploaded.tensor.clone(), axes)
    }

    fn stored(&self, offset: u64, _: usize) -> Option<Stored> {
        let slot = self.table.slot(offset);
        // In this order, since another thread may upload the weight meanwhile.
        let (bytes, uploaded) = (slot.bytes(), slot.get());
        uploaded.map_or(Some(bytes), |it| it.shared.clone()).map(Stored::Host)
    }
}
