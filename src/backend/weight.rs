//! An offloaded weight, which all handles to it share.

use std::io;
use std::sync::{Arc, OnceLock};

use burn_backend::{Backend, DType, TensorData, TensorPrimitive};
use burn_offload_core::storage::{HostWeight, WeightStore};
use burn_offload_core::tensor::Axes;
use burn_offload_kernels::bank::BankSlot;
use parking_lot::Mutex;

use super::lease::without_stealing;
use super::slices::Slices;
use super::tiles::Tiles;
use crate::Error;
use crate::convert::{ToBurn, ToCore};
use crate::device::{arrange, upload};
use crate::runtime::Registration;

pub(crate) struct Weight<B: Backend> {
    host: Arc<HostWeight>,
    /// Burn asks for a quantized tensor's scheme by reference.
    dtype: DType,
    device: B::Device,
    registration: OnceLock<Registration<B>>,
    /// A tensor that is loaded but joins no model, such as a plain field, becomes an ordinary
    /// resident one when it is first used.
    unregistered_copy: Mutex<Option<TensorPrimitive<B>>>,
    pub(super) slices: Slices<B>,
    pub(super) tiles: Tiles<B>,
    pub(super) bank: BankSlot<burn_backend::TensorPrimitive<B>>,
}

impl<B: Backend> Weight<B> {
    pub fn new(host: impl Into<Arc<HostWeight>>, device: &B::Device) -> Self {
        let (host, device) = (host.into(), device.clone());
        let dtype = host.layout().dtype.to_burn();
        Self {
            host,
            dtype,
            device,
            registration: OnceLock::new(),
            unregistered_copy: Mutex::new(None),
            slices: Slices::default(),
            tiles: Tiles::default(),
            bank: BankSlot::default(),
        }
    }

    /// For a slice or a tile that the runtime has made.
    pub(super) fn registered(registration: Registration<B>, device: &B::Device) -> Arc<Self> {
        let weight = Self::new(registration.host().clone(), device);
        weight.register(registration);
        Arc::new(weight)
    }

    /// Copies `data` into `store`. An error calls it `name`.
    pub fn store(
        store: &mut WeightStore,
        name: &str,
        data: &TensorData,
        device: &B::Device,
    ) -> Result<Arc<Self>, Error> {
        let host = store.store(name, data.shape.to_core(), data.dtype.to_core(), &data.bytes)?;
        Ok(Arc::new(Self::new(host, device)))
    }

    pub fn host(&self) -> &Arc<HostWeight> {
        &self.host
    }

    pub fn dtype(&self) -> &DType {
        &self.dtype
    }

    pub fn device(&self) -> &B::Device {
        &self.device
    }

    pub fn registration(&self) -> Option<&Registration<B>> {
        self.registration.get()
    }

    /// The first registration wins. Clones of a model share weights, and each can use the other's.
    pub fn register(&self, registration: Registration<B>) {
        let _ = self.registration.set(registration);
        *self.unregistered_copy.lock() = None;
    }

    pub fn path(&self) -> &str {
        self.registration().map_or("a loaded tensor", |it| it.path())
    }

    /// An ordinary tensor with the weight's values, as stored.
    pub fn upload(&self, device: &B::Device) -> io::Result<TensorPrimitive<B>> {
        Ok(upload(self.host.to_data()?, device))
    }

    /// For an op that the runtime cannot serve: the weight is not registered, or has been moved.
    pub fn upload_for_op(&self, device: &B::Device, axes: &Axes) -> TensorPrimitive<B> {
        let upload = || {
            // Unpacking uses rayon, and a stolen op on this weight would wait for its lock.
            let uploaded = without_stealing(|| self.upload(device));
            uploaded.unwrap_or_else(|error| {
                panic!("could not bring `{}` onto the device: {error}", self.path())
            })
        };
        let stored = match self.registration() {
            None if *device == self.device => {
                self.unregistered_copy.lock().get_or_insert_with(upload).clone()
            }
            registration => {
                registration.inspect(|it| it.count_temporary_copy());
                upload()
            }
        };
        arrange::<B>(stored, axes)
    }
}
