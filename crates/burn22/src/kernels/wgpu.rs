//! Runs the kernels that the explicit ops have on wgpu.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device};
use burn_cubecl::CubeDevice;
use burn_cubecl::kernel::{into_contiguous, untile};
use burn_cubecl::tensor::CubeTensor;
use burn_offload_expansion::v11::explicit;
use burn_offload_kernels::Op;

use crate::cube;

pub(super) fn is_served(device: &Device) -> bool {
    matches!(cube::device_of(device), Some(CubeDevice::Wgpu(_)))
        && !device.is_autodiff()
        && super::setting(device).takes_own(true)
}

pub(super) fn run(op: Op, operands: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
    let (name, shapes) = explicit::describe(&op);
    let outputs = shapes.iter().map(|&it| (operands[it].shape(), DType::F32)).collect();
    cube::custom_op(operands, outputs, move |inputs: Vec<CubeTensor>| {
        let device = inputs[0].device.clone();
        let from_cube = |it| {
            let CubeTensor { client, handle, meta, dtype, .. } = into_contiguous(untile(it));
            assert!(dtype == DType::F32, "an operand of `{name}` is not in f32");
            explicit::Tensor { client, handle, shape: meta.shape().to_vec() }
        };
        let to_cube = |explicit::Tensor { client, handle, shape }| {
            CubeTensor::new_contiguous(client, device.clone(), shape.into(), handle, DType::F32)
        };
        let inputs = Vec::from_iter(inputs.into_iter().map(from_cube));
        explicit::launch(&op, &inputs).into_iter().map(to_cube).collect()
    })
}
