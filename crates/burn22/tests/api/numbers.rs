//! Burn's own modules and others' models give the resident model's bits.

use bunsen::burner::module::ModuleInit;
use bunsen::kits::images::resnet::{ResNet, ResNetContractConfig};
use bunsen::kits::images::swin::v2::{
    LayerConfig, SwinTransformerV2, SwinTransformerV2ContractConfig,
};
use burn::module::{Module, Param};
use burn::nn::conv::{Conv1dConfig, Conv2dConfig, ConvTranspose2dConfig};
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{BatchNormConfig, EmbeddingConfig, GroupNormConfig, LayerNormConfig, RmsNormConfig};
use burn::tensor::{Device, Tensor, TensorData};
use burn_offload_22::{Grouping, ModelOptions, Report};

use crate::{offload, wave};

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
        let fits = peak_weight_bytes <= budget_bytes;
        assert!(fits && streamed_bytes > 2 * model_bytes, "{}", offload.report());
    }
}

#[test]
fn a_transformer_is_identical() {
    let device = Device::default();
    let table = EmbeddingConfig::new(50, 16).init(&device);
    let encoder = TransformerEncoderConfig::new(16, 40, 2, 2).init(&device);
    assert_identical((table, encoder), |(table, encoder)| {
        let tokens = Tensor::from_data([[3, 41, 7]], &device);
        encoder.forward(TransformerEncoderInput::new(table.forward(tokens))).into_data()
    });
}

#[test]
fn convolutions_and_norms_are_identical() {
    let device = Device::default();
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
fn bunsens_swin_transformer_and_resnet_are_identical() {
    let device = Device::default();
    let image = || Tensor::from_data(wave([1, 3, 16, 16]), &device);
    let stages = vec![LayerConfig::new(2, 2), LayerConfig::new(2, 4)];
    let swin = SwinTransformerV2ContractConfig::new([16, 16], 2, 3, 10, 16, stages);
    let swin: SwinTransformerV2 = swin.with_window_size(2).init(&device);
    assert_identical(swin, |it| it.forward(image()).into_data());
    let resnet: ResNet = ResNetContractConfig::new(vec![2, 2], 10).with_stem_width(8).init(&device);
    assert_identical(resnet, |it| it.forward(image()).into_data());
}

#[test]
fn a_weight_that_is_tied_to_its_transpose_is_stored_once_and_right_both_ways() {
    let weight = Param::<Tensor<2>>::from_data(wave([24, 40]), &Device::default());
    let resident = vec![weight.clone().map(Tensor::transpose), weight];
    let offload = offload(1 << 20);
    let model = offload.apply(resident.clone()).unwrap();
    assert_eq!(offload.report().model_bytes, 4 * 24 * 40);
    assert!(
        model.iter().zip(resident).all(|(it, own)| it.val().into_data() == own.val().into_data())
    );
}
