//! The explicit ops in their fast forms.

use std::collections::BTreeMap;
use std::thread;

use burn::prelude::*;
use burn::tensor::{DType, Tolerance};
use burn_flex::Flex;
use burn_offload_support::testing::alone::alone;
use burn_offload_support::testing::{File, values};
use cubecl::cuda::CudaDevice;

use super::{DEVICE, MIB};
use crate::tests::explicit::experts::*;
use crate::tests::explicit::kv_cache::*;
use crate::tests::explicit::pair_rotation::check_pair_rotation;
use crate::tests::spy::{self, Fences};
use crate::tests::{budget, delta};
use crate::{
    Adapter, Kernels, MemorySize, ModelOptions, Offload, OffloadBackend, StorageFormat, ops,
};

fused_and_unfused!(
    attention_over_a_cache_is_right,
    pairs_are_turned_in_one_launch,
    a_delta_net_is_right_in_one_call_for_each_pass,
    experts_with_extras_are_right_wherever_they_lie,
    results_mix_with_burns_ops_on_any_thread,
    experts_have_the_same_bits_wherever_they_lie,
    experts_follow_a_budget_that_moves_and_take_adapters,
    the_fence_is_what_lets_threads_share_a_bank,
);

const BF16: DType = DType::BF16;
/// Of one expert in bf16, with its rows padded.
const EXPERT_BYTES: u64 = 2 * (2 * HIDDEN * 128 + WIDTH * 64) as u64;

/// Runs `test` in a process of its own, since it changes the device's kernels.
fn with_own_kernels<B: Backend<Device = CudaDevice>>(test: impl FnOnce()) {
    alone(|| {
        OffloadBackend::<B>::set_kernels(&DEVICE, Kernels::Own);
        test();
    });
}

/// The kernels that `work` has launched.
fn launches<B: Backend>(offload: &Offload<B>, work: impl FnOnce()) -> BTreeMap<String, u64> {
    let before = offload.report().kernels;
    work();
    let mut after = offload.report().kernels;
    after.iter_mut().for_each(|(name, count)| *count -= before.get(name).unwrap_or(&0));
    after.into_iter().filter(|(_, count)| *count > 0).collect()
}

fn attention_over_a_cache_is_right<B: Backend<Device = CudaDevice>>() {
    with_own_kernels::<B>(|| {
        let offload = Offload::<B>::new(&DEVICE, budget(MIB)).unwrap();
        let twins = CacheTwins::<OffloadBackend<B>>::new;
        for (shape, window, dtype) in [
            ([8, 2, 128], None, BF16),
            ([3, 3, 64], Some(3), DType::F16),
            ([6, 1, 64], Some(60), BF16),
        ] {
            let ran = launches(&offload, || twins(shape, window, dtype).check());
            assert!(ran["cached_attention"] == 8 && ran["store_keys"] == 3, "{ran:?}");
            assert!(!ran.contains_key("burn_attention"), "{ran:?}");
        }
        for (shape, window) in [([8, 2, 64], Some(60)), ([4, 2, 256], None), ([2, 1, 512], Some(3))]
        {
            let ran = launches(&offload, || twins(shape, window, BF16).rich().check());
            assert!(ran["cached_attention"] == 16 && ran["store_keys"] == 6, "{ran:?}");
        }
        // Passes of few tokens alone, as Burn's attention would round f32 to TF32.
        for (shape, dtype) in [
            ([4, 2, 8], DType::F32),
            ([2, 1, 80], BF16),
            ([2, 2, 256], DType::F32),
            ([2, 1, 400], DType::F32),
        ] {
            let mut twins = twins(shape, None, dtype);
            [1, 32, 5].repeat(9).into_iter().for_each(|count| twins.chain(count));
        }
        check_sliding::<OffloadBackend<B>>([2, 1, 64], BF16);
    });
}

fn pairs_are_turned_in_one_launch<B: Backend<Device = CudaDevice>>() {
    with_own_kernels::<B>(|| {
        let offload = Offload::<B>::new(&DEVICE, budget(MIB)).unwrap();
        for (shape, dtype) in
            [([37, 5, 128], BF16), ([9, 3, 70], DType::F16), ([1, 1, 6], DType::F32)]
        {
            let ran = launches(&offload, || check_pair_rotation::<OffloadBackend<B>>(shape, dtype));
            assert_eq!(ran, [("rotate_pairs".into(), 2)].into());
        }
    });
}

fn a_delta_net_is_right_in_one_call_for_each_pass<B: Backend<Device = CudaDevice>>() {
    with_own_kernels::<B>(|| {
        let offload = Offload::<B>::new(&DEVICE, budget(MIB)).unwrap();
        for (keys, values, taps, dtype) in [
            ([2, 128], [4, 128], 4, BF16),
            ([2, 32], [6, 7], 2, DType::F32),
            ([1, 256], [1, 40], 5, DType::F16),
        ] {
            let sizes = delta::Sizes { keys, values, taps, is_as_in_gguf: taps == 2 };
            let ran = launches(&offload, || delta::check::<OffloadBackend<B>>(sizes, dtype));
            assert_eq!(ran, [("gated_delta".into(), 12)].into());
        }
    });
}

