//! The styles that LoRA files come in, and the kinds that are refused.

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use burn::tensor::DType;
use burn_offload::{Adapter, Error};
use burn_offload_support::testing::{File, values};
use serde_json::{Value, json};

use crate::shared::adapters::{assert_close, delta, with_layer};
use crate::{CPU, Offloaded, SMALL, offload};

const SHAPE: [usize; 2] = [5, 6];

#[derive(Module, Debug)]
struct Model<B: Backend> {
    to_out: [Linear<B>; 1],
}

/// What it adds to a weight of zeros. With a config, it is a folder of PEFT's.
fn added(file: &File, config: Option<Value>) -> Result<Tensor<Offloaded, 2>, Error> {
    let (folder, offload) = (tempfile::tempdir().unwrap(), offload(SMALL));
    let name = if config.is_some() { "adapter_model" } else { "pytorch_lora_weights" };
    file.write(folder.path().join(format!("{name}.safetensors")));
    if let Some(config) = config {
        std::fs::write(folder.path().join("adapter_config.json"), config.to_string()).unwrap();
    }
    let linear = Linear { weight: Param::from_tensor(Tensor::zeros(SHAPE, &CPU)), bias: None };
    let mut model = offload.apply(Model { to_out: [linear] }).unwrap();
    offload.add_adapter(&mut model, &Adapter::open(folder.path())?, 1.0)?;
    Ok(model.to_out[0].forward(Tensor::eye(5, &CPU)))
}

fn of_peft() -> File {
    with_layer(File::default(), "base_model.model.to_out.0", 1, SHAPE)
}

#[test]
fn every_style_of_key_is_read_with_its_alpha() {
    for (module, down, up) in [
        ("transformer.to_out.0", "lora_A.weight", "lora_B.weight"),
        ("to_out.0", "lora_A.default.weight", "lora_B.default.weight"),
        ("unet.to_out.0", "lora.down.weight", "lora.up.weight"),
        ("diffusion_model.to_out.0", "lora_down.weight", "lora_up.weight"),
        ("lora_unet_to_out_0", "lora_down.weight", "lora_up.weight"),
    ] {
        let file = File::default()
            .with(&format!("{module}.{down}"), &values(1, &[2, 5], DType::F32))
            .with(&format!("{module}.{up}"), &values(2, &[6, 2], DType::F32));
        assert_close(added(&file, None).unwrap(), delta(1, SHAPE));
        for dtype in [DType::BF16, DType::I64] {
            let alpha = TensorData::new(vec![3f32], [0; 0]).convert_dtype(dtype);
            let file = file.clone().with(&format!("{module}.alpha"), &alpha);
            assert_close(added(&file, None).unwrap(), delta(1, SHAPE) * 1.5);
        }
    }
}

#[test]
fn a_setting_that_is_not_supported_is_named() {
    let config = |key: &str, value| Some(json!({ "r": 2, "lora_alpha": 6, key: value }));
    assert_close(
        added(&of_peft(), config("a_new_setting", json!(null))).unwrap(),
        delta(1, SHAPE) * 3,
    );
    for (key, value, cause) in [
        ("use_dora", json!(true), "DoRA"),
        ("peft_type", json!("LOHA"), "LOHA"),
        ("init_lora_weights", json!("pissa"), "pissa"),
        ("lora_bias", json!(true), "`lora_bias`"),
        ("a_new_setting", json!(3), "`a_new_setting`"),
        ("rank_pattern", json!({ "to_out.0": 4 }), "the rank 4"),
        ("alpha_pattern", json!({ "(": 4 }), "the pattern `(`"),
    ] {
        let message = added(&of_peft(), config(key, value)).expect_err(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_tensor_that_cannot_be_applied_is_named() {
    let whole = || with_layer(File::default(), "to_out.0", 1, SHAPE);
    let with = |name: &str, shape: &[usize]| whole().with(name, &values(1, shape, DType::F32));
    let kernel = values(1, &[2, 2, 3, 3], DType::F32);
    let not_finite = File::default()
        .with("to_out.0.lora_A.weight", &TensorData::from([[f32::NAN; 5]]))
        .with("to_out.0.lora_B.weight", &TensorData::from([[1f32]; 6]));
    for (file, cause) in [
        (File::default(), "no tensors"),
        (with("to_out.0.dora_scale", &[6]), "`to_out.0.dora_scale` belongs to DoRA"),
        (with("lora_unet_x.hada_w1_a", &[6]), "LoHa"),
        (with("to_out.0.other", &[6]), "`to_out.0.other` is no part of a LoRA layer"),
        (with("to_out.0.diff", &[5, 6]), "`to_out.0.diff` has shape [5, 6], where"),
        (with("x.diff_b", &[6]), "`x.diff_b` is for `x.bias`"),
        (with("x.lora_A.weight", &[2, 5]), "`x.lora_A.weight` does not come with both"),
        (with("to_out.0.lora_down.weight", &[2, 5]), "repeats `to_out.0.lora_A.weight`"),
        (with_layer(whole(), "lora_unet_to_out_0", 3, SHAPE), "repeats"),
        (
            with_layer(whole(), "text_encoder.fc", 3, SHAPE),
            "`text_encoder.fc.lora_A.weight` is for",
        ),
        (with("x.base_layer.weight", &[6, 5]), "would replace a weight"),
        (with("to_out.0.alpha", &[2]), "not one finite number"),
        (with("to_out.0.base_layer.weight", &[6, 5]), "differs from `to_out.0.weight`"),
        (whole().with("x.lora_A.weight", &kernel).with("x.lora_B.weight", &kernel), "convolution"),
        (not_finite, "not finite"),
    ] {
        let message = added(&file, None).expect_err(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}
