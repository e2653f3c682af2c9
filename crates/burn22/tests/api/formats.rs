//! Packed weights. `val()` expands them on the device, and saving does on the host.

use burn::module::{Module, Param, Quantizer};
use burn::tensor::quantization::{Calibration, QuantScheme, QuantValue, ScaleDtype};
use burn::tensor::{DType, Device, Tensor, TensorData, Tolerance};
use burn_offload_22::{Checkpoint, ModelOptions, StorageFormat};

use crate::{BUDGET, MATRIX_BYTES, Stack, offload, wave};

pub const BLOCKS: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/gguf/blocks.gguf");

fn integers(value: QuantValue) -> StorageFormat {
    let scheme = QuantScheme::default().with_value(value);
    StorageFormat::Quantized(scheme.per_block([16], ScaleDtype::F32))
}

fn blank(shape: [usize; 2]) -> Vec<Param<Tensor<2>>> {
    vec![Param::from_tensor(Tensor::zeros(shape, &Device::default()))]
}

#[test]
fn a_format_that_rounds_is_smaller_and_close_and_restores_to_the_same_bits() {
    for format in [StorageFormat::Bf16, StorageFormat::Fp8Scaled, integers(QuantValue::Q8S)] {
        let (resident, offload) = (Stack::blank(), offload(BUDGET));
        let loader = offload.with_options(ModelOptions::new().with_storage(format));
        let model = loader.apply(resident.clone()).unwrap();
        assert!(offload.report().stored_bytes < 4 * MATRIX_BYTES, "{format:?}");
        for (rounded, exact) in model.layers.iter().zip(&resident.layers) {
            let [rounded, exact] = [rounded, exact].map(|it| it.weight.val().into_data());
            rounded.assert_approx_eq::<f32>(&exact, Tolerance::absolute(0.01));
            assert!(rounded != exact);
        }
        assert!(model.outputs() == offload.restore(model).unwrap().outputs());
    }
}

#[test]
fn the_device_expands_each_format_to_the_bits_of_the_host() {
    use StorageFormat::{F16, Fp8E4m3, Fp8E5m2, Fp8Scaled, Lossless};

    for format in [Lossless, F16, Fp8E4m3, Fp8E5m2, Fp8Scaled, integers(QuantValue::Q4S)] {
        // CUDA pads the rows of the second.
        for shape in [[96, 256], [211, 48]] {
            let values = wave(shape).convert_dtype(DType::BF16).convert_dtype(DType::F32);
            let (offload, model) = (offload(1 << 20), Param::from_data(values, &Device::default()));
            let loader = offload.with_options(ModelOptions::new().with_storage(format));
            let model: Vec<Param<Tensor<2>>> = loader.apply(vec![model]).unwrap();
            let report = offload.report();
            assert!(3 * report.stored_bytes < 2 * report.model_bytes, "{format:?}");
            let saved = blank(shape).load_record(model.clone().into_record());
            assert!(model[0].val().into_data() == saved[0].val().into_data(), "{format:?}");
        }
    }
}

#[test]
fn the_device_expands_ggufs_blocks_to_the_bits_of_the_gguf_package() {
    let file = Checkpoint::open(BLOCKS).unwrap();
    let kinds = Vec::from_iter(file.keys().filter_map(|key| key.strip_suffix(".expanded")));
    assert_eq!(kinds.len(), 20);
    let bits = |values: TensorData| {
        Vec::from_iter(values.iter::<f32>().map(|it| (!it.is_nan()).then_some(it.to_bits())))
    };
    for kind in kinds {
        let renamed =
            Checkpoint::open(BLOCKS).unwrap().with_key_remapping(&format!("^{kind}$"), "0");
        let loader = offload(1 << 20).with_options(ModelOptions::new().allow_unused("."));
        let model = loader.load(blank([6, 256]), renamed.unwrap()).unwrap();
        let expected = TensorData::new(file.values(&format!("{kind}.expanded")).unwrap(), [6, 256]);
        assert!(bits(model[0].val().into_data()) == bits(expected), "{kind}");
    }
}

#[test]
fn weights_that_burn_has_quantized_stream_save_and_load() {
    const TIGHT: u64 = 3 * MATRIX_BYTES;
    let scheme = QuantScheme::default();
    let in_blocks = scheme.with_value(QuantValue::Q4S).per_block([16], ScaleDtype::F32);
    for scheme in
        [scheme, in_blocks, scheme.per_block([16], ScaleDtype::F16).per_tensor(ScaleDtype::F32)]
    {
        let mut quantizer = Quantizer::new(Calibration::MinMax, scheme);
        let blank = || Stack { layers: [(); 24].map(|()| Stack::blank().layers.remove(0)).into() };
        let mut resident = blank();
        for layer in &mut resident.layers {
            layer.weight = layer.weight.clone().quantize_weights(&mut quantizer);
            layer.bias = None;
        }
        let without_biases = || Stack {
            layers: blank()
                .layers
                .into_iter()
                .map(|it| burn::nn::Linear { bias: None, ..it })
                .collect(),
        };
        let (first, second) = (offload(TIGHT), offload(TIGHT));
        let applied = first.apply(resident.clone()).unwrap();
        let record = applied.clone().into_record();
        let loaded = second.load_with(without_biases(), |it| it.try_load_record(record)).unwrap();
        for (model, offload) in [(applied, first), (loaded, second)] {
            assert!(model.outputs() == resident.outputs(), "{scheme:?}");
            assert!(matches!(model.layers[0].weight.val().dtype(), DType::QFloat(_)));
            let report = offload.report();
            assert!(report.kept_bytes == 0 && report.peak_weight_bytes <= TIGHT, "{report}");
            assert!(report.streamed_bytes > report.stored_bytes, "{report}");
            let error = offload.export(&model, "never written").unwrap_err().to_string();
            assert!(error.contains("`layers.") && error.contains("BurnpackStore"), "{error}");
            let restored = offload.restore(model).unwrap();
            assert!(matches!(restored.layers[0].weight.val().dtype(), DType::QFloat(_)));
            assert!(restored.outputs() == resident.outputs(), "{scheme:?}");
        }
    }
}
