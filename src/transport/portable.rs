//! The transport for any backend. A block is only an account: each weight in it is an ordinary
//! tensor, which the backend keeps alive for as long as an op needs it, so no fence is needed.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use burn_backend::{Backend, StreamId, TensorPrimitive};
use bytes::Bytes;
use derive_new::new;
use parking_lot::Mutex;

use super::{
    Block, DeviceMemory, Fault, Parcel, Signal, Transport, TransportKind, arrange, signalled,
    upload,
};
use crate::storage::{Axes, Form, Padding, Pages, Pinning};

/// Makes a new expansion of a packed weight that is on the device.
pub(super) type Expand<B> = Box<dyn Fn(&Axes) -> TensorPrimitive<B> + Send + Sync>;
pub(super) type UploadPacked<B> = Arc<dyn Fn(&[u8], &Form) -> Expand<B> + Send + Sync>;

#[derive(new)]
pub(super) struct Portable<B: Backend> {
    device: B::Device,
    /// Without it, packed weights are expanded on the host.
    upload_packed: Option<UploadPacked<B>>,
}

impl<B: Backend> Transport<B> for Portable<B> {
    fn kind(&self) -> TransportKind {
        TransportKind::Portable
    }

    fn padding(&self) -> Padding {
        Padding::None
    }

    fn copies_in_place(&self) -> bool {
        false
    }

    fn lookup_cost(&self, bytes: u64) -> u64 {
        bytes
    }

    fn memory(&self) -> Option<DeviceMemory> {
        None
    }

    fn pin(&self, pages: &Pages) {
        pages.pin_with(|_| Pinning::Needless);
    }

    fn allocate(&self, _: u64) -> Result<Arc<dyn Block<B>>, Fault> {
        Ok(Arc::new(Account::<B>::new(self.device.clone(), self.upload_packed.clone())))
    }

    fn reclaim(&self) {
        B::memory_cleanup(&self.device);
    }

    fn fence(&self, _: StreamId) -> Result<Signal<Instant>, Fault> {
        Ok(signalled(Instant::now()))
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
struct Account<B: Backend> {
    device: B::Device,
    upload_packed: Option<UploadPacked<B>>,
    #[new(default)]
    slots: Mutex<BTreeMap<u64, Arc<Slot<B>>>>,
    #[new(default)]
    overwritten: Mutex<Vec<Arc<Slot<B>>>>,
}

impl<B: Backend> Block<B> for Account<B> {
    fn write(self: Arc<Self>, Parcel { offset, bytes }: Parcel) -> Result<Signal, Fault> {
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

    fn tensor(&self, offset: u64, form: &Form, axes: &Axes) -> TensorPrimitive<B> {
        drop(std::mem::take(&mut *self.overwritten.lock()));
        let slot = self.slots.lock()[&offset].clone();
        let bytes = || slot.bytes.lock().clone();
        let tensor = || upload::<B>(form.to_data(bytes()), &self.device);
        let uploaded = match (form.codec(), &self.upload_packed) {
            (Some(_), None) => return arrange(tensor(), axes),
            (Some(_), Some(upload)) => {
                slot.uploaded.get_or_init(|| Uploaded::Packed(upload(&bytes(), form)))
            }
            (None, _) => slot.uploaded.get_or_init(|| Uploaded::Tensor(tensor())),
        };
        *slot.bytes.lock() = Bytes::new();
        match uploaded {
            Uploaded::Tensor(tensor) => arrange(tensor.clone(), axes),
            Uploaded::Packed(expand) => expand(axes),
        }
    }
}
