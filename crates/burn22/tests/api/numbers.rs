//! Burn's own modules give the resident model's bits.

use burn::module::Module;
use burn::nn::conv::{Conv1dConfig, Conv2dConfig, ConvTranspose2dConfig};
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{BatchNormConfig, EmbeddingConfig, GroupNormConfig, LayerNormConfig, RmsNormConfig};
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use burn::tensor::{Device, Tensor, TensorData, Tolerance};
use burn_offload_22::{Grouping, ModelOptions, Report, StorageFormat};

use crate::{BUDGET, MATRIX_BYTES, Stack, offload, wave};

/// In the smallest budget of each grouping, where small weights stream too.
fn assert_identical<M: Module>(resident: M, run: impl Fn(&M) -> TensorData) {
    let expected = run(&resident);
    for grouping in [Grouping::Auto, Grouping::Leaf] {
        let options = ModelOptions::new().with_grouping(grouping);
        let sizes = offload(1 << 30).with_options(options.clone()).dry_run(&resident).unwrap();
        let offload = offload(sizes.smallest_budget_bytes);
        let model = offload.with_options(options).apply(resident.clone()).unwrap();
        (0..4).for_each(|_| assert!(run(&model) == expected));
        let Report { peak_weight_bytes, budget_bytes, streamed_bytes, model_bytes, .. } =
            offload.report();
        assert!(peak_weight_bytes <= budget_bytes && streamed_bytes > 2 * model_bytes);
    }
}

#[test]
fn a_transformer_is_identical() {
    let device = Device::flex();
    let table = EmbeddingConfig::new(50, 16).init(&device);
    let encoder = TransformerEncoderConfig::new(16, 40, 2, 2).init(&device);
    assert_identical((table, encoder), |(table, encoder)| {
        let tokens = Tensor::from_data([[3, 41, 7]], &device);
        encoder.forward(TransformerEncoderInput::new(table.forward(tokens))).into_data()
    });
}

#[test]
fn convolutions_and_norms_are_identical() {
    let device = Device::flex();
    let convolutions = (
        Conv2dConfig::new([4, 8], [3, 3]).init(&device),
        ConvTranspose2dConfig::new([8, 4], [3, 3]).init(&device),
        Conv1dConfig::new(4, 16, 5).init(&device),
    );
    let norms = (
        BatchNormConfig::new(8).init(&device),
        GroupNormConfig::new(2, 4).init(&device),
        LayerNormConfig::new(32).init(&device),
        RmsNormConfig::new(32).init(&device),
    );
    assert_identical((convolutions, norms), |((down, up, along), (batch, group, layer, rms))| {
        let x = down.forward(Tensor::from_data(wave([2, 4, 6, 6]), &device));
        let x = group.forward(up.forward(batch.forward(x))).reshape([2, 4, 36]);
        rms.forward(layer.forward(along.forward(x))).into_data()
    });
}

#[test]
fn a_format_that_rounds_is_smaller_and_close_and_restores_to_the_same_bits() {
    let int8 = QuantScheme::default().with_value(QuantValue::Q8S).per_block([16], ScaleDtype::F32);
    for format in [StorageFormat::Bf16, StorageFormat::Fp8Scaled, StorageFormat::Quantized(int8)] {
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
