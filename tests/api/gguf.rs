//! GGUF files, whose blocks stream as they are.

use burn::module::Param;
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_flex::Flex;
use burn_offload::{Checkpoint, Kernels, MemorySize, ModelOptions, Offload, OffloadConfig};
use burn_offload_support::testing::alone::alone;
use burn_offload_support::testing::{BLOCK_TYPES, Gguf, finite_blocks, is_same, values};
use serde_json::json;
use tempfile::TempDir;

use crate::{CPU, Offloaded, SMALL, offload};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/gguf");

pub fn opened(file: &Gguf) -> (Checkpoint, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    file.write(folder.path().join("model.gguf"));
    (Checkpoint::open(folder.path().join("model.gguf")).unwrap(), folder)
}

fn expanded<const D: usize>(file: &Checkpoint, key: &str) -> Tensor<Flex, D> {
    let shape = file.shape(key).unwrap().to_vec();
    Tensor::from_data(TensorData::new(file.values(key).unwrap(), shape), &CPU)
}

/// The fixture has rows from llama.cpp's quantizer and rows of random bytes.
#[test]
fn every_type_expands_to_the_bits_of_the_gguf_package() {
    let file = Checkpoint::open(format!("{FIXTURE}/blocks.gguf")).unwrap();
    let bits = |key: &str| {
        let values = file.values(key).unwrap().into_iter();
        Vec::from_iter(values.map(|it| (!it.is_nan()).then_some(it.to_bits())))
    };
    for (_, kind) in BLOCK_TYPES {
        assert_eq!(file.shape(kind.name), Some(&[6, 256][..]));
        assert!(bits(kind.name) == bits(&format!("{kind:?}.expanded")), "{kind:?}");
    }
}

#[test]
fn floats_of_each_width_are_read() {
    let types = [(0, DType::F32), (1, DType::F16), (30, DType::BF16)];
    for (number, dtype) in types {
        let data = values(1, &[3, 5], dtype);
        let (file, _folder) =
            opened(&Gguf::default().with_tensor("0", number, &[3, 5], &data.bytes));
        let model = [Param::from_tensor(Tensor::<Offloaded, 2>::zeros([3, 5], &CPU))];
        let [found] = offload(SMALL).load(model, file).unwrap();
        assert_eq!(found.val().into_data(), data.convert::<f32>());
    }
}

#[test]
fn few_rows_read_the_blocks_unless_burns_kernels_are_chosen() {
    alone(|| {
        let x = Tensor::<Flex, 2>::from_data(values(1, &[3, 1024], DType::F32), &CPU);
        for (number, kind) in BLOCK_TYPES {
            let blocks = finite_blocks(0, kind, 75 * 1024);
            let (file, _folder) =
                opened(&Gguf::default().with_tensor("weight", number, &[75, 1024], &blocks));
            let dense = expanded::<2>(&file, "weight").transpose();
            let run = |kernels, budget| {
                Offloaded::set_kernels(&CPU, kernels);
                let offload = offload(budget);
                let launches = || offload.report().kernels.get("matvec").copied();
                let model = LinearConfig::new(1024, 75).with_bias(false).init(&CPU);
                let model: Linear<Offloaded> =
                    offload.load(model, file.clone().with_pytorch_layout()).unwrap();
                let before = launches();
                let found = model.forward(Tensor::<_, 2>::from_data(x.to_data(), &CPU));
                assert_eq!(launches() > before, kernels == Kernels::Auto);
                Tensor::<Flex, 2>::from_data(found.into_data(), &CPU)
            };
            let (own, expected) = (run(Kernels::Auto, 1 << 20), x.clone().matmul(dense.clone()));
            let bound = x.clone().abs().matmul(dense.abs()) * 1e-5;
            let error = (own.clone() - expected.clone()).abs();
            assert!(error.lower_equal(bound).all().into_scalar(), "{kind:?}");
            assert!(is_same(run(Kernels::Auto, 120_000), own), "{kind:?} in tiles");
            assert!(is_same(run(Kernels::Burn, 1 << 20), expected), "{kind:?}");
        }
    });
}

