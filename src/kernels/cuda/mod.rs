//! Runs a kernel as an op of either of Burn's CUDA backends, with Fusion or without.

mod card;
mod launch;
#[cfg(test)]
mod tests;

use burn_backend::tensor::{BoolTensor, FloatTensor};
use burn_backend::{Backend, TensorMetadata};
use burn_offload_kernels::{Kernel, Op, choose};
use cubecl::cuda::CudaRuntime;

pub(crate) use card::{are_burns_matmuls_faster_unfused, launches, set_choice};

use crate::convert::ToBurn;
use crate::device::cube::{self, BackendKind};
use launch::{from_burn, to_burn};

pub(crate) struct Call(Kernel);

impl Call {
    /// Returns `None` if the op is left to Burn. Either way it is counted for the report.
    pub fn of<B: Backend>(device: &B::Device, op: impl FnOnce() -> Op) -> Option<Self> {
        let device = BackendKind::<CudaRuntime>::device_of::<B>(device)?;
        let (op, card) = (op(), card::for_op(device, BackendKind::<CudaRuntime>::is_fused::<B>()));
        let kernel = card.and_then(|card| choose(card, &op));
        let name = match (&kernel, op) {
            (Some(kernel), _) => kernel.name(),
            // The caller then asks again, without the adapter.
            (None, Op::Linear(linear)) if linear.lora.is_some() => return None,
            (None, Op::Linear(_)) => "burn_linear",
            (None, Op::Attention(_)) => "burn_attention",
            (None, Op::LayerNorm(_)) => "burn_layer_norm",
            (None, Op::Conv2d(_)) => "burn_conv2d",
        };
        card::count(device, name);
        kernel.map(Self)
    }

    pub fn run<B: Backend>(
        self,
        floats: Vec<FloatTensor<B>>,
        mask: Option<BoolTensor<B>>,
    ) -> FloatTensor<B> {
        let Self(kernel) = self;
        let output = (kernel.output_shape().to_burn(), floats[0].dtype());
        cube::custom_op::<B, CudaRuntime>(kernel.name(), floats, mask, output, move |inputs| {
            to_burn(kernel.run(inputs.into_iter().map(from_burn).collect()))
        })
    }
}
