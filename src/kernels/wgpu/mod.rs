//! Runs this crate's kernels as ops of either of Burn's wgpu backends: the product of a few rows and
//! a packed weight, and the explicit ops that would otherwise take most of a token's launches.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, DType, FloatDType, TensorMetadata};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use burn_offload_core::device::Stored;
use burn_offload_core::storage::HostWeight;
use burn_offload_expansion::v10::explicit;
use burn_offload_expansion::{MAX_ROWS, v10};
use burn_offload_kernels::cpu::MATVEC;
use burn_offload_kernels::{LinearOp, Op, WeightLayout};
use cubecl::server::Handle;
use cubecl::wgpu::WgpuRuntime;

use super::{count, state};
use crate::device::cube::{BackendKind, custom_op};

type Kind = BackendKind<WgpuRuntime>;
type Tensor = CubeTensor<WgpuRuntime>;

/// Whether the device is wgpu's, and is set to this crate's kernel for a weight that rounds.
pub(crate) fn is_served<B: Backend>(device: &B::Device) -> bool {
    Kind::device_of::<B>(device).is_some() && state::setting::<B>(device).takes_own(true)
}

pub(crate) fn covers(op: &LinearOp) -> bool {
    op.few_rows(MAX_ROWS).is_some()
}

/// `x × weight`, where `bytes` are those of `weight` on the device.
pub(crate) fn matvec<B: Backend>(
    x: FloatTensor<B>,
    weight: Arc<HostWeight>,
    bytes: Stored,
    layout: WeightLayout,
) -> FloatTensor<B> {
    let Stored::Device(handle) = bytes else { unreachable!("the device is a GPU") };
    let stored = *handle.downcast::<Handle>().expect("the transport is wgpu's");
    let (device, dtype, mut shape) = (B::float_device(&x), x.dtype(), x.shape());
    let rows = shape.num_elements() / layout.shape[0];
    shape[x.rank() - 1] = layout.shape[1];
    count::<B>(&device, MATVEC);

    let outputs = vec![(shape.clone(), DType::F32)];
    let launch = move |mut inputs: Vec<Tensor>| {
        let CubeTensor { client, device, handle, .. } = into_contiguous(inputs.remove(0));
        let output = empty_device_contiguous_dtype(client, device, shape.clone(), DType::F32);
        let weight = (weight.form(), &layout, stored.clone());
        v10::matvec(&output.client, weight, rows, handle, output.handle.clone());
        vec![output]
    };
    let x = vec![B::float_cast(x, FloatDType::F32)];
    let output = custom_op::<B, WgpuRuntime>(MATVEC, &device, x, None, outputs, launch).remove(0);
    B::float_cast(output, dtype.into())
}

/// Whether [`run`] covers an explicit op, and the device is set to use it.
pub(crate) fn serves<B: Backend>(device: &B::Device, op: &Op) -> bool {
    Kind::device_of::<B>(device).is_some()
        && state::setting::<B>(device).takes_own(Kind::is_fused::<B>())
        && explicit::covers(op)
}

pub(crate) fn run<B: Backend>(op: Op, operands: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
    let ((name, shapes), device) = (explicit::describe(&op), B::float_device(&operands[0]));
    let outputs = shapes.iter().map(|&it| (operands[it].shape(), DType::F32)).collect();
    count::<B>(&device, name);
    let launch = move |inputs: Vec<Tensor>| {
        let device = inputs[0].device.clone();
        let from_cube = |it| {
            let Tensor { client, handle, meta, dtype, .. } = into_contiguous(it);
            assert!(dtype == DType::F32, "an operand of `{name}` is not in f32");
            explicit::Tensor { client, handle, shape: meta.shape().to_vec() }
        };
        let to_cube = |explicit::Tensor { client, handle, shape }| {
            Tensor::new_contiguous(client, device.clone(), shape.into(), handle, DType::F32)
        };
        let inputs = Vec::from_iter(inputs.into_iter().map(from_cube));
        explicit::launch(&op, &inputs).into_iter().map(to_cube).collect()
    };
    custom_op::<B, WgpuRuntime>(name, &device, operands, None, outputs, launch)
}
