//! A block that the copy stream fills.

use std::sync::Arc;

use burn_backend::{Backend, TensorPrimitive};
use burn_offload_core::device::cuda::{CopyStream, DeviceSpan};
use burn_offload_core::device::{Block, Chunk, Fault, Signal, Stored};
use burn_offload_core::size::Rounded;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::Axes;
use cubecl::cuda::CudaRuntime;
use cubecl::future::block_on;

use super::Cuda;
use crate::device::cube::{ALLOCATING_STREAM, CubeBlock, server_fault};
use crate::device::health::out_of_memory;

pub(super) struct CudaBlock {
    block: CubeBlock<CudaRuntime>,
    address: u64,
    copies: Arc<CopyStream>,
}

impl CudaBlock {
    pub fn allocate(Cuda { server, copies }: &Cuda, bytes: u64) -> Result<Self, Fault> {
        let free = copies.memory()?.free;
        let no_room = || {
            Fault(out_of_memory(&format!(", with {} free for {}", Rounded(free), Rounded(bytes))))
        };
        if bytes > free {
            return Err(no_room());
        }
        let (handle, (address, length)) =
            server.allocate(bytes, |it| (it.ptr, it.size))?.ok_or_else(no_room)?;
        // The allocation is ordered on CubeCL's stream, which ours knows nothing of.
        ALLOCATING_STREAM.executes(|| block_on(server.client.sync())).map_err(server_fault)?;
        if length < bytes {
            return Err(Fault(format!("CubeCL gave {length} bytes where {bytes} were asked for")));
        }
        let block = CubeBlock { server: server.clone(), handle, bytes };
        Ok(Self { block, address, copies: copies.clone() })
    }
}

// SAFETY: CubeCL gave this address for the block's handle and its length was checked. The pool
// neither moves nor reuses memory while a handle to it lives.
unsafe impl DeviceSpan for CudaBlock {
    fn span(&self) -> (u64, u64) {
        (self.address, self.block.bytes)
    }
}

impl<B: Backend> Block<TensorPrimitive<B>> for CudaBlock {
    fn write(self: Arc<Self>, chunk: Chunk) -> Result<Signal, Fault> {
        self.copies.copy(self.clone(), chunk)
    }

    fn tensor(&self, offset: u64, form: &Form, axes: &Axes, path: &Arc<str>) -> TensorPrimitive<B> {
        self.block.tensor(offset, form, axes, path)
    }

    fn stored(&self, offset: u64, len: usize) -> Option<Stored> {
        Some(self.block.stored(offset, len))
    }

    fn read(&self, len: usize) -> Option<Vec<u8>> {
        self.copies.read(self, len).ok()
    }
}
