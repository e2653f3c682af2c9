//! Memory that is reused under kernels, aliases and other threads.

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::module::linear;
use burn::tensor::{DType, Distribution};
use burn_offload_models::StackConfig;
use burn_offload_support::testing::{Weights, round_to_bf16};
use cubecl::cuda::CudaDevice;

use super::{DEVICE, MIB, rig};
use crate::tests::aliases::check_kept_results;
use crate::tests::spy::{self, Fences};
use crate::tests::{abuse, any_gpu, budget};
use crate::{Kernels, ModelOptions, Offload, OffloadBackend, StorageFormat};

fused_and_unfused!(
    the_release_fence_is_what_keeps_numbers_right,
    it_is_for_this_crates_kernels_too,
    kept_results_do_not_change,
    threads_share_a_tight_budget,
    abuse_changes_no_number,
);

fn the_release_fence_is_what_keeps_numbers_right<B: Backend<Device = CudaDevice>>() {
    const STEPS: usize = 6;
    // Kernels take far longer than copies here, and no matrix keeps its place in the window.
    let config = StackConfig { blocks: 7, width: 1024, hidden: 1024 };
    let weights = Weights::of(&round_to_bf16(config.init::<B>(&DEVICE)));
    // A sanitizer slows kernels so much that far fewer will do.
    let tokens = std::env::var("RACE_TEST_TOKENS").map_or(32_768, |it| it.parse().unwrap());
    let input =
        Tensor::<OffloadBackend<B>, 2>::random([tokens, 1024], Distribution::Default, &DEVICE);

    let wrong_steps = |offload: Offload<B>, format| {
        let loader = offload.with_options(ModelOptions::new().with_storage(format));
        let model = loader.load(config.init(&DEVICE), &mut weights.store()).unwrap();
        let reference = Weights::of(&model).fill(config.init::<OffloadBackend<B>>(&DEVICE));
        let expected = reference.forward(input.clone()).into_data();
        assert!(expected.iter::<f32>().take(1 << 16).all(f32::is_finite));
        let outputs: Vec<_> = (0..STEPS).map(|_| model.forward(input.clone())).collect();
        outputs.into_iter().filter(|output| output.to_data() != expected).count()
    };
    // Each budget has room for three matrices, and for an expansion if there is one. A kernel that
    // reads lossless packing in place would follow the overwritten index out of its buffer.
    let cases = [
        (StorageFormat::Native, Kernels::Auto, 13 * MIB),
        (StorageFormat::Lossless, Kernels::Burn, 9 * MIB),
        (StorageFormat::Fp8Scaled, Kernels::Burn, 7 * MIB + MIB / 2),
        (StorageFormat::Fp8Scaled, Kernels::Auto, 7 * MIB + MIB / 2),
    ];
    for (format, kernels, bytes) in cases {
        OffloadBackend::<B>::set_kernels(&DEVICE, kernels);
        let fenced = wrong_steps(Offload::new(&DEVICE, budget(bytes)).unwrap(), format);
        assert_eq!(fenced, 0, "wrong numbers with the fence, in {format:?} with {kernels:?}");
        let unfenced = wrong_steps(spy::offload(Fences::Ignored, &budget(bytes)), format);
        assert!(unfenced > 0, "no race showed without the fence, in {format:?} with {kernels:?}");
    }
}

/// The tensor memory accelerator reads weights outside the usual order of loads.
fn it_is_for_this_crates_kernels_too<B: Backend<Device = CudaDevice>>() {
    const WIDTH: usize = 1024;
    let bf16 = |shape, size| {
        Tensor::<OffloadBackend<B>, 2>::random(shape, Distribution::Normal(0.0, size), &DEVICE)
            .cast(DType::BF16)
    };
    let tokens = std::env::var("RACE_TEST_TOKENS").map_or(1 << 18, |it| it.parse().unwrap());
    let (input, weights) =
        (bf16([tokens, WIDTH], 1.0), [(); 14].map(|()| Param::from_tensor(bf16([WIDTH; 2], 0.03))));
    let forward = |weights: &[Param<Tensor<_, 2>>; 14]| {
        let output = weights.iter().fold(input.clone(), |x, weight| linear(x, weight.val(), None));
        // The last rows are computed last.
        output.narrow(0, tokens - 256, 256).into_data()
    };
    OffloadBackend::<B>::set_kernels(&DEVICE, Kernels::Own);
    let expected = forward(&weights);
    assert!(expected.iter::<f32>().all(f32::is_finite));
    let wrong_steps = |offload: Offload<B>| {
        let model = offload.apply(weights.clone()).unwrap();
        assert!(offload.report().kernels.contains_key("linear_wgmma"));
        (0..6).filter(|_| forward(&model) != expected).count()
    };
    // It has room for three matrices.
    let config = budget(6 * MIB);
    let wrong =
        [Offload::new(&DEVICE, config.clone()).unwrap(), spy::offload(Fences::Ignored, &config)]
            .map(wrong_steps);
    OffloadBackend::<B>::set_kernels(&DEVICE, Kernels::Auto);
    assert!(wrong[0] == 0 && wrong[1] > 0, "{wrong:?} steps were wrong with the fence and without");
}

fn kept_results_do_not_change<B: Backend<Device = CudaDevice>>() {
    check_kept_results(&Offload::<B>::new(&DEVICE, budget(MIB).with_prefetch(false)).unwrap());
}

fn threads_share_a_tight_budget<B: Backend>() {
    any_gpu::check_threads_in_a_tight_budget(&rig::<B>());
}

fn abuse_changes_no_number<B: Backend>() {
    abuse::check_all(&rig::<B>());
}
