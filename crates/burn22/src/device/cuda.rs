//! The CUDA transport. CubeCL allocates the blocks, and a stream of our own fills them.

use std::sync::Arc;
use std::time::Instant;

use burn::tensor::StreamId;
use burn_cubecl::Cube;
use burn_offload_core::device::cuda::{CopyStream, DeviceSpan, check_compiler, toolkit};
use burn_offload_core::device::{
    Block, Capabilities, Chunk, Device, DeviceMemory, Fault, Signal, Stream, TransportKind,
};
use burn_offload_core::storage::Pages;
use burn_offload_core::tensor::Padding;
use cubecl::cuda::CudaRuntime;
use cubecl::cuda::install::cuda_path;
use cubecl::future::block_on;
use cubecl_runtime::runtime::Runtime;

use super::block::{CubeBlock, Target, no_room, server_fault};
use crate::cube::{Kind, Reader};
use crate::device::Onloaded;

pub(super) struct Cuda {
    reader: Reader,
    copies: Arc<CopyStream>,
}

impl Cuda {
    pub fn open(index: usize, reader: impl FnOnce() -> Reader) -> Result<Self, Fault> {
        // Opened first, as it reports a missing driver or card where CubeCL would panic.
        let copies = Arc::new(CopyStream::open(index)?);
        toolkit::load(cuda_path().as_deref())?;
        check_compiler(index)?;
        Ok(Self { reader: reader(), copies })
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
            overlaps_copies: true,
            tensors_outlive_leases: true,
            maps_host_memory: true,
            limits_pinning: self.copies.limits_pinning(),
            ..Capabilities::in_place(TransportKind::Cuda, Padding::CUDA)
        }
    }

    fn memory(&self) -> Option<DeviceMemory> {
        self.copies.memory().ok()
    }

    fn pin(&self, pages: &Pages) {
        self.copies.pin(pages);
    }

    fn map(&self, pages: &Pages) -> Option<u64> {
        self.copies.map(pages)
    }

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<Onloaded>>, Fault> {
        let Self { reader, copies } = self;
        (bytes <= copies.memory()?.free).then_some(()).ok_or_else(|| no_room(bytes))?;
        Ok(CubeBlock::allocate(reader, bytes, |handle| {
            let resource = reader.client.get_resource::<<CudaRuntime as Runtime>::Server>(handle);
            let resource = resource.map_err(server_fault)?;
            let (address, length) = (resource.resource().ptr, resource.resource().size);
            if length < bytes {
                return Err(Fault(format!(
                    "CubeCL gave {length} bytes where {bytes} were asked for"
                )));
            }
            // The allocation is ordered on CubeCL's stream, which ours knows nothing of. And kernels
            // may still be reading a dropped block that lay here.
            copies.wait_for_every_stream()?;
            Ok(Address { address, copies: copies.clone() })
        })?)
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

struct Address {
    address: u64,
    copies: Arc<CopyStream>,
}

// SAFETY: CubeCL gave this address for the block's handle and its length was checked. It relocates
// only the slices of its pools, and frees a dedicated allocation only once no handle to it lives.
unsafe impl DeviceSpan for CubeBlock<Address> {
    fn span(&self) -> (u64, u64) {
        (self.target.address, self.bytes)
    }
}

impl Target for Address {
    fn write(block: Arc<CubeBlock<Self>>, chunk: Chunk) -> Result<Signal, Fault> {
        block.target.copies.copy(block.clone(), chunk)
    }
}
