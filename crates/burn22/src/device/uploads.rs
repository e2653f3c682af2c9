//! Weights on any of CubeCL's runtimes but CUDA and wgpu. Packed ones stay packed on the device.

use std::sync::Arc;

use burn::backend::TensorMetadata;
use burn::tensor::{DType, Shape, StreamId};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeDevice};
use burn_offload_core::device::Stored;
use burn_offload_core::device::table::Slot;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::{Axes, Padding};
use cubecl::server::Handle;
use parking_lot::Mutex;

use super::Onloaded;
use super::portable::Uploader;
use crate::cube::{self, Kind, Launch, Reader, StoredWeight};

#[derive(Clone)]
pub(super) struct Uploads {
    reader: Reader,
    evicted: Arc<Mutex<Vec<Handle>>>,
}

/// Holding a handle also keeps ops from working in place.
pub(super) struct Uploaded {
    handle: Handle,
    /// `None` for a packed weight, whose bytes the program never gets.
    evicted: Option<Arc<Mutex<Vec<Handle>>>>,
}

impl Drop for Uploaded {
    fn drop(&mut self) {
        if let Some(evicted) = self.evicted.as_ref().filter(|_| !self.handle.can_mut()) {
            evicted.lock().push(self.handle.clone());
        }
    }
}

impl Uploads {
    pub fn new(reader: Reader) -> Self {
        Self { reader, evicted: Arc::default() }
    }
}

impl Uploader for Uploads {
    type Uploaded = Uploaded;
    /// The scales of a quantized weight are bound at an offset.
    const PADDING: Padding = Padding::Aligned(256);

    fn stored(&self, slot: &Slot<Uploaded>) -> Stored {
        let client = &self.reader.client;
        let Uploaded { handle, .. } = slot
            .uploaded(|bytes| Uploaded { handle: client.create_from_slice(&bytes), evicted: None });
        StoredWeight { reader: self.reader.clone(), handle: handle.clone() }.into_stored()
    }

    fn tensor(&self, slot: &Slot<Uploaded>, form: &Form, axes: &Axes) -> Onloaded {
        let Uploaded { handle, .. } = slot.uploaded(|bytes| Uploaded {
            handle: self.reader.client.create_from_slice(&bytes),
            evicted: form.codec().is_none().then(|| self.evicted.clone()),
        });
        self.reader.in_place(handle.clone(), form, axes)
    }

    fn streamed_tensor(&self, slot: &Slot<Uploaded>, form: &Form, axes: &Axes) -> Onloaded {
        let (onloaded, reader) = (self.tensor(slot, form, axes), self.reader.clone());
        let Onloaded::Shared(tensor) = onloaded else { return onloaded };
        let evicted = Mutex::new(std::mem::take(&mut *self.evicted.lock()));
        Onloaded::Tensor(Box::new(cube::queue(Arrival { tensor, evicted, reader })))
    }

    fn reclaim(&self) {
        let Reader { device, held, .. } = &self.reader;
        // Queued ops hold their weights too.
        Cube::drained(device, StreamId::current(), || ());
        self.evicted.lock().drain(..).for_each(|handle| held.count(&handle));
        held.clear();
    }
}

/// Hands a weight over, and at that place in Fusion's queue looks for earlier ones that are held.
struct Arrival {
    tensor: Box<CubeTensor>,
    evicted: Mutex<Vec<Handle>>,
    reader: Reader,
}

impl Launch for Arrival {
    fn output(&self) -> (CubeDevice, Shape, DType) {
        (self.tensor.device.clone(), self.tensor.shape(), self.tensor.dtype)
    }

    fn launch(&self) -> CubeTensor {
        self.evicted.lock().drain(..).for_each(|handle| self.reader.held.watch(handle));
        self.reader.held.sweep();
        (*self.tensor).clone()
    }
}
