//! Turns a packed weight into an ordinary tensor, on the device.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use burn_backend::{DType, Shape};
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::Axes;
use burn_offload_expansion::{output_bytes, v10::expand};
use burn_std::Metadata;
use cubecl::client::ComputeClient;
use cubecl::server::Handle;

use crate::convert::ToBurn;
use crate::device::cube::allocate;

#[derive(Debug)]
pub(crate) struct Expansion<R: CubeRuntime> {
    /// The packed bytes, as words.
    stored: CubeTensor<R>,
    form: Form,
    axes: Axes,
    path: Arc<str>,
}

impl<R: CubeRuntime> Expansion<R> {
    /// `stored` must be exactly the bytes of `form`, which must be packed.
    pub fn new(
        client: ComputeClient<R>,
        device: R::Device,
        stored: Handle,
        form: &Form,
        axes: &Axes,
        path: &Arc<str>,
    ) -> Self {
        let words = Metadata::new([form.byte_len() / 4], [1]);
        let stored = CubeTensor::new(client, stored, words, device, DType::U32);
        Self { stored, form: form.clone(), axes: axes.clone(), path: path.clone() }
    }

    pub fn dtype(&self) -> DType {
        self.form.layout.dtype.to_burn()
    }

    pub fn shape(&self) -> Shape {
        self.axes.arrange(&self.form.layout.shape).into()
    }

    /// The result is in the pool's memory, with the strides that an upload would give it.
    pub fn launch(&self) -> CubeTensor<R> {
        let Self { stored: CubeTensor { client, device, handle, .. }, form, axes, path } = self;
        let path = path.clone();
        let purpose = move || format!("expanding `{path}`");
        let output = allocate(client, device, output_bytes(form), purpose);
        expand(client, form, handle.clone(), output.clone());
        let metadata = Metadata::new(self.shape(), axes.arrange(&form.layout.strides()));
        CubeTensor::new(client.clone(), output, metadata, device.clone(), self.dtype())
    }
}
