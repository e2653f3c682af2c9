//! Memory of CubeCL's that copies fill in place.
//!
//! Nothing says when a program is done with what `val()` gave it. So a streamed weight is copied out
//! of its place by a kernel, the only reader that a refill must wait for.

use std::sync::Arc;

use burn::tensor::StreamId;
use burn_offload_core::device::{Block, Chunk, Fault, Signal, Stored};
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::Axes;
use cubecl::server::{Handle, ServerError};

use super::Onloaded;
use crate::cube::{Reader, StoredWeight};

/// A stream that no thread is likely to share, so that using a block waits for no other's kernels.
pub(super) const ALLOCATING_STREAM: StreamId = StreamId { value: u64::MAX };

pub(super) fn server_fault(error: ServerError) -> Fault {
    Fault(format!("CubeCL reports: {error}"))
}

pub(super) fn no_room(bytes: u64) -> Fault {
    Fault(format!(
        "the GPU is out of memory, and has no {bytes} bytes. Lower the weight budget, or close other \
         programs that use the GPU"
    ))
}

/// How a transport starts a copy into a block.
pub(super) trait Target: Sized + Send + Sync + 'static {
    fn write(block: Arc<CubeBlock<Self>>, chunk: Chunk) -> Result<Signal, Fault>;
}

pub(super) struct CubeBlock<T> {
    pub reader: Reader,
    pub bytes: u64,
    pub target: T,
    handle: Handle,
}

impl<T> CubeBlock<T> {
    /// It is an allocation of its own, which CubeCL never moves.
    pub fn allocate(
        reader: &Reader,
        bytes: u64,
        target: impl FnOnce(Handle) -> Result<T, Fault>,
    ) -> Result<Arc<Self>, Fault> {
        let client = &reader.client;
        ALLOCATING_STREAM.executes(|| {
            let handle = client.memory_dedicated_allocation((), |()| client.empty(bytes as usize));
            let target = target(handle.clone())?;
            Ok(Arc::new(Self { reader: reader.clone(), bytes, target, handle }))
        })
    }

    /// Kernels work in place only through a sole handle, and the block keeps another.
    pub fn view(&self, offset: u64, bytes: u64) -> Handle {
        self.handle.clone().offset_start(offset).offset_end(self.bytes - offset - bytes)
    }
}

impl<T: Target> Block<Onloaded> for CubeBlock<T> {
    fn write(self: Arc<Self>, chunk: Chunk) -> Result<Signal, Fault> {
        T::write(self, chunk)
    }

    fn tensor(&self, offset: u64, form: &Form, axes: &Axes, _: &Arc<str>) -> Onloaded {
        self.reader.in_place(self.view(offset, form.byte_len() as u64), form, axes)
    }

    fn streamed_tensor(&self, offset: u64, form: &Form, axes: &Axes, _: &Arc<str>) -> Onloaded {
        self.reader.read(self.view(offset, form.device_bytes()), form, axes)
    }

    fn stored(&self, offset: u64, len: usize) -> Option<Stored> {
        let handle = self.view(offset, len as u64);
        Some(StoredWeight { reader: self.reader.clone(), handle }.into_stored())
    }
}
