//! Checkpoints that hold cast weights: other people's, and our exports.

use burn::module::{Param, ParamId};
use burn::nn::{LinearConfig, LinearLayout};
use burn::tensor::{Bool, DType, Int, TensorData};
use burn_offload::{Checkpoint, Error, ModelOptions, StorageFormat};

use crate::front::{
    File, Linear, Offload, SelfScaling, Subject, Tensor, blank_subject, device, formats, outputs,
    saved, store_of, subject_weights, values, with_weights,
};
use crate::offload;

const BUDGET: u64 = 28_000;

/// `[out, in]`, which blocks of 128 overhang.
const SHAPE: [usize; 2] = [130, 200];
/// 0.5, 1, -2 and 3.5 in each type.
const E4M3: [u8; 4] = [0x30, 0x38, 0xc0, 0x46];
const E5M2: [u8; 4] = [0x38, 0x3c, 0xc0, 0x43];
const MEANINGS: [f32; 4] = [0.5, 1.0, -2.0, 3.5];

fn pick<T: Copy>(choices: [T; 4]) -> Vec<T> {
    (0..SHAPE[0] * SHAPE[1]).map(|index| choices[index * index / 7 % 4]).collect()
}

fn fp8_file() -> File {
    File::default().with_raw("layer.weight", "F8_E4M3", &SHAPE, &pick(E4M3))
}

/// Gives the weight as `[out, in]`, and the bytes that it is stored in.
fn load(file: &File) -> Result<(TensorData, u64), Error> {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    file.write(&path);
    // Only the weight is renamed, and its scale must be found all the same.
    let checkpoint = Checkpoint::open(&path)?.with_key_remapping(r"^layer\.weight$", "weight")?;
    let offload = offload(1 << 20);
    let model: Linear = LinearConfig::new(SHAPE[1], SHAPE[0]).with_bias(false).init(&device());
    let model = offload.load(model, checkpoint.with_pytorch_layout())?;
    assert_eq!(offload.report().host_bytes, 0, "it should be read in place");
    Ok(((model.weight.val().transpose() * 1.0).into_data(), offload.report().stored_bytes))
}

#[test]
fn fp8_tensors_load_in_place() {
    let expected = (TensorData::new(pick(MEANINGS), SHAPE), 130 * 200);
    assert_eq!(load(&fp8_file()).unwrap(), expected);
    let file = File::default().with_raw("layer.weight", "F8_E5M2", &SHAPE, &pick(E5M2));
    assert_eq!(load(&file).unwrap(), expected);
}

#[test]
fn their_scales_are_applied_whatever_their_name_and_shape() {
    let cases: [(_, &[_], _, [usize; 2]); 7] = [
        ("scale_weight", &[], DType::F32, SHAPE),
        ("weight_scale", &[1], DType::BF16, SHAPE),
        ("weight_scale", &[130], DType::F32, [1, 200]),
        ("weight_scale", &[130, 1], DType::F16, [1, 200]),
        ("weight_scale", &[1, 200], DType::F32, [130, 1]),
        ("weight_scale", &[130, 4], DType::F32, [1, 50]),
        ("weight_scale_inv", &[2, 2], DType::F32, [128, 128]),
    ];
    for (name, shape, dtype, [height, width]) in cases {
        let scales = values(1, shape, dtype);
        let file = fp8_file().with(&format!("layer.{name}"), &scales);
        let file = file.with("layer.input_scale", &values(2, &[], DType::F32));
        let scales: Vec<f32> = scales.iter().collect();
        let scaled = pick(MEANINGS).into_iter().enumerate().map(|(index, value)| {
            value * scales[index / 200 / height * 200usize.div_ceil(width) + index % 200 / width]
        });
        assert!(
            load(&file).unwrap().0 == TensorData::new(scaled.collect(), SHAPE),
            "{name} {shape:?}"
        );
    }
}

#[test]
fn a_scale_that_cannot_be_applied_is_refused_by_name() {
    let scale = |shape: &[usize]| values(1, shape, DType::F32);
    let scaled = || fp8_file().with("layer.weight_scale", &scale(&[]));
    for (file, name) in [
        (fp8_file().with("layer.weight_scale", &scale(&[7, 3])), "layer.weight_scale"),
        (fp8_file().with("layer.weight_scale", &scale(&[0, 1])), "layer.weight_scale"),
        (fp8_file().with("layer.weight_scale", &scale(&[65])), "layer.weight_scale"),
        (fp8_file().with_raw("layer.weight_scale", "F8_E8M0", &[1], &[127]), "layer.weight_scale"),
        (fp8_file().with("layer.w_scale", &scale(&[])), "layer.w_scale"),
        (scaled().with("layer.scale_weight", &scale(&[])), "layer.scale_weight"),
        (scaled().with("layer.weight_scale_2", &scale(&[])), "layer.weight_scale_2"),
        (scaled().with("layer.weight_zero_point", &scale(&[])), "layer.weight_zero_point"),
    ] {
        let error = load(&file).unwrap_err();
        assert!(matches!(error, Error::UnfitWeights { .. }), "{error}");
        assert!(error.to_string().contains(&format!("`{name}`")), "{error}");
    }
}

