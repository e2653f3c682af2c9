//! Tensors and settings that change what a quantized weight means are applied or refused.

use burn::tensor::{DType, TensorData};
use burn_offload::{Checkpoint, Error, ModelOptions};
use burn_offload_support::testing::{File, index_of, random_bytes, values};
use burn_store::SafetensorsStore;
use serde_json::{Value, json};

use crate::offload;
use crate::shared::layer::{Files, Layer, Loaded, SHAPE, assert_names, folder_of, load};

const FILE: &str = "model.safetensors";
const ELEMENTS: usize = SHAPE[0] * SHAPE[1];
/// 0.5, 1, -2 and 3.5.
const CODES: [(u8, f32); 4] = [(0x30, 0.5), (0x38, 1.0), (0xc0, -2.0), (0x46, 3.5)];

fn code(index: usize) -> (u8, f32) {
    CODES[index * index / 7 % 4]
}

fn fp8() -> File {
    let codes: Vec<_> = (0..ELEMENTS).map(|index| code(index).0).collect();
    File::default().with_raw("fc.weight", "F8_E4M3", &SHAPE, &codes)
}

fn number(value: f32) -> TensorData {
    TensorData::new(vec![value], [0usize; 0])
}

fn scaled() -> File {
    fp8().with("fc.weight_scale", &number(0.25))
}

fn expanded(scale_at: impl Fn(usize, usize) -> f32) -> TensorData {
    let value = |index| code(index).1 * scale_at(index / SHAPE[1], index % SHAPE[1]);
    TensorData::new((0..ELEMENTS).map(value).collect(), SHAPE)
}

fn config(settings: Value) -> (&'static str, Vec<u8>) {
    ("config.json", json!({ "quantization_config": settings }).to_string().into_bytes())
}

fn with_metadata(mut file: File, key: &str, value: Value) -> File {
    file.header.insert("__metadata__".to_owned(), json!({ key: value.to_string() }));
    file
}

fn with_note(file: File, note: Value) -> File {
    let note = note.to_string();
    file.with_raw("fc.comfy_quant", "U8", &[note.len()], note.as_bytes())
}

fn open(files: &Files) -> Result<Loaded, Error> {
    load(files, false, ModelOptions::new())
}

#[track_caller]
fn assert_is_right(files: &Files, expected: TensorData) {
    let loaded = open(files).unwrap();
    assert!(loaded.weight == expected);
    assert_eq!((loaded.report.unused_tensor_count, &*loaded.warnings), (0, ""));
}

#[track_caller]
fn assert_is_refused(files: &Files, words: &[&str]) {
    assert_names(&open(files).unwrap_err().to_string(), words);
}

#[test]
fn a_scale_named_as_mistral_does_is_applied() {
    let file = fp8().with("fc.qscale_weight", &number(0.125)).with("fc.qscale_act", &number(0.5));
    let params = json!({ "quantization": { "qformat_weight": "fp8_e4m3" } }).to_string();
    assert_is_right(
        &[(FILE, file.bytes()), ("params.json", params.into())],
        expanded(|_, _| 0.125),
    );
}

#[test]
fn a_scale_that_the_index_leaves_out_is_applied() {
    let shard = "model-00001-of-00001.safetensors";
    let index = index_of(&[(shard, &fp8())]).into_bytes();
    let files = [(shard, scaled().bytes()), ("model.safetensors.index.json", index)];
    assert_is_right(&files, expanded(|_, _| 0.25));
}

#[test]
fn a_scale_that_only_the_index_has_is_refused() {
    let index = index_of(&[("a.safetensors", &scaled())]).into_bytes();
    let files = [("a.safetensors", fp8().bytes()), ("model.safetensors.index.json", index)];
    assert_is_refused(&files, &["`fc.weight_scale` in `a.safetensors`"]);
}

#[test]
fn the_declared_block_size_is_used_where_blocks_overhang() {
    let scales = [0.125, 0.25, 0.5, 2.0];
    let file = fp8().with("fc.weight_scale_inv", &TensorData::new(scales.to_vec(), [2, 2]));
    let expected = || expanded(|row, column| scales[row / 32 * 2 + column / 32]);
    let plain = json!({ "quant_method": "fp8", "weight_block_size": [32, 32] });
    let grouped = json!({
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": { "group_0": { "weights": { "block_structure": [32, 32] } } },
    });
    assert_is_right(&[(FILE, file.bytes()), config(plain.clone())], expected());
    assert_is_right(&[(FILE, file.bytes()), config(grouped)], expected());
    let described = with_metadata(file.clone(), "quantization_config", plain);
    assert_is_right(&[(FILE, described.bytes())], expected());

    let other = config(json!({ "quant_method": "fp8", "weight_block_size": [16, 16] }));
    assert_is_refused(
        &[(FILE, file.bytes()), other.clone()],
        &["`fc.weight_scale_inv`", "[16, 16]"],
    );
    assert_is_refused(&[(FILE, fp8().bytes()), other.clone()], &["has a scale"]);
    // One scale for the whole weight needs no block size.
    assert_is_right(&[(FILE, scaled().bytes()), other], expanded(|_, _| 0.25));
}

