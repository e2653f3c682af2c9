//! The wgpu transport, for which a software Vulkan driver will do.

use burn::prelude::*;
use burn_cubecl::CubeBackend;
use cubecl::Runtime;
use cubecl::client::ComputeClient;
use cubecl::wgpu::WgpuRuntime;

use super::rig::{Rig, Tolerance};
use crate::device::cube::BackendKind;
use crate::{MemorySize, Offload, OffloadBackend, OffloadConfig, TransportKind};

type Kind = BackendKind<WgpuRuntime>;
type Unfused = CubeBackend<WgpuRuntime, f32, i32, u32>;
type Fused = burn_fusion::Fusion<Unfused>;

const MIB: u64 = 1 << 20;

macro_rules! fused_and_unfused {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "needs a wgpu adapter"]
            fn fused() {
                $crate::tests::wgpu::start();
                super::$test::<$crate::tests::wgpu::Fused>();
            }

            #[test]
            #[ignore = "needs a wgpu adapter"]
            fn unfused() {
                $crate::tests::wgpu::start();
                super::$test::<$crate::tests::wgpu::Unfused>();
            }
        }
    )*};
}

mod explicit;
mod failures;
mod numbers;
mod races;
mod transport;

/// Tests share the device, so none may let the plain backend start it.
pub(crate) fn start() {
    OffloadBackend::<Unfused>::name(&Default::default());
}

pub(crate) fn client() -> ComputeClient<WgpuRuntime> {
    start();
    WgpuRuntime::client(&Default::default())
}

/// With weights in host buffers, which a software driver's unified memory would not have by default.
fn in_ram(config: OffloadConfig) -> OffloadConfig {
    let names_one = !serde_json::to_value(&config).unwrap()["host_budget"].is_null();
    if names_one { config } else { config.with_host_budget(MemorySize::bytes(512 * MIB)) }
}

fn open<B: Backend>(config: OffloadConfig) -> Offload<B> {
    let offload = Offload::new(&Default::default(), in_ram(config)).unwrap();
    assert_eq!(offload.report().transport, TransportKind::Wgpu);
    offload
}

/// For a small model in two budgets. Under Fusion a fence can part a multiply from its add, which a
/// GPU would have rounded once.
fn across_budgets<B: Backend>() -> Tolerance {
    if Kind::is_fused::<B>() { Tolerance(1e-5) } else { Tolerance::NONE }
}

fn rig<B: Backend>() -> Rig<B> {
    let tolerance = if Kind::is_fused::<B>() { Tolerance::FUSED } else { Tolerance::NONE };
    Rig { open: Box::new(open), tolerance }
}