fn self_scaling() -> SelfScaling {
    let weight = Param::from_data(values(0, &[8, 40], DType::F32), &device());
    SelfScaling { weight, weight_scale: Param::from_data([2.0], &device()) }
}

#[test]
fn a_scale_is_never_applied_twice_or_overwritten() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let file = File::default().with_raw("weight", "F8_E4M3", &[8, 40], &[0x38; 320]);
    file.with("weight_scale", &[2.0f32].into()).write(&path);
    let error = offload(BUDGET).load(self_scaling(), Checkpoint::open(&path).unwrap()).unwrap_err();
    assert!(error.to_string().contains("applied twice"), "{error}");

    let (before, offload) = (std::fs::read(&path).unwrap(), offload(BUDGET));
    let loader = offload.with_options(ModelOptions::new().with_storage(StorageFormat::Fp8Scaled));
    let error = offload.export(&loader.apply(self_scaling()).unwrap(), &path).unwrap_err();
    assert!(error.to_string().contains("`weight_scale` is the name of both"), "{error}");
    assert_eq!(std::fs::read(&path).unwrap(), before);
}

fn subject_in(offload: &Offload, format: StorageFormat) -> Subject {
    let loader = offload.with_options(ModelOptions::new().with_storage(format));
    loader.load(blank_subject(), &mut store_of(subject_weights())).unwrap()
}

#[test]
fn an_export_reopens_in_place_with_the_same_numbers() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    for format in formats() {
        let (first, second) = (offload(BUDGET), offload(BUDGET));
        let model = subject_in(&first, format);
        first.export(&model, &path).unwrap();
        // Narrow floats are widened as they are read, unless they are asked for.
        let is_wanted = matches!(format, StorageFormat::F16 | StorageFormat::Bf16);
        let options = ModelOptions::new().with_storage(if is_wanted {
            format
        } else {
            StorageFormat::Native
        });
        let checkpoint = Checkpoint::open(&path).unwrap();
        let reopened = second.with_options(options).load(blank_subject(), checkpoint).unwrap();

        let (before, after) = (first.report(), second.report());
        assert_eq!((after.host_bytes, after.spilled_bytes), (0, 0), "{format:?}");
        match format {
            StorageFormat::Lossless => assert_eq!(after.stored_bytes, before.model_bytes),
            StorageFormat::Quantized(scheme) if scheme.size_bits_value() == 4 => {}
            _ => assert_eq!(after.stored_bytes, before.stored_bytes, "{format:?}"),
        }
        assert!(outputs(&reopened) == outputs(&model), "{format:?}");
        assert!(saved(&reopened) == saved(&model));
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn an_export_has_burns_axes_and_every_kind_of_parameter() {
    type Model = (Linear, Param<Tensor<1, Int>>, Param<Tensor<1, Bool>>);
    let model = || -> Model {
        let config =
            LinearConfig::new(SHAPE[1], SHAPE[0]).with_bias(false).with_layout(LinearLayout::Row);
        let ints = Param::initialized(ParamId::new(), Tensor::from_ints([0, 0], &device()));
        (
            config.init(&device()),
            ints,
            Param::initialized(ParamId::new(), Tensor::from_data([false; 2], &device())),
        )
    };
    let folder = tempfile::tempdir().unwrap();
    let (theirs, ours) = (folder.path().join("theirs"), folder.path().join("ours"));
    let file = File::default().with_raw("0.weight", "F8_E4M3", &SHAPE, &pick(E4M3));
    let file = file.with("0.weight_scale", &values(1, &[130, 4], DType::F32));
    file.with("1", &[3i32, -4].into()).with_raw("2", "BOOL", &[2], &[1, 0]).write(&theirs);

    let offload = offload(1 << 20);
    let loaded =
        offload.load(model(), Checkpoint::open(theirs).unwrap().with_pytorch_layout()).unwrap();
    offload.export(&loaded, &ours).unwrap();
    let (linear, ints, flags) = offload.load(model(), Checkpoint::open(&ours).unwrap()).unwrap();
    assert!((linear.weight.val() * 1.0).into_data() == loaded.0.weight.val().into_data());
    assert_eq!(offload.report().models[0].stored_bytes, offload.report().models[1].stored_bytes);
    assert_eq!((ints.to_data(), flags.to_data()), (loaded.1.to_data(), loaded.2.to_data()));

    let error = offload.export(&loaded, folder.path().join("absent/ours")).unwrap_err();
    assert!(matches!(error, Error::File { .. }), "{error}");
}

#[test]
fn burns_own_store_reads_an_export_of_ordinary_floats() {
    let (offload, file) =
        (offload(BUDGET), tempfile::NamedTempFile::new().unwrap().into_temp_path());
    let model = subject_in(&offload, StorageFormat::Lossless);
    offload.export(&model, &file).unwrap();
    assert!(outputs(&with_weights(std::fs::read(&file).unwrap())) == outputs(&model));
}
