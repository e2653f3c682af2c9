//! A tensor that cannot be read. CubeCL marks the output of a kernel that fails to compile, skips
//! every kernel that depends on it, and gives the compiler's message to whoever reads a result.

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Tensor};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeDevice};
use burn_ir::TensorId;
use burn_std::Metadata;
use cubecl::client::Client;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{Kind, dispatched, primitive};

/// Enough for one element of any type.
const WORDS: usize = 2;

pub(crate) struct Poisoned {
    client: Client,
    /// Holding it also keeps ops from writing over the mark.
    handle: Handle,
    id: Option<TensorId>,
}

impl Poisoned {
    pub fn new(
        device: &CubeDevice,
        shape: &[usize],
        dtype: DType,
        message: String,
    ) -> (Self, DispatchTensor) {
        let client = device.client();
        let handle = client.empty(4 * WORDS);
        // SAFETY: that is the buffer's length.
        let buffer = unsafe { BufferArg::from_raw_parts(handle.clone(), WORDS) };
        fail::launch(&client, CubeCount::new_single(), CubeDim::new_single(), buffer, message);
        let metadata = Metadata::new(shape.to_vec(), vec![0; shape.len()]);
        let tensor = Cube::wrap(CubeTensor::new(
            client.clone(),
            handle.clone(),
            metadata,
            device.clone(),
            dtype,
        ));
        (Self { client, handle, id: Cube::id(&tensor) }, dispatched(tensor))
    }

    /// On a thread other than its own, this runs Fusion's queued ops.
    pub fn is_behind<const D: usize>(&self, tensor: &Tensor<D>) -> bool {
        let memory = |handle: Handle| handle.memory.binding().id();
        primitive(tensor).is_some_and(|tensor| {
            (self.id.is_some() && Cube::id(&tensor) == self.id)
                || memory(Cube::resolve(tensor).handle) == memory(self.handle.clone())
        })
    }

    pub fn is_capturing(&self) -> bool {
        self.client.is_capturing()
    }
}

#[cube(launch)]
fn fail(output: &mut [u32], #[comptime] message: String) {
    push_validation_error(message);
    output[0] = 0;
}
