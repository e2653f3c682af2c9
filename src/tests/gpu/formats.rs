//! Packed and quantized weights on a real card.

use burn::module::Quantizer;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::quantization::{Calibration, QuantScheme, QuantValue};
use burn_offload_models::{Stack, StackConfig, Zoo};
use burn_offload_support::testing::{Weights, formats, scheme, zoo};
use cubecl::cuda::CudaDevice;

use super::{DEVICE, MIB, assert_agrees, is_fused};
use crate::tests::budget;
use crate::{ModelOptions, Offload, StorageFormat};

fused_and_unfused!(
    every_format_gives_the_numbers_of_its_rounded_weights,
    quantized_weights_give_the_resident_numbers,
);

fn every_format_gives_the_numbers_of_its_rounded_weights<B: Backend<Device = CudaDevice>>() {
    let (_, weights) = zoo::<B>(&DEVICE);
    for (format, bytes) in formats().into_iter().flat_map(|it| [(it, 64_000), (it, MIB)]) {
        let offload = Offload::<B>::new(&DEVICE, budget(bytes)).unwrap();
        let options = ModelOptions::new().with_storage(format).with_default_exemptions(false);
        let model =
            offload.with_options(options).load(Zoo::new(&DEVICE), &mut weights.store()).unwrap();
        let rounded = Weights::of(&model);
        assert!(format != StorageFormat::Lossless || rounded == weights);
        let reference = rounded.fill(Zoo::<B>::new(&DEVICE));
        let expected: Vec<_> = (0..8).map(|step| reference.forward(step).into_data()).collect();
        // An expansion ends a chain wherever a weight is used.
        assert_agrees(&model, &expected, is_fused::<B>());
        let report = offload.report();
        assert!(
            report.peak_weight_bytes <= bytes && report.stored_bytes < report.model_bytes,
            "{report}"
        );
    }
}

fn quantized_weights_give_the_resident_numbers<B: Backend<Device = CudaDevice>>() {
    let config = StackConfig { blocks: 12, width: 96, hidden: 160 };
    let weights = Weights::of(&config.init::<B>(&DEVICE));
    let input = Tensor::<B, 2>::random([8, 96], Distribution::Default, &DEVICE);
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
        let expected =
            run(&quantized(weights.fill(config.init::<B>(&DEVICE)), scheme), input.to_data());
        assert!(expected[0].iter::<f32>().all(f32::is_finite));
        let offload = Offload::<B>::new(&DEVICE, budget(200_000)).unwrap();
        let model = offload.apply(quantized(weights.fill(config.init(&DEVICE)), scheme)).unwrap();
        for step in 0..6 {
            assert!(run(&model, input.to_data()) == expected, "step {step} of {scheme:?}");
        }
        let report = offload.report();
        assert!(report.peak_weight_bytes <= 200_000 && report.transfers > 24, "{report}");
    }
}
