//! Slices, tiles and the cache.

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::module::linear;
use burn::tensor::{DType, Distribution};
use burn_offload_support::routing::skewed;
use cubecl::cuda::CudaDevice;

use super::{DEVICE, MIB, rig};
use crate::tests::spy::{self, Fences};
use crate::tests::{any_gpu, budget};
use crate::{Kernels, Offload, OffloadBackend};

fused_and_unfused!(they_give_the_resident_numbers_in_every_format, they_need_the_release_fence);

fn they_give_the_resident_numbers_in_every_format<B: Backend>() {
    any_gpu::check_slices(&rig::<B>());
}

/// This crate's kernel sums in the same order for any width, so its tiles change no bit.
fn they_need_the_release_fence<B: Backend<Device = CudaDevice>>() {
    const WIDTH: usize = 1024;
    fn bf16<B: Backend<Device = CudaDevice>, const D: usize>(
        shape: [usize; D],
        size: f64,
    ) -> Tensor<B, D> {
        Tensor::<B, D>::random(shape, Distribution::Normal(0.0, size), &DEVICE).cast(DType::BF16)
    }
    let tokens = std::env::var("RACE_TEST_TOKENS").map_or(1 << 18, |it| it.parse().unwrap());
    let input = bf16::<OffloadBackend<B>, 2>([tokens, WIDTH], 1.0);
    let weights = (
        Param::from_tensor(bf16([7, WIDTH, WIDTH], 0.03)),
        Param::from_tensor(bf16([WIDTH, 8 * WIDTH + 24], 0.03)),
    );
    let bias = bf16([8 * WIDTH + 24], 1.0);
    let forward = |(experts, head): &(Param<Tensor<_, 3>>, Param<Tensor<_, 2>>)| {
        let expert = |index| experts.val().narrow(0, index, 1).squeeze_dim(0);
        let chosen = skewed([1, 7, 4], 0.5, 0).take(6).flatten().flatten();
        let mixed = chosen.fold(input.clone(), |x, index| linear(x, expert(index), None));
        let logits = linear(input.clone(), head.val(), Some(bias.clone()));
        // The last rows are computed last.
        [mixed, logits].map(|output| output.narrow(0, tokens - 256, 256).into_data())
    };
    OffloadBackend::<B>::set_kernels(&DEVICE, Kernels::Own);
    let expected = forward(&weights);
    assert!(expected.iter().all(|it| it.iter::<f32>().all(f32::is_finite)));
    let wrong_steps = |offload: Offload<B>| {
        let model = offload.apply(weights.clone()).unwrap();
        let outputs = [(); 6].map(|()| forward(&model));
        [0, 1].map(|part| outputs.iter().filter(|found| found[part] != expected[part]).count())
    };
    let config = budget(6 * MIB);
    let [fenced, unfenced] =
        [Offload::new(&DEVICE, config.clone()).unwrap(), spy::offload(Fences::Ignored, &config)]
            .map(wrong_steps);
    OffloadBackend::<B>::set_kernels(&DEVICE, Kernels::Auto);
    assert!(fenced == [0, 0] && !unfenced.contains(&0), "wrong steps: {fenced:?} and {unfenced:?}");
}