#[test]
fn a_linear_stays_packed_whole_or_in_tiles() {
    const SHAPE: [usize; 2] = [75, 1024];
    for (number, kind) in BLOCK_TYPES {
        let blocks = finite_blocks(0, kind, 75 * 1024);
        let (file, _folder) =
            opened(&Gguf::default().with_tensor("weight", number, &SHAPE, &blocks));
        let expected = expanded::<2>(&file, "weight").transpose().narrow(0, 500, 40).into_data();
        for budget in [120_000, 1 << 20] {
            let offload = offload(budget);
            let model = LinearConfig::new(1024, 75).with_bias(false).init(&CPU);
            let model: Linear<Offloaded> =
                offload.load(model, file.clone().with_pytorch_layout()).unwrap();
            let found = model.forward(Tensor::eye(1024, &CPU).narrow(0, 500, 40)).into_data();
            assert!(found.iter::<f32>().eq(expected.iter::<f32>()), "{kind:?} in {budget}");
            let report = offload.report();
            assert_eq!(report.stored_bytes, blocks.len() as u64, "{kind:?}");
            assert!(report.models[0].streamed_bytes < 2 * report.stored_bytes, "{report}");
            assert!(report.peak_weight_bytes <= budget && report.over_budget_allocations == 0);
        }
    }
}

#[test]
fn lookups_and_slices_read_only_their_blocks() {
    for (number, kind) in BLOCK_TYPES {
        let blocks = finite_blocks(0, kind, 400 * 256);
        let file = (Gguf::default().with_tensor("0.weight", number, &[400, 256], &blocks))
            .with_tensor("1", number, &[20, 20, 256], &blocks);
        let ((file, _folder), offload) = (opened(&file), offload(80_000));
        let stack = Param::from_tensor(Tensor::<Offloaded, 3>::zeros([20, 20, 256], &CPU));
        let (table, stack): (Embedding<_>, _) =
            offload.load((EmbeddingConfig::new(400, 256).init(&CPU), stack), &file).unwrap();

        let rows = table.forward(Tensor::from_data([[399, 0, 17]], &CPU)).squeeze_dim(0);
        let expected = expanded::<2>(&file, "0.weight");
        assert!(
            is_same(rows, expected.select(0, Tensor::from_data([399, 0, 17], &CPU))),
            "{kind:?}"
        );
        let expected = expanded::<3>(&file, "1").narrow(0, 7, 1).neg();
        assert!(is_same(stack.val().narrow(0, 7, 1).neg(), expected), "{kind:?}");
        let moved = offload.report().models[0].streamed_bytes as usize;
        assert!(moved <= 3 * 4 * 256 + kind.bytes_of(21 * 256), "{kind:?} moved {moved}");
    }
}

#[test]
fn a_file_larger_than_the_host_budget_streams_in_place() {
    const LAYERS: usize = 36;
    let (number, kind) = BLOCK_TYPES[4];
    let blocks = finite_blocks(0, kind, 512 * 512);
    let file = (0..LAYERS).fold(Gguf::default(), |file, layer| {
        file.with_tensor(&layer.to_string(), number, &[512, 512], &blocks)
    });
    let (file, _folder) = opened(&file);
    let settings = OffloadConfig::new()
        .with_weight_budget(MemorySize::bytes(2 << 20))
        .with_host_budget(MemorySize::bytes(8 << 20));
    let offload = Offload::<Flex>::new(&CPU, settings).unwrap();
    let blank = |_| Param::from_tensor(Tensor::<Offloaded, 2>::zeros([512, 512], &CPU));
    let model = offload.load(Vec::from_iter((0..LAYERS).map(blank)), &file).unwrap();
    let expected = expanded::<2>(&file, "0").neg();
    assert!(model.iter().all(|weight| is_same(weight.val().neg(), expected.clone())));
    let report = offload.report();
    assert!(report.stored_bytes > 8 << 20 && report.peak_host_bytes <= 8 << 20, "{report}");
    assert_eq!(report.spilled_bytes, 0);
}