fn experts_with_extras_are_right_wherever_they_lie<B: Backend<Device = CudaDevice>>() {
    with_own_kernels::<B>(|| {
        let offload = Offload::<B>::new(&DEVICE, budget(6 * EXPERT_BYTES)).unwrap();
        for (arrangement, dtype) in
            [(Arrangement::Interleaved, BF16), (Arrangement::Stacked, DType::F32)]
        {
            let resident = || arrangement.layer::<OffloadBackend<B>>(dtype).with_extras(dtype);
            let ran = launches(&offload, || check_experts(&resident(), dtype, "one by one"));
            assert_eq!(ran["route"], 6, "{ran:?}");
            let offloaded = offload.apply(resident()).unwrap();
            let ran = launches(&offload, || check_experts(&offloaded, dtype, "from a bank"));
            assert_eq!(ran, ["copy_extras", "routed_experts"].map(|it| (it.into(), 6)).into());
        }
        for (shape, dtype) in [([1, 2048], BF16), ([5, 70], DType::F32)] {
            let ran = launches(&offload, || check_shared_expert::<OffloadBackend<B>>(shape, dtype));
            assert_eq!(ran, [("add_shared_expert".into(), 1)].into());
        }
    });
}

fn results_mix_with_burns_ops_on_any_thread<B: Backend<Device = CudaDevice>>() {
    with_own_kernels::<B>(|| {
        fn chain<B: Backend>(x: Tensor<B, 2>, gain: Tensor<B, 1>) -> Tensor<B, 2> {
            // Burn may work in place on a tensor that it takes to have no other owner.
            let (sum, normed) = ops::add_rms_norm(x.clone(), x.clone().sin(), gain.clone(), 1e-5);
            let gated = ops::swiglu(normed.clone() + 1.0, normed.clone());
            ops::rms_norm(gated * sum.clone(), gain.clone(), 1e-5)
                + sum
                + normed
                + x * gain.unsqueeze()
        }
        fn on_threads<B: Backend>() -> TensorData {
            let from = |shape: &[usize]| values(1, shape, DType::F32);
            let gain = Tensor::<B, 1>::from_data(from(&[96]), &B::Device::default());
            let start = Tensor::<B, 2>::from_data(from(&[5, 96]), &gain.device());
            let step = |x, _| {
                let (x, gain) = (ops::rms_norm(x, gain.clone(), 1e-5), gain.clone());
                thread::spawn(move || ops::rms_norm(chain(x, gain.clone()), gain, 1e-5))
                    .join()
                    .unwrap()
            };
            (0..3).fold(start, step).into_data()
        }
        let offload = Offload::<B>::new(&DEVICE, budget(MIB)).unwrap();
        let ran = launches(&offload, || {
            let (found, expected) = (on_threads::<OffloadBackend<B>>(), on_threads::<Flex>());
            found.assert_approx_eq::<f32>(&expected, Tolerance::absolute(1e-3));
        });
        assert_eq!(ran, [("rms_norm".into(), 12), ("apply_gate".into(), 3)].into());
    });
}

const STEPS: [usize; 12] = [40, 1, 1, 1, 2, 1, 300, 1, 1, 8, 9, 1];

fn steps<B: Backend>(layer: &ExpertLayer<B>, dtype: DType) -> Vec<TensorData> {
    let outputs = (0..).zip(STEPS).map(|(step, tokens)| layer.forward(step, tokens, dtype));
    Vec::from_iter(outputs).into_iter().map(Tensor::into_data).collect()
}

fn experts_have_the_same_bits_wherever_they_lie<B: Backend<Device = CudaDevice>>() {
    with_own_kernels::<B>(|| {
        let dtypes = [BF16, DType::F32, BF16, DType::F16];
        for (arrangement, dtype) in Arrangement::ALL.into_iter().zip(dtypes) {
            let resident = arrangement.layer::<OffloadBackend<B>>(dtype);
            check_experts(&resident, dtype, &format!("{arrangement:?}"));
            for format in [StorageFormat::Native, StorageFormat::Lossless, StorageFormat::Fp8E4m3] {
                let (folder, mut outputs) = (tempfile::tempdir().unwrap(), Vec::new());
                let expert = EXPERT_BYTES * dtype.size() as u64 / 2;
                for (experts, is_on_disk) in
                    [(40, false), (6, false), (2, false), (3, true), (40, true)]
                {
                    let mut config = budget(experts * expert).with_spill_folder(folder.path());
                    if is_on_disk {
                        config = config.with_host_budget(MemorySize::bytes(expert));
                    }
                    let offload = spy::offload::<B>(Fences::Counted(Default::default()), &config);
                    let loader = offload.with_options(ModelOptions::new().with_storage(format));
                    let layer = loader.apply(arrangement.layer(dtype)).unwrap();
                    let ran = launches(&offload, || outputs.push(steps(&layer, dtype)));
                    let (report, case) =
                        (offload.report(), (arrangement, format, experts, is_on_disk));
                    // A bank needs no RAM if the device holds every expert.
                    match is_on_disk && report.stored_bytes > experts * expert {
                        true => assert!(ran["one_expert"] > 0 && report.read_bytes > 0, "{case:?}"),
                        false => {
                            assert_eq!(ran, [("routed_experts".into(), 12)].into(), "{case:?}")
                        }
                    }
                    assert!(report.peak_weight_bytes <= experts * expert, "{case:?}: {report}");
                    assert!(outputs[0] == outputs[outputs.len() - 1], "{case:?}");
                }
                let is_exact = format != StorageFormat::Fp8E4m3;
                assert_eq!(
                    outputs[0] == steps(&resident, dtype),
                    is_exact,
                    "{arrangement:?} {format:?}"
                );
            }
        }
    });
}

