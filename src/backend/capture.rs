//! A scope in which `from_data` makes handles, not device tensors.
//!
//! Every store and recorder ends in `from_data`, so within it any of them loads to the host. It
//! must not panic there, as Burn's `ModuleSnapshot::apply` is not unwind-safe.

use std::any::Any;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn_backend::{Backend, Shape, TensorData};
use burn_offload_core::storage::WeightStore;
use burn_offload_core::tensor::Axes;

use super::{Lazy, OffloadQuantizedTensor, OffloadTensor};
use crate::Error;
use crate::backend::Weight;
use crate::convert::ToCore;
use crate::device::health;

/// Is told how many more elements have been loaded.
pub(crate) type OnProgress = Box<dyn FnMut(u64)>;

thread_local! {
    static CAPTURE: RefCell<Option<Capture>> = const { RefCell::new(None) };
}

pub(crate) struct Capture {
    store: WeightStore,
    on_progress: OnProgress,
    error: Option<Error>,
    /// A panic of the callback, held back until the loader has returned.
    panic: Option<Box<dyn Any + Send>>,
}

/// Puts the enclosing scope back, also when the loader panics.
struct Outer(Option<Capture>);

impl Drop for Outer {
    fn drop(&mut self) {
        CAPTURE.set(self.0.take());
    }
}

impl Capture {
    pub fn run<T>(
        store: WeightStore,
        on_progress: OnProgress,
        load: impl FnOnce() -> T,
    ) -> Result<T, Error> {
        let _outer =
            Outer(CAPTURE.replace(Some(Self { store, on_progress, error: None, panic: None })));
        let loaded = load();
        let capture = CAPTURE.take().expect("the scope lasts until here");
        if let Some(panic) = capture.panic {
            resume_unwind(panic);
        }
        capture.error.map_or(Ok(loaded), Err)
    }

    /// Returns `None` once the load has failed.
    fn store<B: Backend>(&mut self, data: &TensorData, device: &B::Device) -> Option<Lazy<B>> {
        let elements = data.num_elements() as u64;
        if self.panic.is_none() {
            self.panic = catch_unwind(AssertUnwindSafe(|| (self.on_progress)(elements))).err();
        }
        let name = format!("a tensor of shape {}", data.shape);
        let store = || Weight::store(&mut self.store, &name, data, device);
        let stored = self.error.take().map_or_else(store, Err);
        let weight = stored.map_err(|error| self.error = Some(error)).ok()?;
        Some(Lazy::new(weight, Axes::default()))
    }
}

pub(super) fn from_data<B: Backend>(data: TensorData, device: &B::Device) -> OffloadTensor<B> {
    health::watch::<B>(device);
    // Taken out meanwhile, so that a callback which makes tensors gets ordinary ones.
    let mut scope = Outer(CAPTURE.take());
    let Some(capture) = scope.0.as_mut().filter(|_| data.num_elements() > 0) else {
        return OffloadTensor::from_inner(B::float_from_data(data, device));
    };
    capture.store(&data, device).map(OffloadTensor::lazy).unwrap_or_else(|| {
        // A failed load only needs something of the right shape to finish.
        let one = Shape::from(vec![1; data.shape.num_dims()]);
        let zero = B::float_zeros(one, device, data.dtype.into());
        OffloadTensor::from_inner(B::float_expand(zero, data.shape))
    })
}

pub(super) fn q_from_data<B: Backend>(
    data: TensorData,
    device: &B::Device,
) -> OffloadQuantizedTensor<B> {
    health::watch::<B>(device);
    let mut scope = Outer(CAPTURE.take());
    let Some(capture) = scope.0.as_mut().filter(|it| is_storable_quantization(&it.store, &data))
    else {
        return OffloadQuantizedTensor::from_inner(B::q_from_data(data, device));
    };
    let stored = capture.store(&data, device).map(OffloadQuantizedTensor::lazy);
    stored.unwrap_or_else(|| OffloadQuantizedTensor::from_inner(B::q_from_data(data, device)))
}

pub(crate) fn is_storable_quantization(store: &WeightStore, data: &TensorData) -> bool {
    store.understands(data.shape.to_core(), data.dtype.to_core(), data.bytes.len())
}
