//! A device that is full or refuses a kernel gives an error, and never a number.

use std::process::Command;
use std::thread;

use burn::prelude::*;
use burn_offload_models::StackConfig;
use burn_offload_support::testing::alone::alone;
use burn_offload_support::testing::{Weights, is_same};
use cubecl::prelude::{CubeCount, CubeDim, cube};
use cubecl::wgpu::WgpuDevice;

use super::{Fused, MIB, Unfused, client, in_ram, open};
use crate::tests::{budget, wave};
use crate::{Offload, OffloadBackend};

fused_and_unfused!(a_tensor_that_does_not_fit_fails_reads_until_a_release);

fn a_tensor_that_does_not_fit_fails_reads_until_a_release<B: Backend>() {
    alone(|| {
        let (config, device) =
            (StackConfig { blocks: 4, width: 64, hidden: 64 }, Default::default());
        let reference = config.init::<B>(&device);
        let offload = open::<B>(budget(60_000));
        let model =
            offload.load(config.init(&device), &mut Weights::of(&reference).store()).unwrap();

        let largest = client().properties().memory.max_page_size as usize;
        let huge = Tensor::<OffloadBackend<B>, 2>::empty([largest / 128, 64], &device);
        // Once the failure is known, an op on a weight panics.
        let read = thread::scope(|scope| {
            let model = model.clone();
            scope.spawn(move || model.forward(huge).narrow(0, 0, 1).try_into_data()).join()
        });
        assert!(!matches!(read, Ok(Ok(_))));
        let error = wave::<OffloadBackend<B>, 1>([4], 0).try_into_data().unwrap_err();
        assert!(error.to_string().contains("out of memory"), "{error}");

        offload.release();
        assert!(is_same(model.forward(wave([2, 64], 0)), reference.forward(wave([2, 64], 0))));
    });
}

/// A software driver's memory is the process's own, so a limit on that fills the device.
#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs a software adapter for wgpu"]
fn a_full_device_lowers_the_budget_for_weights_and_fails_reads_of_activations() {
    type Offloaded = OffloadBackend<Fused>;
    alone(|| {
        let (config, device) =
            (StackConfig { blocks: 12, width: 2048, hidden: 2048 }, WgpuDevice::Cpu);
        let offload = Offload::<Fused>::new(&device, in_ram(budget(64 * MIB))).unwrap();
        let model = offload.apply(config.init(&device)).unwrap();
        let run = || model.forward(Tensor::ones([1, 2048], &device)).try_into_data();
        let expected = [run().unwrap(), run().unwrap()];

        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let kib = status.split_whitespace().skip_while(|&it| it != "VmData:").nth(1).unwrap();
        let limit = format!("--data={}", kib.parse::<u64>().unwrap() * 1024 + 160 * MIB);
        let pid = format!("--pid={}", std::process::id());
        assert!(Command::new("prlimit").args([limit, pid]).status().unwrap().success());

        offload.set_weight_budget(crate::MemorySize::bytes(512 * MIB)).unwrap();
        assert!([run().unwrap(), run().unwrap()] == expected);
        assert!(offload.report().budget_bytes < 384 * MIB);

        let tensors = [(); 8].map(|()| Tensor::<Offloaded, 1>::ones([16 << 20], &device).exp());
        let sum = tensors.iter().map(|it| it.clone().sum()).reduce(Tensor::add).unwrap();
        let error = sum.try_into_data().unwrap_err();
        assert!(error.to_string().contains("out of memory"), "{error}");
    });
}

#[cube(launch)]
fn nothing() {}

#[test]
#[ignore = "needs a wgpu adapter"]
fn a_kernel_that_is_refused_fails_a_read_on_any_thread() {
    alone(|| {
        nothing::launch(&client(), CubeCount::new_single(), CubeDim::new_1d(1 << 20));
        let read = thread::spawn(|| wave::<OffloadBackend<Unfused>, 1>([4], 0).try_into_data());
        let error = read.join().unwrap().unwrap_err();
        assert!(error.to_string().contains("an op failed on the GPU"), "{error}");
    });
}
