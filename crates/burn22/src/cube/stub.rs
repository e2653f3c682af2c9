//! A tensor that cannot be read, because it has no memory. A marked buffer would not do: CubeCL
//! loses the mark in a kernel that writes with atomics, such as a sum.

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Shape, StreamId, Tensor};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeDevice};
use burn_ir::TensorId;
use burn_std::Metadata;
use burn_std::device::ServiceId;
use cubecl::client::Client;
use cubecl::server::Handle;

use super::{Kind, dispatched, primitive};

pub(crate) struct Unreadable {
    client: Client,
    id: Option<TensorId>,
    message: String,
}

impl Unreadable {
    pub fn new(
        device: &CubeDevice,
        shape: &[usize],
        dtype: DType,
        message: String,
    ) -> (Self, DispatchTensor) {
        let tensor = Cube::unreadable(device, shape.to_vec().into(), dtype, message.clone());
        (Self { client: device.client(), id: Cube::id(&tensor), message }, dispatched(tensor))
    }

    /// Under Fusion this runs the queued ops, unless it finds the stub on the thread that made it.
    pub fn is_behind<const D: usize>(&self, tensor: &Tensor<D>) -> bool {
        let Some(inner) = primitive(tensor) else { return false };
        if self.id.is_none() {
            return is_foreign(&Cube::resolve(inner));
        }
        let first = || tensor.clone().without_autodiff().slice([(); D].map(|()| 0..1));
        Cube::id(&inner) == self.id
            || first().try_into_data().is_err_and(|error| error.to_string().contains(&self.message))
    }

    pub fn is_capturing(&self) -> bool {
        self.client.is_capturing()
    }
}

/// For a backend without Fusion. Its handle is of no server, so every launch or read panics.
pub(super) fn foreign(device: &CubeDevice, shape: Shape, dtype: DType) -> CubeTensor {
    let (client, strides) = (device.client(), vec![0; shape.len()]);
    let handle = Handle::new(no_server(&client), StreamId::current(), dtype.size() as u64);
    CubeTensor::new(client, handle, Metadata::new(shape, strides), device.clone(), dtype)
}

fn is_foreign(tensor: &CubeTensor) -> bool {
    tensor.handle.service == no_server(&tensor.client)
}

fn no_server(client: &Client) -> ServiceId {
    ServiceId::of::<Unreadable>(client.service_id().device)
}
