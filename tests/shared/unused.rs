//! Tensors that a model does not use, and settings that do nothing, are refused or named.

use burn::nn::LayerNormConfig;
use burn::tensor::DType;
use burn_offload::{Checkpoint, Error, ModelOptions, Report, StorageFormat};
use burn_store::{PyTorchToBurnAdapter, SafetensorsStore};

use super::layer::{Layer, SHAPE, assert_names, folder_of, load, warnings_of};
use crate::front::{File, LayerNorm, device, values};
use crate::offload;

fn layer(prefix: &str) -> File {
    let file = File::default().with(&format!("{prefix}fc.weight"), &values(0, &SHAPE, DType::F32));
    file.with(&format!("{prefix}fc.bias"), &values(1, &SHAPE[..1], DType::F32))
}

fn norm() -> LayerNorm {
    LayerNormConfig::new(4).init(&device())
}

fn store(file: &File) -> SafetensorsStore {
    SafetensorsStore::from_bytes(Some(file.bytes())).with_from_adapter(PyTorchToBurnAdapter)
}

#[test]
fn those_inside_a_module_that_the_model_has_are_refused_unless_allowed() {
    let file = layer("").with("fc.lora_A.weight", &values(2, &[2, 48], DType::F32));
    let files = [("model.safetensors", file.bytes())];
    let refused = |options| match load(&files, false, options).unwrap_err() {
        Error::UnusedTensors { tensors, .. } => tensors,
        error => panic!("{error}"),
    };
    assert_eq!(refused(ModelOptions::new()), ["fc.bias", "fc.lora_A.weight"]);
    assert_eq!(refused(ModelOptions::new().allow_unused(r"\.lora_A$")), ["fc.bias"]);
    let error = load(&files, false, ModelOptions::new()).unwrap_err().to_string();
    assert_names(&error, &["`fc.bias`, `fc.lora_A.weight`", "allow_unused"]);

    let all = load(&files, false, ModelOptions::new().allow_unused("^fc$")).unwrap();
    assert!(all.weight == values(0, &SHAPE, DType::F32));
    assert_eq!((all.report.unused_tensor_count, &*all.warnings), (0, ""));
    let error = load(&files, false, ModelOptions::new().allow_unused("zeta")).unwrap_err();
    assert!(matches!(error, Error::UnmatchedPattern { .. }), "{error}");
}

#[test]
fn a_further_item_of_a_list_and_a_bare_layers_bias_are_refused() {
    let second = values(2, &SHAPE, DType::F32);
    let files = [("model.safetensors", layer("0.").with("1.fc.weight", &second).bytes())];
    let folder = folder_of(&files);
    let checkpoint = Checkpoint::open(&folder).unwrap().with_pytorch_layout();
    let error = offload(1 << 20).load([Layer::new(true)], &checkpoint).unwrap_err();
    assert_names(&error.to_string(), &["`1.fc.weight`", "allow_unused"]);

    let bare = checkpoint.with_key_remapping(r"^0\.fc\.", "").unwrap();
    let error = offload(1 << 20).load(Layer::new(false).fc, bare).unwrap_err();
    assert_names(&error.to_string(), &["`0.fc.bias`", "allow_unused"]);
}

#[test]
fn a_whole_part_that_the_model_lacks_is_in_the_warning_the_table_and_the_json() {
    let file = layer("").with("tower.fc.weight", &values(2, &[2, 48], DType::F32));
    let file = file.with("rotary_emb.inv_freq", &values(3, &[4], DType::F32));
    let file = file.with("h.0.attn.bias", &values(3, &[1, 1, 2, 2], DType::F32));
    let loaded = load(&[("model.safetensors", file.bytes())], true, ModelOptions::new()).unwrap();
    assert!(loaded.weight == values(0, &SHAPE, DType::F32));
    for text in [&loaded.warnings, &loaded.report.to_string()] {
        assert_names(text, &[" 1 of", "`tower.fc.weight`.", "allow_unused"]);
    }
    let json = serde_json::to_value(&loaded.report).unwrap();
    assert_eq!(json["unused_tensor_count"], 1);
    assert_eq!(json["models"][0]["unused_tensors"], serde_json::json!(["tower.fc.weight"]));
}

