//! Models and ops against their resident twins.

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::module::AutodiffModule;
use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::{Distribution, Tolerance};
use burn_flex::{Flex, FlexDevice};
use burn_offload_models::Zoo;
use burn_offload_models::decoder::{Decoder, DecoderConfig, KvCache};
use burn_offload_support::testing::Weights;
use cubecl::cuda::CudaDevice;

use super::{DEVICE, MIB, assert_agrees, is_fused, resident_outputs, rig};
use crate::runtime::Runtime;
use crate::tests::{budget, foreign, ops, training, views, wave};
use crate::{Grouping, MemorySize, ModelOptions, Offload, TransportKind, device};

fused_and_unfused!(
    every_op_gives_the_plain_result_and_keeps_it,
    models_of_others_give_the_resident_numbers,
    gradients_are_the_resident_ones,
    every_grouping_gives_the_resident_numbers,
    weights_on_disk_give_the_resident_numbers,
    decoding_gives_the_resident_logits,
    one_row_gives_the_numbers_of_the_cpu,
    ops_that_burn_gets_wrong_are_right,
);

fn every_op_gives_the_plain_result_and_keeps_it<B: Backend>() {
    ops::check_all(&rig::<B>(), &ops::CUBECL);
}

fn ops_that_burn_gets_wrong_are_right<B: Backend>() {
    views::check_on_cubecl::<B>();
    views::check_long_sums::<B>();
}

fn models_of_others_give_the_resident_numbers<B: Backend>() {
    foreign::check_all(&rig::<B>());
}

fn gradients_are_the_resident_ones<B: Backend>() {
    crate::tests::with_burns_kernels::<B>(|| {
        training::check_gradients::<B, NoCheckpointing>(&rig())
    });
}

/// Fusion rounds a multiply and an add once, unless a streamed bias cuts the chain between them.
fn is_cut_inside_norms<B: Backend>(offload: &Offload<B>) -> bool {
    is_fused::<B>() && offload.report().kept_bytes == 0
}

fn every_grouping_gives_the_resident_numbers<B: Backend<Device = CudaDevice>>() {
    let (expected, weights) = resident_outputs::<B>();
    for grouping in [Grouping::Auto, Grouping::Leaf, Grouping::Blocks(2)] {
        for (bytes, prefetch) in [(48_000, true), (80_000, true), (MIB, true), (MIB, false)] {
            let offload =
                Offload::<B>::new(&DEVICE, budget(bytes).with_prefetch(prefetch)).unwrap();
            let loader = offload.with_options(ModelOptions::new().with_grouping(grouping.clone()));
            let model = loader.apply(weights.fill(Zoo::new(&DEVICE))).unwrap();
            let is_cut = is_cut_inside_norms(&offload);
            assert_agrees(&model, &expected, is_cut);

            let report = offload.report();
            assert_eq!(report.transport, TransportKind::Cuda);
            assert!(report.peak_weight_bytes <= bytes && report.failed_pin_bytes == 0, "{report}");
            assert!(Weights::of(&model) == weights);
            assert_agrees(&offload.restore(model).unwrap(), &expected[..1], false);
        }
    }
}

fn weights_on_disk_give_the_resident_numbers<B: Backend<Device = CudaDevice>>() {
    let (expected, weights) = resident_outputs::<B>();
    let folder = tempfile::tempdir().unwrap();
    let config = budget(80_000).with_host_budget(MemorySize::bytes(40_000));
    let config = config.with_spill_folder(folder.path());
    for is_in_place in [true, false] {
        let runtime = Runtime::over(device::open::<B>(&DEVICE).unwrap(), &DEVICE, &config);
        let offload = Offload { runtime: runtime.unwrap() };
        let model = match is_in_place {
            true => offload.load(Zoo::new(&DEVICE), weights.checkpoint_in(folder.path())),
            false => offload.load(Zoo::new(&DEVICE), &mut weights.store()),
        };
        let model = model.unwrap();
        assert_agrees(&model, &expected, false);
        let report = offload.report();
        assert!(
            report.read_bytes > 4 * report.model_bytes && report.failed_pin_bytes == 0,
            "{report}"
        );
    }
}

