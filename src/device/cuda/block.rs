//! An allocation of CubeCL's, and the tensors that lie in it.

use std::ops::Range;
use std::sync::Arc;

use burn_backend::quantization::QParamTensor;
use burn_backend::{Backend, TensorPrimitive};
use burn_cubecl::tensor::{CubeTensor, QParams};
use burn_offload_core::device::cuda::DeviceSpan;
use burn_offload_core::device::{Block, Chunk, Fault, Signal, Stored};
use burn_offload_core::size::Rounded;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::Axes;
use burn_std::Metadata;
use cubecl::future::block_on;
use cubecl::server::Handle;

use super::{Cuda, server_fault};
use crate::convert::ToBurn;
use crate::device::health::{out_of_memory, panics};
use crate::kernels::expansion::Expansion;

pub(super) struct CudaBlock {
    cuda: Cuda,
    handle: Handle,
    address: u64,
    bytes: u64,
}

impl Cuda {
    pub(super) fn allocate_block(&self, bytes: u64) -> Result<CudaBlock, Fault> {
        let free = self.copies.memory()?.free;
        let no_room = || {
            Fault(out_of_memory(&format!(", with {} free for {}", Rounded(free), Rounded(bytes))))
        };
        if bytes > free {
            return Err(no_room());
        }
        let client = &self.client;
        // No op has this memory yet, so a failure here spoils nothing and may be retried.
        let allocate = || {
            let handle = client.memory_persistent_allocation((), |()| client.empty(bytes as usize));
            let resource = client.get_resource(handle.clone().ok()?).ok()?;
            Some((handle.ok()?, resource.resource().ptr, resource.resource().size))
        };
        let allocated = client.exclusive(|| panics::expecting(allocate).ok().flatten());
        let (handle, address, length) = allocated.map_err(server_fault)?.ok_or_else(no_room)?;
        // The allocation is ordered on CubeCL's stream, which ours knows nothing of.
        block_on(client.sync()).map_err(server_fault)?;
        if length < bytes {
            return Err(Fault(format!("CubeCL gave {length} bytes where {bytes} were asked for")));
        }
        Ok(CudaBlock { cuda: self.clone(), handle, address, bytes })
    }
}

impl Drop for CudaBlock {
    fn drop(&mut self) {
        self.cuda.leaks.note_drop(&self.handle, self.address..self.address + self.bytes);
    }
}

// SAFETY: CubeCL gave this address for `handle` and its length was checked. The pool neither
// moves nor reuses memory while a handle to it lives.
unsafe impl DeviceSpan for CudaBlock {
    fn span(&self) -> (u64, u64) {
        (self.address, self.bytes)
    }
}

impl<B: Backend> Block<TensorPrimitive<B>> for CudaBlock {
    fn write(self: Arc<Self>, chunk: Chunk) -> Result<Signal, Fault> {
        self.cuda.copies.copy(self.clone(), chunk)
    }

    fn tensor(&self, offset: u64, form: &Form, axes: &Axes, path: &Arc<str>) -> TensorPrimitive<B> {
        let Cuda { client, device, kind, .. } = &self.cuda;
        let (client, device) = (client.clone(), device.clone());
        if form.codec().is_some() {
            let stored = self.view(offset, 0..form.byte_len());
            return kind.expand(Expansion::new(client, device, stored, form, axes, path));
        }
        let (layout, values) = (&form.layout, &form.parts[0]);
        // With the permutation in the strides, Fusion sees the same ops as for a resident weight.
        let metadata =
            Metadata::new(axes.arrange(&layout.shape), axes.arrange(&values.layout.strides()));
        let handle = self.view(offset, 0..values.end());
        let mut tensor = CubeTensor::new(client, handle, metadata, device, layout.dtype.to_burn());
        tensor.qparams = form.parts.get(1).map(|scales| {
            // Burn puts these offsets in the place of the handle's own.
            let view = self.view(offset, scales.start..scales.end());
            let scales = QParamTensor {
                offset_start: view.offset_start.unwrap_or(0) as usize,
                offset_end: view.offset_end.unwrap_or(0) as usize,
                metadata: Metadata::new(scales.layout.shape.to_burn(), scales.layout.strides()),
                dtype: scales.layout.dtype.to_burn(),
            };
            QParams { scales }
        });
        kind.wrap(tensor)
    }

    fn stored(&self, offset: u64, len: usize) -> Option<Stored> {
        Some(Stored::Device(Box::new(self.view(offset, 0..len))))
    }

    fn read(&self, len: usize) -> Option<Vec<u8>> {
        self.cuda.copies.read(self, len).ok()
    }
}

impl CudaBlock {
    /// Some bytes of the weight at `offset`. Kernels work in place only through a sole handle,
    /// and the block keeps another.
    fn view(&self, offset: u64, bytes: Range<usize>) -> Handle {
        let handle = self.handle.clone().offset_start(offset + bytes.start as u64);
        handle.offset_end(self.bytes - offset - bytes.end as u64)
    }
}
