//! The CUDA transport. CubeCL allocates the blocks, and a stream of our own fills them.
//!
//! Nothing says when a program is done with what `val()` gave it. So a streamed weight is copied
//! out of its place by a kernel, the only reader that a refill must wait for.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Instant;

use burn::tensor::StreamId;
use burn_cubecl::Cube;
use burn_offload_core::device::cuda::{CopyStream, DeviceSpan};
use burn_offload_core::device::{
    Block, Capabilities, Chunk, Device, DeviceMemory, Fault, Signal, Stream, TransportKind,
};
use burn_offload_core::storage::{Form, Pages};
use burn_offload_core::tensor::{Axes, Padding};
use cubecl::cuda::CudaRuntime;
use cubecl::future::block_on;
use cubecl::server::{Handle, ServerError};
use cubecl_runtime::runtime::Runtime;

use crate::cube::{Kind, Reader};
use crate::device::Onloaded;

/// A stream that no thread is likely to share, so that using a block waits for no other's kernels.
const ALLOCATING_STREAM: StreamId = StreamId { value: u64::MAX };

fn server_fault(error: ServerError) -> Fault {
    Fault(format!("CubeCL reports: {error}"))
}

#[derive(Clone)]
pub(super) struct Cuda {
    reader: Reader,
    copies: Arc<CopyStream>,
}

impl Cuda {
    pub fn open(index: usize, reader: impl FnOnce() -> Reader) -> Result<Self, Fault> {
        // Opened first, as it reports a missing driver or card where CubeCL would panic.
        let copies = Arc::new(CopyStream::open(index)?);
        Ok(Self { reader: reader(), copies })
    }

    fn allocate_block(&self, bytes: u64) -> Result<CudaBlock, Fault> {
        let free = self.copies.memory()?.free;
        if bytes > free {
            return Err(Fault(format!("{bytes} bytes are needed and the card has {free} free")));
        }
        let client = &self.reader.client;
        let handle = client.memory_dedicated_allocation((), |()| client.empty(bytes as usize));
        let resource = client.get_resource::<<CudaRuntime as Runtime>::Server>(handle.clone());
        let resource = resource.map_err(server_fault)?;
        let (address, length) = (resource.resource().ptr, resource.resource().size);
        if length < bytes {
            return Err(Fault(format!("CubeCL gave {length} bytes where {bytes} were asked for")));
        }
        // The allocation is ordered on CubeCL's stream, which ours knows nothing of. And kernels
        // may still be reading a dropped block that lay here.
        self.copies.wait_for_every_stream()?;
        Ok(CudaBlock { cuda: self.clone(), handle, address, bytes })
    }

    fn sync(&self, stream: StreamId) -> Signal {
        let (Reader { client, device, .. }, copies) = (self.reader.clone(), self.copies.clone());
        let recorded = Cube::drained(&device, stream, move || client.sync());
        Box::new(move || {
            copies.make_current()?;
            block_on(recorded).map_err(server_fault)
        })
    }
}

impl Device<Onloaded> for Cuda {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            transport: TransportKind::Cuda,
            padding: Padding::CUDA,
            copies_in_place: true,
            tensors_outlive_leases: true,
            maps_host_memory: false,
            limits_pinning: self.copies.limits_pinning(),
            may_compute_on_host: false,
            ..Capabilities::PORTABLE
        }
    }

    fn memory(&self) -> Option<DeviceMemory> {
        self.copies.memory().ok()
    }

    fn pin(&self, pages: &Pages) {
        self.copies.pin(pages);
    }

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<Onloaded>>, Fault> {
        Ok(Arc::new(ALLOCATING_STREAM.executes(|| self.allocate_block(bytes))?))
    }

    fn reclaim(&self) {
        if let Err(fault) = self.free_pool(None) {
            tracing::warn!(%fault, "could not return memory to the driver");
        }
    }

    fn free_pool(&self, stream: Option<Stream>) -> Result<(), Fault> {
        // Fusion holds on to a dropped tensor until its queue is drained.
        self.sync(stream.map_or_else(StreamId::current, |it| StreamId { value: it.0 }))()?;
        self.reader.held.clear();
        self.reader.client.memory_cleanup().map_err(server_fault)?;
        self.copies.wait_for_every_stream()
    }

    fn fence(&self, stream: Stream) -> Result<Signal<Instant>, Fault> {
        let (passed, launched) = (self.sync(StreamId { value: stream.0 }), Instant::now());
        Ok(Box::new(move || passed().map(|()| launched)))
    }
}

struct CudaBlock {
    cuda: Cuda,
    handle: Handle,
    address: u64,
    bytes: u64,
}

// SAFETY: CubeCL gave this address for `handle` and its length was checked. It relocates only the
// slices of its pools, and frees a dedicated allocation only once no handle to it lives.
unsafe impl DeviceSpan for CudaBlock {
    fn span(&self) -> (u64, u64) {
        (self.address, self.bytes)
    }
}

impl CudaBlock {
    /// Kernels work in place only through a sole handle, and the block keeps another.
    fn view(&self, offset: u64, bytes: u64) -> Handle {
        self.handle.clone().offset_start(offset).offset_end(self.bytes - offset - bytes)
    }
}

impl Block<Onloaded> for CudaBlock {
    fn write(self: Arc<Self>, chunk: Chunk) -> Result<Signal, Fault> {
        self.cuda.copies.copy(self.clone(), chunk)
    }

    fn tensor(&self, offset: u64, form: &Form, axes: &Axes, _: &Arc<str>) -> Onloaded {
        self.cuda.reader.in_place(self.view(offset, form.byte_len() as u64), form, axes)
    }

    fn streamed_tensor(&self, offset: u64, form: &Form, axes: &Axes, _: &Arc<str>) -> Onloaded {
        self.cuda.reader.read(self.view(offset, form.device_bytes()), form, axes)
    }
}
