//! The portable transport. Its weights are ordinary tensors, so one that the program still holds
//! stays intact when its place in the budget goes to another.

use std::sync::Arc;
use std::time::Instant;

use burn_offload_core::device::table::{Slot, Table};
use burn_offload_core::device::{
    Block, Capabilities, Chunk, Device, DeviceMemory, Fault, Signal, Stored, Stream, signalled,
};
use burn_offload_core::storage::{Form, Pages, Pinning};
use burn_offload_core::tensor::{Axes, Padding};

use super::Onloaded;

/// Makes a backend's tensors from the bytes in a table.
pub(super) trait Uploader: Clone + Send + Sync + 'static {
    type Uploaded: Send + Sync;
    const PADDING: Padding;

    fn tensor(&self, slot: &Slot<Self::Uploaded>, form: &Form, axes: &Axes) -> Onloaded;

    fn streamed_tensor(&self, slot: &Slot<Self::Uploaded>, form: &Form, axes: &Axes) -> Onloaded {
        self.tensor(slot, form, axes)
    }

    /// The bytes of a packed weight.
    fn stored(&self, slot: &Slot<Self::Uploaded>) -> Stored;

    /// Drops whatever it still has of evicted weights.
    fn reclaim(&self) {}
}

pub(super) struct Portable<U> {
    device: burn::tensor::Device,
    uploader: U,
}

impl<U> Portable<U> {
    pub fn new(device: &burn::tensor::Device, uploader: U) -> Self {
        Self { device: device.clone(), uploader }
    }
}

impl<U: Uploader> Device<Onloaded> for Portable<U> {
    fn capabilities(&self) -> Capabilities {
        Capabilities { padding: U::PADDING, ..Capabilities::PORTABLE }
    }

    fn memory(&self) -> Option<DeviceMemory> {
        None
    }

    fn pin(&self, pages: &Pages) {
        pages.pin_with(|_| Pinning::Needless);
    }

    fn allocate(&self, _: u64) -> Result<Arc<dyn Block<Onloaded>>, Fault> {
        Ok(Arc::new(Tensors { uploader: self.uploader.clone(), table: Table::default() }))
    }

    fn reclaim(&self) {
        self.uploader.reclaim();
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

struct Tensors<U: Uploader> {
    uploader: U,
    table: Table<U::Uploaded>,
}

impl<U: Uploader> Block<Onloaded> for Tensors<U> {
    fn write(self: Arc<Self>, chunk: Chunk) -> Result<Signal, Fault> {
        Ok(self.table.write(chunk))
    }

    fn tensor(&self, offset: u64, form: &Form, axes: &Axes, _: &Arc<str>) -> Onloaded {
        self.uploader.tensor(&self.table.slot(offset), form, axes)
    }

    fn streamed_tensor(&self, offset: u64, form: &Form, axes: &Axes, _: &Arc<str>) -> Onloaded {
        self.uploader.streamed_tensor(&self.table.slot(offset), form, axes)
    }

    fn stored(&self, offset: u64, _: usize) -> Option<Stored> {
        Some(self.uploader.stored(&self.table.slot(offset)))
    }
}
