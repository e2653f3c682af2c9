//! Runs this crate's kernels as ops of either of Burn's wgpu backends: the product of a few rows and
//! a packed weight, and the explicit ops that would otherwise take most of a token's launches.

mod attention;
mod norm;
mod store_keys;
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
use burn_offload_core::tensor as core;
use burn_offload_expansion::{MAX_ROWS, v10};
use burn_offload_kernels::cpu::MATVEC;
use burn_offload_kernels::{LinearOp, Op, WeightLayout};
use cubecl::prelude::ArrayArg;
use cubecl::server::Handle;
use cubecl::wgpu::WgpuRuntime;

use super::{count, state};
use crate::device::cube::{BackendKind, custom_op};

type Kind = BackendKind<WgpuRuntime>;
type Tensor = CubeTensor<WgpuRuntime>;

/// The kernels count elements in 32 bits.
const MAX_ELEMENTS: usize = 1 << 29;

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
    let is_covered = |dtype, len| dtype == core::DType::F32 && (1..=MAX_ELEMENTS).contains(&len);
    Kind::device_of::<B>(device).is_some()
        && state::setting::<B>(device).takes_own(Kind::is_fused::<B>())
        && match op {
            Op::RmsNorm(op) => {
                is_covered(op.input.dtype, op.input.shape.num_elements())
                    && op.gain.dtype == op.input.dtype
                    && op.input.shape.ends_with(&op.gain.shape)
                    && op.addend.iter().all(|it| *it == op.input)
            }
            Op::CachedAttention(op) => {
                is_covered(op.dtype, op.tokens * op.heads * op.head_size)
                    && op.visible.iter().all(|it| attention::covers(op, it))
            }
            _ => false,
        }
}

pub(crate) fn run<B: Backend>(op: Op, operands: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
    // Each output has the shape of one of the operands.
    let (name, shapes): (_, &[usize]) = match &op {
        Op::RmsNorm(op) => ("rms_norm", if op.addend.is_some() { &[0, 0] } else { &[0] }),
        Op::CachedAttention(op) if op.visible.is_some() => ("cached_attention", &[0, 3, 4]),
        Op::CachedAttention(_) => ("store_keys", &[0, 3, 4]),
        _ => unreachable!("wgpu has no kernel for {op:?}"),
    };
    let outputs = shapes.iter().map(|&it| (operands[it].shape(), DType::F32)).collect();
    let device = B::float_device(&operands[0]);
    count::<B>(&device, name);
    let launch = move |inputs: Vec<Tensor>| {
        let inputs = Vec::from_iter(inputs.into_iter().map(into_contiguous));
        match &op {
            Op::RmsNorm(op) => norm::launch(op, &inputs),
            Op::CachedAttention(op) => {
                let mut inputs = inputs.iter();
                let mut outputs = store_keys::launch(op, &mut inputs);
                if let Some(visible) = &op.visible {
                    let visibility = inputs.next().expect("it follows the rotation");
                    outputs[0] =
                        attention::launch((op, visible), &outputs, visibility, inputs.next());
                }
                outputs.into()
            }
            _ => unreachable!("it has no name"),
        }
    };
    custom_op::<B, WgpuRuntime>(name, &device, operands, None, outputs, launch)
}

fn empty_like(tensor: &Tensor) -> Tensor {
    let Tensor { client, device, dtype, .. } = tensor;
    empty_device_contiguous_dtype(client.clone(), device.clone(), tensor.shape(), *dtype)
}

/// For a contiguous tensor.
fn argument(tensor: &Tensor) -> ArrayArg<WgpuRuntime> {
    let (len, bytes) = (tensor.meta.num_elements(), tensor.handle.size_in_used());
    assert!(tensor.dtype == DType::F32 && 4 * len as u64 <= bytes, "an operand is not in f32");
    // SAFETY: the handle has that many elements.
    unsafe { ArrayArg::from_raw_parts(tensor.handle.clone(), len) }
}
