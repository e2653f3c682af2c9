//! Runs a kernel as an op of either of Burn's CUDA backends, with Fusion or without.

mod card;
mod direct;
mod launch;
#[cfg(test)]
mod tests;

use burn_backend::tensor::BoolTensor;
use burn_backend::{Backend, TensorMetadata};
use burn_cubecl::tensor::CubeTensor;
use burn_offload_core::device::Stored;
use burn_offload_kernels::Kernel;
use burn_offload_kernels::cuda::Output;
use cubecl::cuda::CudaRuntime;
use cubecl::server::Handle;

pub(crate) use card::{are_burns_matmuls_faster_unfused, may_differ_from_burn};
pub(super) use card::{card, is_cuda};
pub(crate) use direct::Direct;

use super::{StoredOperand, Value, count};
use crate::convert::ToBurn;
use crate::device::cube;
use launch::{from_burn, over_stored, to_burn};

/// `stored` is the kernel's second operand, which `floats` then lacks. The outputs are direct if the
/// first operand is.
pub(crate) fn run<B: Backend>(
    kernel: Kernel,
    floats: Vec<Value<B>>,
    mask: Option<BoolTensor<B>>,
    stored: Option<StoredOperand>,
) -> Vec<Value<B>> {
    let (device, name) = (floats[0].device(), kernel.name());
    count::<B>(&device, name);
    let stored = stored.map(|(bytes, layout)| {
        let Stored::Device(handle) = bytes else { unreachable!("the device is a GPU") };
        (*handle.downcast::<Handle>().expect("the transport is CUDA's"), layout)
    });
    let describe = |output| match output {
        Output::New { spec, .. } => (spec.shape.to_burn(), spec.dtype.to_burn()),
        Output::InPlace(index) => {
            let input = &floats[index - usize::from(stored.is_some())];
            (input.shape(), input.dtype())
        }
    };
    let outputs = kernel.outputs().into_iter().map(describe).collect();
    let launch = move |inputs: Vec<CubeTensor<CudaRuntime>>| {
        let mut inputs = Vec::from_iter(inputs.into_iter().map(from_burn));
        if let Some((handle, layout)) = stored.clone() {
            inputs.insert(1, over_stored(handle, layout, &inputs[0]));
        }
        kernel.run(inputs).into_iter().map(to_burn).collect()
    };
    if matches!(floats[0], Value::Direct(_)) && mask.is_none() {
        let inputs = floats.into_iter().map(|it| match it.into_direct() {
            Value::Direct(direct) => direct,
            _ => unreachable!("the operands are of one backend"),
        });
        let outputs = Direct::run::<B>(inputs.collect(), outputs, launch);
        return outputs.into_iter().map(Value::Direct).collect();
    }
    let floats = floats.into_iter().map(Value::into_inner).collect();
    let outputs = cube::custom_op::<B, CudaRuntime>(name, &device, floats, mask, outputs, launch);
    outputs.into_iter().map(Value::Inner).collect()
}
