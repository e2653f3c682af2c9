//! The driver's own figure for the card, which these tests need to themselves.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use burn::prelude::*;
use burn::tensor::Distribution;
use burn_offload_models::{Stack, StackConfig};
use burn_offload_support::resident_memory;
use cubecl::cuda::CudaDevice;

use super::{DEVICE, MIB, rig};
use crate::tests::abuse::stumble;
use crate::tests::rig::Rig;
use crate::tests::soak::soak;
use crate::tests::spy::{self, Fences};
use crate::tests::{budget, wave};
use crate::{MemorySize, ModelOptions, Offload, OffloadBackend, StorageFormat};

/// The driver hands memory out in large pieces.
const SLACK: u64 = 80 * MIB;

fused_and_unfused!(
    memory_goes_back_to_the_driver,
    it_does_after_a_panic_inside_an_op,
    short_lived_threads_leave_no_pools_behind,
    nothing_grows_in_a_soak,
    an_expansion_that_finds_the_card_full_is_an_error,
);

fn used<B: Backend>(offload: &Offload<B>) -> u64 {
    offload.report().device_used_bytes.unwrap()
}

fn memory_goes_back_to_the_driver<B: Backend<Device = CudaDevice>>() {
    let config = StackConfig { blocks: 8, width: 4096, hidden: 4096 };
    let offload = Offload::<B>::new(&DEVICE, budget(1100 * MIB)).unwrap();
    let input = Tensor::<OffloadBackend<B>, 2>::random([16, 4096], Distribution::Default, &DEVICE);
    let used = || used(&offload);
    let model = config.init::<OffloadBackend<B>>(&DEVICE);
    let expected = model.forward(input.clone()).into_data();
    let run = |model: &Stack<_>| {
        (0..4).for_each(|_| assert!(model.forward(input.clone()).into_data() == expected));
    };

    let resident = used();
    let model = offload.apply(model).unwrap();
    assert!(used() + 1024 * MIB <= resident + SLACK, "{} after {resident}", used());
    run(&model);
    let full = used();
    let assert_holds = |mebibytes: u64| {
        let expected = full - (1024 - mebibytes) * MIB;
        assert!(used() <= expected + SLACK, "{} is in use, not {expected}", used());
    };
    offload.set_weight_budget(MemorySize::bytes(300 * MIB)).unwrap();
    assert_holds(300);
    run(&model);
    assert_holds(300);
    offload.release();
    assert_holds(0);
    run(&model);
    drop(model);
    assert_holds(0);
}

fn it_does_after_a_panic_inside_an_op<B: Backend<Device = CudaDevice>>() {
    let config = StackConfig { blocks: 8, width: 4096, hidden: 4096 };
    let offload = Offload::<B>::new(&DEVICE, budget(300 * MIB)).unwrap();
    let model = offload.apply(config.init::<OffloadBackend<B>>(&DEVICE)).unwrap();
    let stumble_and_release = || {
        catch_unwind(AssertUnwindSafe(|| stumble(&model, config.width))).unwrap_err();
        offload.release();
        used(&offload)
    };
    let first = stumble_and_release();
    for _ in 0..8 {
        let later = stumble_and_release();
        assert!(later <= first + SLACK, "{later} after {first}");
    }
}

fn an_expansion_that_finds_the_card_full_is_an_error<B: Backend<Device = CudaDevice>>() {
    let offload = Offload::<B>::new(&DEVICE, budget(2048 * MIB)).unwrap();
    let loader = offload.with_options(ModelOptions::new().with_storage(StorageFormat::Fp8E4m3));
    let weight = burn::module::Param::from_tensor(Tensor::<_, 2>::full([16_384; 2], 0.5, &DEVICE));
    let model = loader.apply([weight]).unwrap();
    // A column needs the whole weight, where a row would be expanded alone.
    let corner = || (model[0].val().narrow(1, 0, 1) * 2.0).narrow(0, 0, 1).try_into_data();
    let expected = TensorData::from([[1.0f32]]);
    assert_eq!(corner().unwrap(), expected);

    offload.runtime.core.free_pool();
    let report = offload.report();
    let free = report.device_total_bytes.unwrap() - report.device_used_bytes.unwrap();
    let stream = cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
    let ballast = stream.alloc_zeros::<u8>((free - 400 * MIB) as usize).unwrap();
    let error = corner().unwrap_err().to_string();
    assert!(error.contains("expanding `0`") && error.contains("out of memory"), "{error}");

    drop(ballast);
    stream.synchronize().unwrap();
    offload.release();
    assert_eq!(corner().unwrap(), expected);
}

fn short_lived_threads_leave_no_pools_behind<B: Backend<Device = CudaDevice>>() {
    const AT_ONCE: usize = 4;
    const REQUESTS: usize = 200;
    /// CubeCL keeps up to 128 streams, and the driver takes half a MiB for each.
    const STREAMS: u64 = 64 * MIB;
    let config = StackConfig { blocks: 6, width: 256, hidden: 1024 };
    let (offload, tolerance) =
        (Offload::<B>::new(&DEVICE, budget(4 * MIB)).unwrap(), rig::<B>().tolerance);
    let model = config.init::<OffloadBackend<B>>(&DEVICE);
    let serve = |model: &Stack<OffloadBackend<B>>| {
        model.forward(wave([8, 256], 0).repeat_dim(0, 512)).narrow(0, 0, 8).into_data()
    };
    let expected = [serve(&model)];
    let model = offload.apply(model).unwrap();

    let round = |_| {
        let threads =
            [(); AT_ONCE].map(|()| model.clone()).map(|it| thread::spawn(move || serve(&it)));
        for thread in threads {
            tolerance.check(&[thread.join().unwrap()], &expected, "a request");
        }
        // The next op on a weight frees the pools of the threads that have ended.
        serve(&model);
        used(&offload)
    };
    serve(&model);
    let idle = used(&offload);
    let rises = Vec::from_iter((0..REQUESTS / AT_ONCE).map(|it| round(it).saturating_sub(idle)));
    assert!(
        rises.iter().all(|&it| it <= STREAMS + SLACK),
        "after each round, the driver's figure had risen by so many MiB: {:?}",
        Vec::from_iter(rises.iter().map(|it| it / MIB))
    );
}

fn nothing_grows_in_a_soak<B: Backend<Device = CudaDevice>>() {
    crate::tests::with_burns_kernels::<B>(|| {
        const ROUNDS: usize = 10;
        const STEPS_IN_A_ROUND: usize = 1000;
        /// Kernels are still being compiled in these.
        const WARM_UP_ROUNDS: usize = 3;
        const HOST_SLACK: u64 = 16 * MIB;

        let open_fences = Arc::new(AtomicUsize::new(0));
        let counted = open_fences.clone();
        let open = Box::new(move |config| spy::offload(Fences::Counted(counted.clone()), &config));
        let figures = soak(&Rig { open, ..rig::<B>() }, ROUNDS, STEPS_IN_A_ROUND, |offload| {
            offload.release();
            (used(offload), resident_memory().unwrap(), open_fences.load(Relaxed))
        });
        println!("Device bytes, host bytes and open fences, after each round: {figures:?}");
        let (device, host, _) = figures[WARM_UP_ROUNDS - 1];
        for &(later_device, later_host, fences) in &figures[WARM_UP_ROUNDS..] {
            assert!(
                later_device <= device + SLACK && later_host <= host + HOST_SLACK && fences == 0
            );
        }
    });
}