#[test]
fn any_unknown_tensor_under_a_quantized_module_is_refused_unless_it_is_allowed() {
    let vector = values(0, &[SHAPE[1]], DType::F32);
    for (name, data) in [
        ("fc.zeta", number(2.0)),
        ("fc.bias", values(0, &[SHAPE[0]], DType::F32)),
        ("fc.input_scale", vector.clone()),
        ("fc.input_quantizer._pre_quant_scale", vector.clone()),
        ("fc.weight.deep.down", vector.clone()),
        ("fc.lora_A.default.weight", vector),
    ] {
        let files = [(FILE, scaled().with(name, &data).bytes())];
        assert_is_refused(&files, &[&format!("`{name}`"), "`ModelOptions::allow_unused`"]);
        let loaded = load(&files, false, ModelOptions::new().allow_unused(name)).unwrap();
        assert!(loaded.weight == expanded(|_, _| 0.25) && loaded.warnings.is_empty());
    }
    let elsewhere = open(&[(FILE, scaled().with("fc2.zeta", &number(2.0)).bytes())]).unwrap();
    assert_eq!(elsewhere.report.models[0].unused_tensors, ["fc2.zeta"]);
}

#[test]
fn a_scale_can_be_given_a_known_name() {
    let folder = folder_of(&[(FILE, fp8().with("fc.zeta", &number(0.5)).bytes())]);
    let checkpoint = Checkpoint::open(&folder).unwrap().with_pytorch_layout();
    let checkpoint = checkpoint.with_key_remapping("zeta", "weight_scale").unwrap();
    let model = offload(1 << 20).load(Layer::new(false), checkpoint).unwrap();
    assert!(model.fc.weight.val().transpose().into_data() == expanded(|_, _| 0.5));
}

fn integers() -> File {
    let codes = Vec::from_iter((0..ELEMENTS).map(|index| (index * index / 3) as u8));
    let file = File::default().with_raw("fc.weight", "I8", &SHAPE, &codes);
    file.with("fc.weight_scale", &values(0, &[SHAPE[0], 1], DType::F32))
}

