//! An allocation of CubeCL's, and the tensors that lie in it.

use std::ops::Range;
use std::sync::Arc;

use burn_backend::quantization::QParamTensor;
use burn_backend::{Backend, TensorPrimitive};
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::{CubeTensor, QParams};
use burn_offload_core::device::Stored;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::Axes;
use burn_std::Metadata;
use cubecl::server::Handle;

use super::CubeServer;
use crate::convert::ToBurn;
use crate::kernels::expansion::Expansion;

pub(in crate::device) struct CubeBlock<R: CubeRuntime> {
    pub server: Arc<CubeServer<R>>,
    pub handle: Handle,
    pub bytes: u64,
}

impl<R: CubeRuntime> Drop for CubeBlock<R> {
    fn drop(&mut self) {
        self.server.leaks.note_drop(&self.handle);
    }
}

impl<R: CubeRuntime> CubeBlock<R> {
    pub fn tensor<B: Backend>(
        &self,
        offset: u64,
        form: &Form,
        axes: &Axes,
        path: &Arc<str>,
    ) -> TensorPrimitive<B> {
        let CubeServer { client, device, kind, .. } = &*self.server;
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

    pub fn stored(&self, offset: u64, len: usize) -> Stored {
        Stored::Device(Box::new(self.view(offset, 0..len)))
    }

    /// Some bytes of the weight at `offset`. Kernels work in place only through a sole handle,
    /// and the block keeps another.
    pub fn view(&self, offset: u64, bytes: Range<usize>) -> Handle {
        let handle = self.handle.clone().offset_start(offset + bytes.start as u64);
        handle.offset_end(self.bytes - offset - bytes.end as u64)
    }
}
