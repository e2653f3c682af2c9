//! The portable transport. Its weights are ordinary tensors, so one that the program still holds
//! stays intact when its place in the budget goes to another.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn_offload_core::device::table::Table;
use burn_offload_core::device::{
    Block, Capabilities, Chunk, Device, DeviceMemory, Fault, Signal, Stream, signalled,
};
use burn_offload_core::storage::{Form, Pages, Pinning};
use burn_offload_core::tensor::Axes;

use crate::convert::into_data;

#[derive(Clone)]
pub(crate) struct Portable {
    pub device: burn::tensor::Device,
    /// Weights that were still held when they were evicted.
    pub outlived: Arc<AtomicU64>,
}

impl Device<DispatchTensor> for Portable {
    fn capabilities(&self) -> Capabilities {
        Capabilities::PORTABLE
    }

    fn memory(&self) -> Option<DeviceMemory> {
        None
    }

    fn pin(&self, pages: &Pages) {
        pages.pin_with(|_| Pinning::Needless);
    }

    fn allocate(&self, _: u64) -> Result<Arc<dyn Block<DispatchTensor>>, Fault> {
        Ok(Arc::new(Tensors { portable: self.clone(), table: Table::default() }))
    }

    fn reclaim(&self) {
        self.device.memory_cleanup();
    }

    fn free_pool(&self, _: Option<Stream>) -> Result<(), Fault> {
        self.device.memory_cleanup();
        Ok(())
    }

    fn fence(&self, _: Stream) -> Result<Signal<Instant>, Fault> {
        Ok(signalled(Instant::now()))
    }
}

struct Tensors {
    portable: Portable,
    table: Table<Uploaded>,
}

/// Holding a reference also keeps ops from working in place.
struct Uploaded {
    tensor: DispatchTensor,
    outlived: Arc<AtomicU64>,
}

impl Drop for Uploaded {
    fn drop(&mut self) {
        self.outlived.fetch_add(u64::from(!self.tensor.can_mut()), Relaxed);
    }
}

impl Block<DispatchTensor> for Tensors {
    fn write(self: Arc<Self>, chunk: Chunk) -> Result<Signal, Fault> {
        Ok(self.table.write(chunk))
    }

    fn tensor(&self, offset: u64, form: &Form, axes: &Axes, _: &Arc<str>) -> DispatchTensor {
        let (Portable { device, outlived }, slot) = (&self.portable, self.table.slot(offset));
        let upload =
            |bytes| Dispatch::float_from_data(into_data(form.to_data(bytes)), device.as_dispatch());
        let keep = |bytes| Uploaded { tensor: upload(bytes), outlived: outlived.clone() };
        let stored = match form.codec() {
            Some(_) => upload(slot.bytes()),
            None => slot.uploaded(keep).tensor.clone(),
        };
        axes.order().into_iter().fold(stored, Dispatch::float_permute)
    }
}
