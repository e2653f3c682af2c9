//! The transport for any backend. A block is no allocation: each weight in it is an ordinary
//! tensor, which the backend keeps alive for as long as an op on the same stream needs it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use burn_backend::{Backend, TensorPrimitive};
use burn_offload_core::device::{
    Block, Capabilities, Chunk, Device, DeviceMemory, Fault, Signal, Stream, TransportKind,
    signalled,
};
use burn_offload_core::storage::{Form, Pages, Pinning};
use burn_offload_core::tensor::{Axes, Padding};
use bytes::Bytes;
use derive_new::new;
use parking_lot::Mutex;

use super::sharing::Sharing;
use super::{arrange, free_pool, stream_id, upload};

/// Makes a new expansion of a packed weight that is on the device.
pub(super) type Expand<B> = Box<dyn Fn(&Axes, &Arc<str>) -> TensorPrimitive<B> + Send + Sync>;
pub(super) type UploadPacked<B> = Arc<dyn Fn(&[u8], &Form) -> Expand<B> + Send + Sync>;

#[derive(Clone)]
pub(super) struct Portable<B: Backend> {
    device: B::Device,
    /// Without it, packed weights are expanded on the host.
    upload_packed: Option<UploadPacked<B>>,
    sharing: Arc<Sharing<B>>,
}

impl<B: Backend> Portable<B> {
    pub fn new(device: B::Device, upload_packed: Option<UploadPacked<B>>) -> Self {
        Self { sharing: Arc::new(Sharing::new(device.clone())), device, upload_packed }
    }
}

impl<B: Backend> Device<TensorPrimitive<B>> for Portable<B> {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            transport: TransportKind::Portable,
            padding: Padding::None,
            copies_in_place: false,
            may_compute_on_host: true,
            lookup_latency_bytes: 0,
            lookup_slowdown: 1,
        }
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

struct Slot<B: Backend> {
    len: u64,
    /// Given up at the upload, so that a weight read from a file is not held twice.
    bytes: Mutex<Bytes>,
    uploaded: OnceLock<Uploaded<B>>,
}

enum Uploaded<B: Backend> {
    /// Holding a reference also keeps ops from working in place.
    Tensor(TensorPrimitive<B>),
    Packed(Expand<B>),
}

/// Tensors are made and dropped on the threads of ops, since a backend may queue by thread.
#[derive(new)]
struct TensorTable<B: Backend> {
    portable: Portable<B>,
    #[new(default)]
    slots: Mutex<BTreeMap<u64, Arc<Slot<B>>>>,
    #[new(default)]
    overwritten: Mutex<Vec<Arc<Slot<B>>>>,
}

impl<B: Backend> Drop for TensorTable<B> {
    fn drop(&mut self) {
        if let Err(fault) = Fault::catch(|| self.portable.sharing.note_caller()) {
            tracing::warn!(%fault, "could not wait for another thread's ops");
        }
    }
}

impl<B: Backend> Block<TensorPrimitive<B>> for TensorTable<B> {
    fn write(self: Arc<Self>, Chunk { offset, bytes }: Chunk) -> Result<Signal, Fault> {
        let (mut slots, len) = (self.slots.lock(), bytes.len() as u64);
        while let Some((&start, slot)) = slots.range(..offset + len).next_back()
            && start + slot.len > offset
        {
            self.overwritten.lock().extend(slots.remove(&start));
        }
        slots.insert(
            offset,
            Arc::new(Slot { len, bytes: Mutex::new(bytes), uploaded: OnceLock::new() }),
        );
        Ok(signalled(()))
    }

    fn tensor(&self, offset: u64, form: &Form, axes: &Axes, path: &Arc<str>) -> TensorPrimitive<B> {
        let Portable { device, upload_packed, sharing } = &self.portable;
        sharing.note_caller().unwrap_or_else(|fault| panic!("{fault}"));
        drop(std::mem::take(&mut *self.overwritten.lock()));
        let slot = self.slots.lock()[&offset].clone();
        let bytes = || slot.bytes.lock().clone();
        let tensor = || upload::<B>(form.to_data(bytes()), device);
        let uploaded = match (form.codec(), upload_packed) {
            (Some(_), None) => return arrange(tensor(), axes),
            (Some(_), Some(upload)) => {
                slot.uploaded.get_or_init(|| Uploaded::Packed(upload(&bytes(), form)))
            }
            (None, _) => slot.uploaded.get_or_init(|| Uploaded::Tensor(tensor())),
        };
        *slot.bytes.lock() = Bytes::new();
        match uploaded {
            Uploaded::Tensor(tensor) => arrange(tensor.clone(), axes),
            Uploaded::Packed(expand) => expand(axes, path),
        }
    }
}
