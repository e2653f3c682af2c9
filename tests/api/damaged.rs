//! Checkpoints that cannot be used are refused at once, by name and cause.

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::DType;
use burn_flex::Flex;
use burn_offload::{Checkpoint, Error};
use burn_offload_support::testing::{File, index_of, values};
use burn_store::{BurnpackStore, ModuleSnapshot};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use crate::{CPU, Offloaded, SMALL, offload};

const INDEX: &str = "model.safetensors.index.json";

fn tensors() -> [TensorData; 2] {
    [0, 1].map(|seed| values(seed, &[4, 6], DType::F32))
}

fn whole() -> File {
    File::default().with("0", &tensors()[0]).with("1", &tensors()[1])
}

fn load(files: &[(&str, Vec<u8>)]) -> Result<[TensorData; 2], Error> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    let model = [(); 2].map(|()| Param::from_tensor(Tensor::<Offloaded, 2>::zeros([4, 6], &CPU)));
    let model = offload(SMALL).load(model, Checkpoint::open(&folder)?)?;
    Ok(model.map(|param| param.val().into_data()))
}

#[test]
fn a_damaged_file_is_named_with_its_cause() {
    let bytes = whole().bytes();
    let edited = |key: &str, value| {
        let mut file = whole();
        file.header["1"][key] = value;
        file.bytes()
    };
    for (bytes, cause) in [
        (Vec::new(), "empty or truncated"),
        (bytes[..40].to_vec(), "truncated inside its header"),
        (bytes[..bytes.len() - 7].to_vec(), "truncated, 7 bytes short of the end of `1`"),
        ([&bytes[..], &[0; 3]].concat(), "3 bytes more than its header accounts for"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n".to_vec(), "git lfs pull"),
        (b"<!DOCTYPE html><html>".to_vec(), "neither safetensors nor burnpack"),
        (b"PK\x03\x04 an archive of pickles".to_vec(), "`PytorchStore`"),
        ([&u64::MAX.to_le_bytes(), &bytes[8..]].concat(), "which is impossible"),
        (edited("data_offsets", json!([192, 96])), "`1` of shape [4, 6] cannot lie at 192..96"),
        (edited("data_offsets", json!([48, 144])), "cannot lie at 48..144"),
        (edited("data_offsets", json!([u64::MAX - 96, u64::MAX])), "short of the end of `1`"),
        (edited("shape", json!([u64::MAX, u64::MAX, 0])), "cannot lie"),
        (edited("shape", json!([-4, 6])), "damaged at `1`"),
    ] {
        let message = load(&[("w.safetensors", bytes)]).unwrap_err().to_string();
        assert!(message.contains("w.safetensors") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_bad_index_or_folder_is_named_with_its_cause() {
    let pointing_to = |shard| (INDEX, index_of(&[(shard, &whole())]).into_bytes());
    let file = |name| (name, whole().bytes());
    let half = ("a.safetensors", File::default().with("0", &tensors()[0]).bytes());
    for (files, cause) in [
        (vec![pointing_to("a.safetensors")], "shard `a.safetensors` is missing"),
        (vec![pointing_to("../a.safetensors")], "outside its folder"),
        (vec![pointing_to("/a.safetensors")], "outside its folder"),
        (vec![pointing_to("a.safetensors"), half], "puts `1` in `a.safetensors`"),
        (vec![(INDEX, b"{}".to_vec())], "missing field `weight_map`"),
        (
            vec![file("a.safetensors"), file("b.safetensors")],
            "a.safetensors, b.safetensors and no index",
        ),
        (vec![file("pytorch_model.bin")], "holds no .safetensors"),
    ] {
        let message = load(&files).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(
        load(&[file("model.safetensors"), file("model.fp16.safetensors")]).unwrap(),
        tensors()
    );
}

fn burnpack() -> Vec<u8> {
    let mut store = BurnpackStore::from_bytes(None);
    let model = tensors().map(|data| Param::<Tensor<Flex, 2>>::from_data(data, &CPU));
    model.save_into(&mut store).unwrap();
    store.get_bytes().unwrap().to_vec()
}

#[derive(Clone, Debug)]
enum Damage {
    Replace(Index, u8),
    Insert(Index, u8),
    Truncate(Index),
}

impl Damage {
    /// Changes only the first `head` bytes, though a truncation may fall anywhere.
    fn apply(&self, mut bytes: Vec<u8>, head: usize) -> Vec<u8> {
        match *self {
            Self::Replace(at, byte) => bytes[at.index(head)] = byte,
            Self::Insert(at, byte) => bytes.insert(at.index(head), byte),
            Self::Truncate(at) => bytes.truncate(at.index(bytes.len())),
        }
        bytes
    }
}

fn damage() -> impl Strategy<Value = Damage> {
    let place = || (any::<Index>(), prop_oneof![any::<u8>(), b'0'..=b'9']);
    prop_oneof![
        place().prop_map(|(at, byte)| Damage::Replace(at, byte)),
        place().prop_map(|(at, byte)| Damage::Insert(at, byte)),
        any::<Index>().prop_map(Damage::Truncate),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_safetensors_header_gives_an_error_or_the_true_weights(damage in damage()) {
        let bytes = whole().bytes();
        let head = bytes.len() - whole().data.len();
        if let Ok(found) = load(&[("w.safetensors", damage.apply(bytes, head))]) {
            prop_assert_eq!(found, tensors());
        }
    }

    #[test]
    fn a_damaged_burnpack_header_gives_an_error_or_the_true_weights(damage in damage()) {
        let bytes = burnpack();
        let head = 10 + usize::from(u16::from_le_bytes([bytes[6], bytes[7]]));
        if let Ok(found) = load(&[("w.bpk", damage.apply(bytes, head))]) {
            prop_assert_eq!(found, tensors());
        }
    }

    #[test]
    fn a_damaged_index_gives_an_error_or_the_true_weights(damage in damage()) {
        let shards = [0, 1].map(|it| File::default().with(&it.to_string(), &tensors()[it]));
        let index = index_of(&[("0.safetensors", &shards[0]), ("1.safetensors", &shards[1])]);
        let index = (INDEX, damage.apply(index.clone().into_bytes(), index.len()));
        let files = [index, ("0.safetensors", shards[0].bytes()), ("1.safetensors", shards[1].bytes())];
        if let Ok(found) = load(&files) {
            prop_assert_eq!(found, tensors());
        }
    }
}
