//! What all of CubeCL's runtimes have in common.

mod held;
mod kind;
mod readout;
mod stored;
mod stub;

use burn::backend::{
    BackendTensor, DispatchDevice, DispatchTensor, DispatchTensorKind, TensorMetadata,
};
use burn::tensor::{DType, Device, StreamId, Tensor};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeDevice};

use kind::{Custom, Outputs};
pub(crate) use kind::{Kind, Launch};
pub(crate) use readout::Reader;
pub(crate) use stored::{StoredWeight, matvec};
pub(crate) use stub::Unreadable;

type Primitive = burn::backend::tensor::FloatTensor<Cube>;

pub(crate) fn device_of(device: &Device) -> Option<&CubeDevice> {
    let DispatchDevice::Cube(device) = device.as_dispatch() else { return None };
    Some(device)
}

/// Returns `None` unless the tensor is a float of CubeCL's, in rows. Under Fusion this runs the
/// queued ops.
pub(crate) fn strides_of<const D: usize>(tensor: &Tensor<D>) -> Option<Vec<usize>> {
    let meta = Cube::resolve(primitive(tensor)?).meta;
    (!meta.is_tiled()).then(|| meta.strides().to_vec())
}

/// Launches the ops that Fusion has queued for this thread. It does not wait for the GPU.
pub(crate) fn drain(device: &Device) {
    device_of(device).inspect(|it| Cube::drained(it, StreamId::current(), || ()));
}

pub(crate) fn wrap(tensor: CubeTensor) -> DispatchTensor {
    dispatched(Cube::wrap(tensor))
}

pub(crate) fn queue(launch: impl Launch) -> DispatchTensor {
    dispatched(Cube::queue(launch))
}

/// Runs `launch` as an op on floats and masks. It must give floats like `outputs`.
pub(crate) fn custom_op(
    inputs: Vec<DispatchTensor>,
    outputs: Outputs,
    launch: impl Custom,
) -> Vec<DispatchTensor> {
    let primitive = |tensor: DispatchTensor| match tensor.kind {
        DispatchTensorKind::Cube(BackendTensor::Float(it) | BackendTensor::Bool(it)) => it,
        _ => panic!("an op's operands are not all on one device"),
    };
    let inputs = Vec::from_iter(inputs.into_iter().map(primitive));
    let device = inputs[0].device();
    assert!(
        inputs.iter().all(|it| it.device() == device),
        "an op's operands are not all on one device"
    );
    Cube::custom_op(inputs, outputs, launch).into_iter().map(dispatched).collect()
}

fn dispatched(tensor: Primitive) -> DispatchTensor {
    let kind = DispatchTensorKind::Cube(match tensor.dtype() {
        DType::QFloat(_) => BackendTensor::Quantized(tensor),
        _ => BackendTensor::Float(tensor),
    });
    DispatchTensor { kind, autodiff: Default::default() }
}

fn primitive<const D: usize>(tensor: &Tensor<D>) -> Option<Primitive> {
    match tensor.clone().without_autodiff().into_dispatch().kind {
        DispatchTensorKind::Cube(BackendTensor::Float(tensor)) => Some(tensor),
        _ => None,
    }
}