fn decoding_gives_the_resident_logits<B: Backend<Device = CudaDevice>>() {
    let config = DecoderConfig {
        vocab_size: 32_768,
        hidden_size: 128,
        intermediate_size: 384,
        num_hidden_layers: 4,
        num_attention_heads: 4,
        num_key_value_heads: Some(2),
        ..DecoderConfig::default()
    }
    .architecture()
    .unwrap();
    let weights = Weights::of(&Decoder::<B>::new(&config, &DEVICE));
    let reference = weights.fill(Decoder::<crate::OffloadBackend<B>>::new(&config, &DEVICE));
    let offload = Offload::<B>::new(&DEVICE, budget(17 * MIB)).unwrap();
    let model = offload.load(Decoder::new(&config, &DEVICE), &mut weights.store()).unwrap();
    let mut caches = (KvCache::new(&config), KvCache::new(&config));
    // What docs/numbers.md allows for a chain that a fence ends, in f32.
    let tolerance = crate::tests::rig::Tolerance(if is_fused::<B>() { 4e-4 } else { 0.0 });
    for token in (0..100).map(|step| [step * 301]) {
        let expected = [reference.forward(&token, &mut caches.1).into_data()];
        let found = [model.forward(&token, &mut caches.0).into_data()];
        tolerance.check(&found, &expected, &format!("token {token:?}"));
    }
    assert_eq!(offload.report().row_lookups, 100);
}

/// The plain backend is no reference here, as with autotune it can be wrong itself.
fn one_row_gives_the_numbers_of_the_cpu<B: Backend<Device = CudaDevice>>() {
    /// Products may be made in TF32.
    const TOLERANCE: f32 = 2e-3;
    let config = LinearConfig::new(576, 576).with_bias(false).with_layout(LinearLayout::Col);
    let reference = config.init::<Flex>(&FlexDevice);
    let x = Tensor::<Flex, 2>::random([1, 576], Distribution::Normal(0.0, 1.0), &FlexDevice);
    let expected = (reference.forward(x.clone()) + x.clone()).into_data();

    let offload = Offload::<B>::new(&DEVICE, budget(4 * MIB)).unwrap();
    let model = offload.load(config.init(&DEVICE), &mut Weights::of(&reference).store()).unwrap();
    let x = Tensor::<_, 2>::from_data(x.into_data(), &DEVICE);
    for _ in 0..4 {
        let found = (model.forward(x.clone()) + x.clone()).into_data();
        found.assert_approx_eq::<f32>(&expected, Tolerance::absolute(TOLERANCE));
    }

    // Neither operand is a weight here, as in `q · kᵀ` while decoding.
    fn scores<B: Backend>() -> TensorData {
        (wave::<B, 2>([1, 576], 0).matmul(wave([576, 576], 1).transpose()) / 576.0).into_data()
    }
    for _ in 0..4 {
        let found = scores::<crate::OffloadBackend<B>>();
        found.assert_approx_eq::<f32>(&scores::<Flex>(), Tolerance::absolute(TOLERANCE));
    }

    // The backward pass transposes a row-major weight.
    let config = config.with_layout(LinearLayout::Row);
    let reference = config.init::<Flex>(&FlexDevice);
    let model = offload.load(config.init(&DEVICE), &mut Weights::of(&reference).store()).unwrap();
    let expected = gradient(reference);
    for _ in 0..4 {
        gradient(model.clone()).assert_approx_eq::<f32>(&expected, Tolerance::absolute(TOLERANCE));
    }
}

fn gradient<B: Backend>(linear: Linear<B>) -> TensorData {
    let x = wave::<Autodiff<B>, 2>([1, 576], 0).require_grad();
    let y = Linear::<Autodiff<B>>::from_inner(linear).no_grad().forward(x.clone() * 2.0);
    x.grad(&(y * wave([1, 576], 1)).sum().backward()).unwrap().into_data()
}