fn experts_follow_a_budget_that_moves_and_take_adapters<B: Backend<Device = CudaDevice>>() {
    with_own_kernels::<B>(|| {
        let offload = Offload::<B>::new(&DEVICE, budget(5 * EXPERT_BYTES)).unwrap();
        let mut layer = offload.apply(Arrangement::Separate.layer(BF16)).unwrap();
        let expected = steps(&layer, BF16);
        let report = offload.report();
        assert!(report.cache_hit_rate.is_some_and(|it| (0.1..0.9).contains(&it)), "{report}");
        for experts in [20, 3, 8] {
            // The ops before it are still queued when their bank goes.
            let queued = layer.forward(6, STEPS[6], BF16);
            offload.set_weight_budget(MemorySize::bytes(experts * EXPERT_BYTES)).unwrap();
            assert!(offload.report().weight_bytes <= experts * EXPERT_BYTES);
            assert!(steps(&layer, BF16) == expected && queued.into_data() == expected[6]);
        }
        offload.release();
        assert_eq!(offload.report().weight_bytes, 0);
        assert!(steps(&layer, BF16) == expected);

        let file = tempfile::NamedTempFile::new().unwrap();
        let factors = [
            ("separate.4.1.lora_A.weight", [2, WIDTH]),
            ("separate.4.1.lora_B.weight", [HIDDEN, 2]),
        ];
        let with = |file: File, (name, shape): (_, [_; 2])| {
            file.with(name, &values(1, &shape, DType::F32))
        };
        factors.into_iter().fold(File::default(), with).write(&file);
        let adapter = offload.add_adapter(&mut layer, &Adapter::open(&file).unwrap(), 0.0).unwrap();
        check_experts(&layer, BF16, "with an adapter of no strength");
        let plain = layer.forward(0, 40, BF16).into_data();
        adapter.set_strength(4.0).unwrap();
        assert!(layer.forward(0, 40, BF16).into_data() != plain);
    });
}

fn the_fence_is_what_lets_threads_share_a_bank<B: Backend<Device = CudaDevice>>() {
    with_own_kernels::<B>(|| {
        // In f32 a long pass runs for many milliseconds, during which the other thread would evict.
        let copies = std::env::var("RACE_TEST_TOKENS").map_or(200, |_| 1);
        let wrong_passes = |offload: Offload<B>| {
            let layer = offload.apply(Arrangement::Stacked.layer(DType::F32)).unwrap();
            let long = inputs(0, 300, DType::F32).map(|it| it.repeat_dim(0, copies));
            let short = Vec::from_iter((1..60).map(|step| inputs(step, 1, DType::F32)));
            let run = |layer: ExpertLayer<_>, passes: Vec<[Tensor<_, 2>; 2]>| {
                let outputs = Vec::from_iter(passes.into_iter().map(|it| layer.run(it, true)));
                Vec::from_iter(outputs.into_iter().map(Tensor::into_data))
            };
            let [long, short] = [vec![long; 24], short].map(|passes| {
                let (layer, expected) = (layer.clone(), run(layer.clone(), passes.clone()));
                move || {
                    let found = run(layer.clone(), passes.clone());
                    std::iter::zip(&found, &expected).filter(|(found, it)| found != it).count()
                }
            });
            assert_eq!(offload.report().cache_bytes / (2 * EXPERT_BYTES), PER_TOKEN as u64);
            let long = thread::spawn(long);
            // The short passes could all end before the first long one has planned, so they repeat.
            let mut wrong = short();
            while !long.is_finished() {
                wrong += short();
            }
            wrong + long.join().unwrap()
        };
        // The cache holds exactly one token's choice.
        let config = budget(2 * EXPERT_BYTES * PER_TOKEN as u64 + 40_000);
        assert_eq!(wrong_passes(Offload::new(&DEVICE, config.clone()).unwrap()), 0);
        if copies > 1 {
            assert!(wrong_passes(spy::offload(Fences::Ignored, &config)) > 0);
        }
    });
}
