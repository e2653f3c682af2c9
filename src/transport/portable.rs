//! The transport for any backend. A block is only an account: each weight in it is an ordinary
//! tensor, which the backend keeps alive for as long as an op needs it, so no fence is needed.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, StreamId};
use bytes::Bytes;
use derive_new::new;
use parking_lot::Mutex;

use super::{
    Block, DeviceMemory, Fault, Parcel, Signal, Transport, TransportKind, arrange, signalled,
};
use crate::storage::{Axes, Layout, Padding, Pages, Pinning};

#[derive(new)]
pub(super) struct Portable<B: Backend> {
    device: B::Device,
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
        Ok(Arc::new(Account::<B>::new(self.device.clone())))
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
    /// Holding a reference also keeps ops from working in place.
    tensor: OnceLock<FloatTensor<B>>,
}

/// Tensors are made and dropped on the threads of ops, since a backend may queue by thread.
#[derive(new)]
struct Account<B: Backend> {
    device: B::Device,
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
            Arc::new(Slot { len, bytes: Mutex::new(bytes), tensor: OnceLock::new() }),
        );
        Ok(signalled(()))
    }

    fn tensor(&self, offset: u64, layout: &Layout, axes: &Axes) -> FloatTensor<B> {
        drop(std::mem::take(&mut *self.overwritten.lock()));
        let slot = self.slots.lock()[&offset].clone();
        let upload = || {
            let mut bytes = slot.bytes.lock();
            let tensor = B::float_from_data(layout.data_over(bytes.clone()), &self.device);
            *bytes = Bytes::new();
            tensor
        };
        arrange::<B>(slot.tensor.get_or_init(upload).clone(), axes)
    }
}
