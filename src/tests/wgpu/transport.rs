//! Which way weights take, and where they rest.

use burn::prelude::*;
use burn_offload_models::{StackConfig, Zoo};
use burn_offload_support::testing::alone::alone;
use burn_offload_support::testing::{Weights, assert_same_steps, zoo};
use cubecl::wgpu::WgpuDevice;

use super::{Fused, MIB, Unfused, open, start};
use crate::tests::rig::{Rig, Tolerance};
use crate::tests::{any_gpu, budget, wave};
use crate::{Offload, OffloadBackend, OffloadConfig, TransportKind};

const STACK: StackConfig = StackConfig { blocks: 4, width: 128, hidden: 128 };

#[test]
#[ignore = "needs a wgpu adapter"]
fn a_model_of_the_decorator_may_be_made_before_the_offload() {
    alone(|| {
        let model = STACK.init::<OffloadBackend<Fused>>(&Default::default());
        model.forward(wave([1, 128], 0)).into_data();
        open::<Fused>(budget(MIB));
    });
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn a_device_that_was_started_before_gets_writes_and_the_report_says_so() {
    alone(|| {
        let device = Default::default();
        let (reference, weights) = zoo::<Unfused>(&device);
        let offload = Offload::<Unfused>::new(&device, budget(48_000)).unwrap();
        let model = offload.load(Zoo::new(&device), &mut weights.store()).unwrap();
        assert_same_steps(&model, &reference, 8);
        let report = offload.report();
        assert_eq!(report.transport, TransportKind::WgpuWrites);
        assert!(report.limit.contains("before anything else uses the device"), "{report}");

        any_gpu::check_slices(&Rig::<Unfused>::usual(Tolerance::NONE));
        any_gpu::check_threads_in_a_tight_budget(&Rig::<Fused>::usual(Tolerance::FUSED));
    });
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn weights_from_a_store_or_a_file_rest_in_host_buffers() {
    start();
    let (device, folder) = (Default::default(), tempfile::tempdir().unwrap());
    let weights = Weights::of(&STACK.init::<Unfused>(&device));
    for is_from_file in [false, true] {
        let offload = open::<Unfused>(budget(200_000));
        let model = match is_from_file {
            true => offload.load(STACK.init(&device), weights.checkpoint_in(folder.path())),
            false => offload.load(STACK.init(&device), &mut weights.store()),
        };
        let model = model.unwrap();
        (0..6).for_each(|step| drop(model.forward(wave([1, 128], step)).into_data()));
        let report = offload.report();
        assert!(report.pinned_bytes > report.model_bytes / 2, "{report}");
        assert_eq!((report.pinned_bytes, report.failed_pin_bytes), (report.host_bytes, 0));
    }
}

#[test]
#[ignore = "needs a software adapter for wgpu"]
fn unified_memory_holds_no_weight_twice_and_gives_an_automatic_budget() {
    let offload = Offload::<Unfused>::new(&WgpuDevice::Cpu, OffloadConfig::new()).unwrap();
    let model = offload.apply(STACK.init(&WgpuDevice::Cpu)).unwrap();
    for _ in 0..4 {
        model.forward(Tensor::ones([1, 128], &WgpuDevice::Cpu)).into_data();
    }
    let report = offload.report();
    assert_eq!((report.host_bytes, report.models[0].offloaded_bytes), (0, 0), "{report}");
    assert!(report.device_total_bytes.is_some());
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn a_missing_gpu_is_an_error() {
    let Err(error) = Offload::<Unfused>::new(&WgpuDevice::DiscreteGpu(99), budget(MIB)) else {
        panic!("there is no such GPU");
    };
    assert!(error.to_string().contains("wgpu has no such GPU"), "{error}");
}
