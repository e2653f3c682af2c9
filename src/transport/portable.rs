//! The transport for any backend. A block is only an account: each weight in it is an ordinary
//! tensor, which the backend keeps alive for as long as an op needs it, so no fence is needed.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, StreamId};
use derive_new::new;
use parking_lot::Mutex;

use super::{
    Block, DeviceMemory, Fault, Parcel, Pin, Signal, Transport, TransportKind, arrange, signalled,
};
use crate::storage::{Axes, HostWeight, Layout, Padding};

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

    fn pin(&self, _: &Arc<HostWeight>) -> Result<Option<Pin>, Fault> {
        Ok(None)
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

#[derive(new)]
struct Slot<B: Backend> {
    weight: Arc<HostWeight>,
    /// Holding a reference also keeps ops from working in place.
    #[new(default)]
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
    fn write(self: Arc<Self>, parcels: Vec<Parcel>) -> Result<Signal, Fault> {
        let mut slots = self.slots.lock();
        for Parcel { offset, weight } in parcels {
            let end = offset + weight.layout().device_bytes();
            while let Some((&start, slot)) = slots.range(..end).next_back()
                && start + slot.weight.layout().device_bytes() > offset
            {
                self.overwritten.lock().extend(slots.remove(&start));
            }
            slots.insert(offset, Arc::new(Slot::new(weight)));
        }
        Ok(signalled(()))
    }

    fn tensor(&self, offset: u64, _: &Layout, axes: &Axes) -> FloatTensor<B> {
        drop(std::mem::take(&mut *self.overwritten.lock()));
        let slot = self.slots.lock()[&offset].clone();
        let upload = || B::float_from_data(slot.weight.to_data(), &self.device);
        arrange::<B>(slot.tensor.get_or_init(upload).clone(), axes)
    }
}
