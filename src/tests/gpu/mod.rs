//! The CUDA transport on a real card. `CONTRIBUTING.md` has the commands.

use burn::prelude::*;
use burn_cubecl::CubeBackend;
use burn_offload_models::Zoo;
use burn_offload_support::testing::{Weights, zoo};
use cubecl::cuda::{CudaDevice, CudaRuntime};

use super::rig::{Rig, Tolerance};
use crate::device::cube::BackendKind;

pub(super) type Unfused = CubeBackend<CudaRuntime, f32, i32, u8>;
pub(super) type Fused = burn_fusion::Fusion<Unfused>;

pub(super) const DEVICE: CudaDevice = CudaDevice { index: 0 };
const MIB: u64 = 1 << 20;

macro_rules! fused_and_unfused {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "needs a CUDA card"]
            fn fused() {
                super::$test::<$crate::tests::gpu::Fused>();
            }

            #[test]
            #[ignore = "needs a CUDA card"]
            fn unfused() {
                super::$test::<$crate::tests::gpu::Unfused>();
            }
        }
    )*};
}

mod examples;
mod explicit;
mod formats;
mod memory;
mod numbers;
mod races;
mod slices;
mod transport;

fn resident_outputs<B: Backend<Device = CudaDevice>>() -> (Vec<TensorData>, Weights) {
    let (reference, weights) = zoo::<B>(&DEVICE);
    ((0..24).map(|step| reference.forward(step).into_data()).collect(), weights)
}

fn is_fused<B: Backend>() -> bool {
    BackendKind::<CudaRuntime>::is_fused::<B>()
}

fn tolerance(last_bit_may_differ: bool) -> Tolerance {
    if last_bit_may_differ { Tolerance::FUSED } else { Tolerance::NONE }
}

fn rig<B: Backend>() -> Rig<B> {
    Rig::usual(tolerance(is_fused::<B>()))
}

fn assert_agrees<B: Backend>(model: &Zoo<B>, expected: &[TensorData], last_bit_may_differ: bool) {
    let found: Vec<_> = (0..expected.len()).map(|step| model.forward(step).into_data()).collect();
    tolerance(last_bit_may_differ).check(&found, expected, "a zoo");
}