#[test]
fn a_stores_are_judged_alike_but_not_those_that_its_adapter_renames() {
    let offload = offload(1 << 20);
    let error = offload.load(Layer::new(false), &mut store(&layer(""))).unwrap_err();
    assert_names(&error.to_string(), &["`fc.bias`", "allow_unused"]);
    let vector = values(0, &[4], DType::F32);
    let with_tower = layer("").with("tower.bias", &vector);
    let (_model, warnings) =
        warnings_of(|| offload.load(Layer::new(true), &mut store(&with_tower)).unwrap());
    assert_names(&warnings, &["`tower.bias`"]);
    let loader = offload.with_options(ModelOptions::new().allow_unused("bias"));
    let _allowed = loader.load(Layer::new(false), &mut store(&layer(""))).unwrap();
    let file = File::default().with("weight", &vector).with("bias", &vector);
    let _norm = offload.load(norm(), &mut store(&file)).unwrap();
    let counts: Vec<_> = offload.report().models.iter().map(|it| it.unused_tensors.len()).collect();
    assert_eq!(counts, [1, 0, 0]);
}

#[test]
fn missing_weights_come_with_the_files_other_names_and_the_layout_that_would_fit() {
    let vector = values(0, &[4], DType::F32);
    let error_for = |gain| {
        let file = File::default().with(gain, &vector).with("bias", &vector);
        let folder = folder_of(&[("model.safetensors", file.bytes())]);
        offload(1 << 20).load(norm(), Checkpoint::open(&folder).unwrap()).unwrap_err().to_string()
    };
    assert_names(&error_for("weight"), &["`gamma`", "`weight`", "with_pytorch_layout"]);

    let folder = folder_of(&[("model.safetensors", layer("").bytes())]);
    let error = offload(1 << 20).load(Layer::new(true), Checkpoint::open(&folder).unwrap());
    assert_names(&error.unwrap_err().to_string(), &["[40, 48]", "with_pytorch_layout"]);
    let folder = folder_of(&[("model.safetensors", layer("").bytes())]);
    let renamed = Checkpoint::open(&folder).unwrap().with_key_remapping("fc", "dense").unwrap();
    let error = offload(1 << 20).load(Layer::new(true), renamed).unwrap_err().to_string();
    assert!(error.contains("`fc.bias`") && !error.contains("with_pytorch_layout"), "{error}");
}

#[test]
fn a_storage_format_that_changes_no_weight_is_reported() {
    let files = [("model.safetensors", layer("").bytes())];
    let warnings =
        |format| load(&files, true, ModelOptions::new().with_storage(format)).unwrap().warnings;
    assert_names(&warnings(StorageFormat::Lossless), &["changes no weight", "bf16"]);
    assert_eq!(warnings(StorageFormat::Bf16), "");
}

#[test]
fn json_from_before_these_fields_opens_and_default_options_are_written_as_they_were() {
    let loaded =
        load(&[("model.safetensors", layer("").bytes())], true, ModelOptions::new()).unwrap();
    let mut json = serde_json::to_value(&loaded.report).unwrap();
    json.as_object_mut().unwrap().remove("unused_tensor_count").unwrap();
    json["models"][0].as_object_mut().unwrap().remove("unused_tensors").unwrap();
    assert_eq!(serde_json::from_value::<Report>(json).unwrap().models, loaded.report.models);
    assert!(!serde_json::to_string(&ModelOptions::new()).unwrap().contains("allow_unused"));
}

#[test]
fn names_under_another_prefix_get_the_remapping_that_works() {
    let file = layer("model.diffusion_model.").with("vae.fc.weight", &values(0, &[2], DType::F32));
    let files = [("model.safetensors", file.bytes())];
    let remapping = r#"`with_key_remapping(r"^model\.diffusion_model\.", "")`"#;
    let error = load(&files, true, ModelOptions::new()).unwrap_err().to_string();
    assert_names(&error, &["`model.diffusion_model.`", remapping]);
    let error = offload(1 << 20).load(Layer::new(true), &mut store(&file)).unwrap_err();
    assert_names(&error.to_string(), &[remapping]);

    let folder = folder_of(&files);
    let checkpoint = Checkpoint::open(&folder).unwrap().with_pytorch_layout();
    let nested = offload(1 << 20).load([Layer::new(true)], &checkpoint).unwrap_err();
    assert_names(&nested.to_string(), &[r#"(r"^model\.diffusion_model\.", "0.")"#]);
    let checkpoint = checkpoint.with_key_remapping(r"^model\.diffusion_model\.", "").unwrap();
    offload(1 << 20).load(Layer::new(true), &checkpoint).unwrap();
    let bare = offload(1 << 20).load([Layer::new(true)], &checkpoint).unwrap_err();
    assert_names(&bare.to_string(), &["without the prefix `0.`", r#"(r"^", "0.")"#]);
}
