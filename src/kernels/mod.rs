//! Hands ops to the kernels of `burn-offload-kernels`, and expands packed weights on a device.
//!
//! The decorator asks for a kernel with a description of its op, and runs Burn's op if it gets none.

#[cfg(not(feature = "cuda"))]
mod absent;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod describe;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) mod expansion;
mod state;
mod value;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

use burn_backend::Backend;
use burn_offload_core::device::Stored;
use burn_offload_core::tensor::DType;
use burn_offload_kernels::{Kernel, Op, WeightLayout};

#[cfg(not(feature = "cuda"))]
use absent as cuda;
pub(crate) use cuda::{are_burns_matmuls_faster_unfused, may_differ_from_burn, run};
pub(crate) use state::{count, launches, set_choice};
pub(crate) use value::Value;

use crate::device::health::Health;

/// A weight as it is stored, or without a layout the memory of a bank.
pub(crate) type StoredOperand = (Stored, Option<WeightLayout>);

/// The CUDA kernel for an op, if the device has one and is set to use it.
pub(crate) fn choose<B: Backend>(device: &B::Device, op: &Op) -> Option<Kernel> {
    burn_offload_kernels::choose(cuda::card::<B>(device)?, op)
}

/// The same for one of Burn's ops, which is counted for the report if it is left to Burn.
/// `is_rounded` says that it is a product with a weight in a format that rounds.
pub(crate) fn instead_of_burn<B: Backend>(
    device: &B::Device,
    op: impl FnOnce() -> Op,
    is_rounded: bool,
) -> Option<Kernel> {
    let op = cuda::is_cuda::<B>(device).then(op)?;
    // Burn may round f32 to TF32 even for few rows, so an exact `matvec` would give other numbers.
    let keeps_burns_rounding =
        op.dtype() == DType::F32 && !is_rounded && !state::setting::<B>(device).takes_own(false);
    let kernel = choose::<B>(device, &op).filter(|it| !(it.is_matvec() && keeps_burns_rounding));
    let left_to_burn = match op {
        _ if kernel.is_some() => return kernel,
        // The caller then asks again, without the adapter.
        Op::Linear(linear) if linear.lora.is_some() => return None,
        Op::Attention(_) => "burn_attention",
        Op::LayerNorm(_) => "burn_layer_norm",
        Op::Conv(op) if op.stride.len() == 2 => "burn_conv2d",
        Op::Conv(_) => "burn_conv3d",
        _ => "burn_linear",
    };
    count::<B>(device, left_to_burn);
    None
}

/// Whether the device is the CPU, and is set to this crate's kernel for such a weight.
pub(crate) fn serves_cpu<B: Backend>(device: &B::Device, is_rounded: bool) -> bool {
    Health::of::<B>(device).is_flex() && state::setting::<B>(device).takes_own(is_rounded)
}

/// Whether a product of few rows reads a weight in a format that rounds as it is stored.
pub(crate) fn reads_rounded<B: Backend>(device: &B::Device) -> bool {
    #[cfg(feature = "wgpu")]
    if wgpu::is_served::<B>(device) {
        return true;
    }
    serves_cpu::<B>(device, true) || cuda::card::<B>(device).is_some()
}