#[test]
fn an_export_has_the_expanded_values() {
    let (number, kind) = BLOCK_TYPES[7];
    let blocks = finite_blocks(0, kind, 4 * 256);
    let (file, folder) = opened(&Gguf::default().with_tensor("0", number, &[4, 256], &blocks));
    let (offload, path) = (offload(SMALL), folder.path().join("export.safetensors"));
    let model = [Param::from_tensor(Tensor::<Offloaded, 2>::zeros([4, 256], &CPU))];
    offload.export(&offload.load(model, &file).unwrap(), &path).unwrap();
    assert_eq!(Checkpoint::open(path).unwrap().values("0").unwrap(), file.values("0").unwrap());
}

#[test]
fn metadata_is_read_as_the_type_that_is_asked_for() {
    let file = Gguf::default()
        .with_value("name", "kite")
        .with_value("nested", json!([[1, 2], [3]]))
        .with_value("flag", true)
        .with_raw_value("signed", 3, &(-5i16).to_le_bytes())
        .with_raw_value("double", 12, &0.1f64.to_le_bytes());
    let (file, _folder) = opened(&file);
    assert!(file.metadata_keys().eq(["double", "flag", "name", "nested", "signed"]));
    assert_eq!(file.metadata("name").unwrap(), Some("kite".to_owned()));
    assert_eq!(file.metadata("nested").unwrap(), Some(vec![vec![1u8, 2], vec![3]]));
    assert_eq!(file.metadata("flag").unwrap(), Some(true));
    assert_eq!(file.metadata("signed").unwrap(), Some(-5i64));
    assert_eq!(file.metadata("double").unwrap(), Some(0.1f64));
    assert_eq!(file.metadata::<u8>("absent").unwrap(), None);
    for key in ["name", "signed"] {
        let message = file.metadata::<u32>(key).unwrap_err().to_string();
        assert!(message.contains("model.gguf") && message.contains(key), "{message}");
    }
}

#[test]
fn another_type_is_refused_by_name_if_the_model_needs_it() {
    for (number, name) in [(35, "TQ2_0"), (77, "number 77")] {
        let file = (Gguf::default().with_tensor("1", number, &[1, 256], &[1; 66])).with_tensor(
            "0",
            0,
            &[1, 256],
            &[0; 1024],
        );
        let (file, _folder) = opened(&file);
        let blank = || Param::from_tensor(Tensor::<Offloaded, 2>::zeros([1, 256], &CPU));
        let message = offload(SMALL).load([blank(), blank()], &file).unwrap_err().to_string();
        assert!(message.contains(name) && message.contains("`1`"), "{message}");
        let options = ModelOptions::new().allow_unused("1");
        offload(SMALL).with_options(options).load([blank()], &file).unwrap();
    }
}

#[test]
fn a_split_set_opens_from_any_part_and_names_one_that_is_missing_or_misplaced() {
    let [first, second] = [1, 2].map(|part| format!("llama-0000{part}-of-00002.gguf"));
    for part in [&first, &second] {
        let set = Checkpoint::open(format!("{FIXTURE}/{part}")).unwrap();
        assert_eq!((set.files().count(), set.keys().count()), (2, 21));
        assert_eq!(set.metadata("llama.block_count").unwrap(), Some(2));
    }
    let folder = tempfile::tempdir().unwrap();
    let with_first_as = |name: &str| {
        std::fs::copy(format!("{FIXTURE}/{first}"), folder.path().join(name)).unwrap();
        Checkpoint::open(folder.path().join(name)).unwrap_err().to_string()
    };
    assert!(with_first_as(&first).contains(&format!("`{second}` is missing")));
    assert!(with_first_as(&second).contains("it is not part 2 of 2"));
    assert!(with_first_as("llama.gguf").contains("must end like `-00001-of-00002.gguf`"));
}
