//! Checks that CUDA and wgpu share.

use std::thread;

use burn::module::Quantizer;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::quantization::{Calibration, QuantScheme, QuantValue};
use burn_offload_models::{Stack, StackConfig, Zoo};
use burn_offload_support::routing::skewed;
use burn_offload_support::testing::{Weights, formats, scheme, zoo};

use super::budget;
use super::rig::{Rig, Tolerance};
use super::subjects::{Divided, PICKS, Subject};
use crate::{ModelOptions, StorageFormat};

fn outputs<B: Backend>(model: &Zoo<B>, steps: usize) -> Vec<TensorData> {
    (0..steps).map(|step| model.forward(step).into_data()).collect()
}

/// Each format must give the numbers of its rounded weights.
pub(super) fn check_formats<B: Backend>(rig: &Rig<B>) {
    let device = Default::default();
    let (_, weights) = zoo::<B>(&device);
    for (format, bytes) in formats().into_iter().flat_map(|it| [(it, 64_000), (it, 1 << 20)]) {
        let offload = (rig.open)(budget(bytes));
        let options = ModelOptions::new().with_storage(format).with_default_exemptions(false);
        let model =
            offload.with_options(options).load(Zoo::new(&device), &mut weights.store()).unwrap();
        let rounded = Weights::of(&model);
        assert!(format != StorageFormat::Lossless || rounded == weights);
        let expected = outputs(&rounded.fill(Zoo::<B>::new(&device)), 8);
        rig.tolerance.check(&outputs(&model, 8), &expected, &format!("{format:?}"));
        let report = offload.report();
        assert!(
            report.peak_weight_bytes <= bytes && report.stored_bytes < report.model_bytes,
            "{report}"
        );
    }
}

pub(super) fn check_quantized<B: Backend>(rig: &Rig<B>) {
    let config = StackConfig { blocks: 12, width: 96, hidden: 160 };
    let weights = Weights::of(&config.init::<B>(&Default::default()));
    let input = Tensor::<B, 2>::random([8, 96], Distribution::Default, &Default::default());
    fn run<B: Backend>(model: &Stack<B>, input: TensorData) -> [TensorData; 2] {
        let input = Tensor::<B, 2>::from_data(input, &model.devices()[0]);
        [model.forward(input.clone()), input.matmul(model.blocks[5].up.weight.val())]
            .map(Tensor::into_data)
    }
    fn quantized<B: Backend>(mut model: Stack<B>, scheme: QuantScheme) -> Stack<B> {
        let mut quantizer = Quantizer { calibration: Calibration::MinMax, scheme };
        for block in &mut model.blocks {
            block.up = block.up.clone().quantize_weights(&mut quantizer);
            block.down = block.down.clone().quantize_weights(&mut quantizer);
        }
        model
    }

    for scheme in [scheme(QuantValue::Q8S, None), scheme(QuantValue::Q4S, Some(32))] {
        let expected = run(
            &quantized(weights.fill(config.init::<B>(&Default::default())), scheme),
            input.to_data(),
        );
        assert!(expected[0].iter::<f32>().all(f32::is_finite));
        let offload = (rig.open)(budget(200_000));
        let model = offload
            .apply(quantized(weights.fill(config.init(&Default::default())), scheme))
            .unwrap();
        for step in 0..6 {
            assert!(run(&model, input.to_data()) == expected, "step {step} of {scheme:?}");
        }
        let report = offload.report();
        assert!(report.peak_weight_bytes <= 200_000 && report.transfers > 24, "{report}");
    }
}

/// Slices, tiles and the cache, in every format.
pub(super) fn check_slices<B: Backend>(rig: &Rig<B>) {
    const BUDGET: u64 = 36_000;
    let (weights, folder) = (Divided::weights::<B>(), tempfile::tempdir().unwrap());
    let checkpoint = weights.checkpoint_in(folder.path());
    for format in [StorageFormat::Native].into_iter().chain(formats()) {
        let offload = (rig.open)(budget(BUDGET));
        let loader = offload.with_options(ModelOptions::new().with_storage(format));
        let model = loader.load(Divided::init(), &checkpoint).unwrap();
        let reference = Weights::of(&model).fill(Divided::init::<B>());
        for (step, routing) in skewed([1, PICKS, 2], 1.0, 0).take(24).enumerate() {
            let found = Divided::run(&model, step, &routing[0]).into_data();
            let expected = Divided::run(&reference, step, &routing[0]).into_data();
            // A tile can get another kernel than its whole matrix.
            Tolerance::FUSED.check(&[found], &[expected], &format!("{format:?}, step {step}"));
        }
        let report = offload.report();
        assert!(report.peak_weight_bytes <= BUDGET && report.cache_hit_rate.is_some(), "{report}");
    }
}

pub(super) fn check_threads_in_a_tight_budget<B: Backend>(rig: &Rig<B>) {
    let (device, tolerance) = (Default::default(), rig.tolerance);
    let (reference, weights) = zoo::<B>(&device);
    let (expected, offload) = (outputs(&reference, 24), (rig.open)(budget(48_000)));
    let model = offload.load(Zoo::new(&device), &mut weights.store()).unwrap();
    thread::scope(|scope| {
        for (model, expected) in (0..4).map(|_| (model.clone(), &expected)) {
            scope.spawn(move || tolerance.check(&outputs(&model, 24), expected, "a zoo"));
        }
    });
    assert!(offload.report().peak_weight_bytes <= 48_000);
}
