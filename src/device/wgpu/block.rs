//! A block that copies on wgpu's queue fill.

use std::sync::Arc;

use burn_backend::{Backend, TensorPrimitive};
use burn_offload_core::device::{Block, Chunk, Fault, Signal, Stored, signalled};
use burn_offload_core::size::Rounded;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::Axes;
use burn_offload_wgpu::v29::{Transport, wgpu};
use cubecl::bytes::{AllocationProperty, Bytes};
use cubecl::future::block_on;
use cubecl::server::ComputeServer;
use cubecl::wgpu::WgpuRuntime;

use super::Wgpu;
use crate::device::cube::{ALLOCATING_STREAM, CubeBlock, server_fault};
use crate::device::health::out_of_memory;

pub(super) struct WgpuBlock {
    block: CubeBlock<WgpuRuntime>,
    /// The buffer that the block lies in, and where it starts there.
    place: (wgpu::Buffer, u64),
    transport: Transport,
}

impl WgpuBlock {
    pub fn allocate(Wgpu { server, transport }: &Wgpu, bytes: u64) -> Result<Self, Fault> {
        let no_room = || Fault(out_of_memory(&format!(", and has no {}", Rounded(bytes))));
        transport.has_room(bytes)?.then_some(()).ok_or_else(no_room)?;
        let (handle, place) =
            server.allocate(bytes, |it| (it.buffer.clone(), it.offset))?.ok_or_else(no_room)?;
        let block = CubeBlock { server: server.clone(), handle, bytes };
        Ok(Self { block, place, transport: transport.clone() })
    }

    /// Has CubeCL call `write_buffer`. wgpu keeps a copy of the bytes until the queue has reached
    /// them, so the signal waits for earlier work, which bounds how many such copies there are.
    fn write_buffer(&self, Chunk { offset, bytes }: Chunk) -> Result<Signal, Fault> {
        let len = bytes.len();
        let target = self.block.view(offset, 0..len).copy_descriptor([len].into(), [1].into(), 1);
        let writes = vec![(target, Bytes::from_shared(bytes, AllocationProperty::Other))];
        // Blocking, so that no later copy from a host buffer gets to the queue first.
        let synced = self.block.server.handle.submit_blocking(move |server| {
            server.write(writes, ALLOCATING_STREAM);
            server.sync(ALLOCATING_STREAM)
        });
        let synced = synced.map_err(|_| Fault(out_of_memory(", and could not stage a weight")))?;
        Ok(Box::new(move || block_on(synced).map_err(server_fault)))
    }
}

impl<B: Backend> Block<TensorPrimitive<B>> for WgpuBlock {
    fn write(self: Arc<Self>, chunk: Chunk) -> Result<Signal, Fault> {
        let end = chunk.offset + chunk.bytes.len() as u64;
        assert!(end <= self.block.bytes, "a weight must lie within its block");
        match self.transport.copy(&chunk, &self.place) {
            true => Ok(signalled(())),
            false => self.write_buffer(chunk),
        }
    }

    fn tensor(&self, offset: u64, form: &Form, axes: &Axes, path: &Arc<str>) -> TensorPrimitive<B> {
        self.block.tensor(offset, form, axes, path)
    }

    fn stored(&self, offset: u64, len: usize) -> Option<Stored> {
        Some(self.block.stored(offset, len))
    }
}