#[test]
fn convrot_is_undone_wherever_it_is_said() {
    let scales = values(0, &[SHAPE[0]], DType::F32).to_vec::<f32>().unwrap();
    let sign = |from: usize, to: usize| if from % 4 + to % 4 == 3 { -1.0 } else { 1.0 };
    let value = |to: usize| {
        let term = |from: usize| {
            f32::from((from * from / 3) as i8) * sign(from, to) * sign(from / 4, to / 4)
        };
        (to / 16 * 16..).take(16).map(term).sum::<f32>() / 4.0 * scales[to / SHAPE[1]]
    };
    let expected = || TensorData::new((0..ELEMENTS).map(value).collect(), SHAPE);
    let flat = json!({ "format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 16 });
    let nested = json!({
        "format": "int8_tensorwise", "params": { "convrot": true, "convrot_groupsize": 16 },
    });
    for note in [flat, nested] {
        assert_is_right(&[(FILE, with_note(integers(), note.clone()).bytes())], expected());
        let layers = json!({ "layers": { "fc": note } });
        let described = with_metadata(integers(), "_quantization_metadata", layers);
        assert_is_right(&[(FILE, described.bytes())], expected());
    }
}

#[test]
fn other_rotations_are_refused_wherever_they_are_said() {
    let in_groups = |size| json!({ "convrot": true, "convrot_groupsize": size });
    for (file, note) in [(integers(), in_groups(8)), (scaled(), in_groups(16))] {
        let noted = with_note(file.clone(), note.clone());
        assert_is_refused(&[(FILE, noted.bytes())], &["comfy_quant", "convrot", "bf16"]);
        let layers = json!({ "layers": { "fc": note } });
        let described = with_metadata(file, "_quantization_metadata", layers);
        assert_is_refused(&[(FILE, described.bytes())], &["convrot", "bf16"]);
    }
    let too_wide = with_note(integers(), json!({ "convrot": true }));
    assert_is_refused(&[(FILE, too_wide.bytes())], &["groups of 256"]);

    let floats = File::default().with("fc.weight", &values(0, &SHAPE, DType::F32));
    let transforms = config(json!({ "transform_config": { "config_groups": { "R1": {} } } }));
    assert_is_refused(&[(FILE, floats.bytes()), transforms], &["transform_config", "rotated"]);

    let unknown = with_note(scaled(), json!({ "format": "float8_e4m3fn", "shuffle": 4 }));
    assert_is_refused(&[(FILE, unknown.bytes())], &["`shuffle`"]);
    let plain = with_note(scaled(), json!({ "format": "float8_e4m3fn", "convrot": false }));
    assert_is_right(&[(FILE, plain.bytes())], expanded(|_, _| 0.25));
}

#[test]
fn an_unsupported_scheme_is_named_with_what_to_load_instead() {
    let packed = |file: File, name, rows| {
        file.with_raw(name, "I32", &[rows, SHAPE[0]], &vec![1; 4 * rows * SHAPE[0]])
    };
    let gptq = packed(packed(File::default(), "fc.qweight", 6), "fc.qzeros", 1);
    let four_bits =
        File::default().with_raw("fc.weight", "U8", &[ELEMENTS / 2, 1], &[7; ELEMENTS / 2]);
    let eight_bits = File::default().with_raw("fc.weight", "I8", &SHAPE, &[3; ELEMENTS]);
    for (file, scheme) in [
        (gptq.with("fc.scales", &number(1.0)), "GPTQ or AWQ"),
        (four_bits.with("fc.weight.absmax", &number(1.0)), "bitsandbytes"),
        (eight_bits.with("fc.SCB", &number(1.0)), "bitsandbytes"),
        (packed(File::default(), "fc.weight_packed", 6), "compressed-tensors"),
    ] {
        assert_is_refused(&[(FILE, file.bytes())], &[scheme, "bf16 or fp8 checkpoint"]);
    }
}

#[test]
fn a_declared_method_that_is_not_known_is_refused_unless_it_is_overruled() {
    let files = [(FILE, scaled().bytes()), config(json!({ "quant_method": "novel" }))];
    assert_is_refused(&files, &["novel", "allow_unused(\"quantization_config\")"]);
    let options = ModelOptions::new().allow_unused("quantization_config");
    assert!(load(&files, false, options).unwrap().weight == expanded(|_, _| 0.25));

    // People expand a checkpoint and leave its config as it was.
    let floats = values(0, &SHAPE, DType::F32);
    let file = File::default().with("fc.weight", &floats);
    assert_is_right(&[(FILE, file.bytes()), files[1].clone()], floats);

    let files = [(FILE, scaled().bytes()), config(json!({ "quant_method": "fp8", "zeta": 3 }))];
    assert_names(&open(&files).unwrap().warnings, &["`zeta`"]);
}

#[test]
fn a_store_that_would_drop_the_scale_of_integers_is_refused() {
    use burn::module::{Param, ParamId};
    use burn::prelude::*;

    #[derive(Module, Debug)]
    struct Packed<B: Backend> {
        weight: Param<Tensor<B, 1, Int>>,
    }

    let file = File::default().with("weight", &[1i32, 2].into()).with("zeta", &[0.5f32].into());
    let model = Packed::<crate::Offloaded> {
        weight: Param::initialized(ParamId::new(), Tensor::zeros([2], &crate::CPU)),
    };
    let error = offload(1 << 20).load(model, &mut SafetensorsStore::from_bytes(Some(file.bytes())));
    assert_names(&error.unwrap_err().to_string(), &["`zeta`", "allow_unused"]);
}

/// It is read in pieces that begin within a block.
#[test]
fn mxfp4_with_its_scales_apart_has_its_values() {
    const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    const BLOCKS: usize = 70_000;
    let (codes, exponents) = (random_bytes(1, 16 * BLOCKS), random_bytes(2, BLOCKS));
    let exponents = Vec::from_iter(exponents.iter().map(|it| 100 + it % 40));
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    File::default()
        .with_raw("w_blocks", "U8", &[7, BLOCKS / 7, 16], &codes)
        .with_raw("w_scales", "U8", &[7, BLOCKS / 7], &exponents)
        .write(&file);
    let value = |at: usize| {
        let code = usize::from(codes[at / 2] >> (4 * (at % 2)) & 15);
        [1.0, -1.0][code / 8] * E2M1[code % 8] * 2f32.powi(i32::from(exponents[at / 32]) - 127)
    };
    let checkpoint = Checkpoint::open(&file).unwrap();
    assert_eq!(Vec::from_iter(checkpoint.keys()), ["w_blocks"]);
    assert_eq!(checkpoint.shape("w_blocks"), Some(&[7, 32 * BLOCKS / 7][..]));
    assert!(checkpoint.values("w_blocks").unwrap().into_iter().eq((0..32 * BLOCKS).map(value)));
}
