//! A GGUF file that is cut short or lies is refused by its cause.

use burn_offload::{Checkpoint, Error};
use burn_offload_support::testing::{BLOCK_TYPES, Gguf, finite_blocks};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use serde::de::IgnoredAny;
use serde_json::json;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

fn whole() -> Gguf {
    let (number, kind) = BLOCK_TYPES[7];
    Gguf::default()
        .with_value("general.alignment", 32)
        .with_value("words", json!([["a", "kite"], ["red"]]))
        .with_tensor("blocks", number, &[2, 256], &finite_blocks(0, kind, 512))
        .with_tensor("floats", 0, &[2, 8], &[1; 64])
}

/// Opens it, and reads all that it has.
fn read(bytes: &[u8]) -> Result<(), Error> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("w.gguf"), bytes).unwrap();
    let file = Checkpoint::open(folder.path().join("w.gguf"))?;
    file.metadata_keys().try_for_each(|key| file.metadata::<IgnoredAny>(key).map(drop))?;
    file.keys().try_for_each(|key| file.values(key).map(drop))
}

fn array_of(kind: u32, count: u64) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &count.to_le_bytes()].concat()
}

#[test]
fn each_fault_is_named() {
    let bytes = whole().bytes();
    read(&bytes).unwrap();
    let patched = |at: usize, new: &[u8]| [&bytes[..at], new, &bytes[at + new.len()..]].concat();
    let edited = |change: fn(&mut Gguf)| {
        let mut file = whole();
        change(&mut file);
        file.bytes()
    };
    let with = |kind, value: &[u8]| whole().with_raw_value("odd", kind, value).bytes();
    let huge = u64::MAX.to_le_bytes();
    for (bytes, cause) in [
        (patched(4, &[1]), "version 1 of GGUF"),
        (patched(4, &[0, 0, 0, 3]), "big-endian"),
        (patched(8, &huge), "tensors, of at most 65536"),
        (patched(16, &huge), "metadata entries, of at most 65536"),
        (patched(24, &huge), "bytes in a name"),
        (patched(32, &[0xff]), "a name is not UTF-8"),
        (with(STRING, &huge), "bytes in a string"),
        (with(STRING, &(1u64 << 20).to_le_bytes()), "truncated inside its header"),
        (with(STRING, &[1, 0, 0, 0, 0, 0, 0, 0, 0xff]), "`odd` cannot be read"),
        (with(ARRAY, &array_of(0, 1 << 40)), "items in an array"),
        (with(ARRAY, &array_of(ARRAY, 1).repeat(100_000)), "nested more than 8 deep"),
        (with(13, &[]), "no value has the type 13 (at `odd`)"),
        (whole().with_value("general.alignment", 0).bytes(), "alignment of 0"),
        (edited(|it| it.metadata.push(it.metadata[1].clone())), "`words` is in it twice"),
        (edited(|it| it.tensors[1].name = "blocks".into()), "`blocks` is in it twice"),
        (edited(|it| it.tensors[0].shape = vec![1; 9]), "has 9 axes"),
        (edited(|it| it.tensors[0].shape = vec![4, 128]), "no whole blocks of Q4_K"),
        (edited(|it| it.tensors[0].shape = vec![1 << 60, 0, 256]), "cannot have the shape"),
        (edited(|it| it.tensors[0].kind = 13), "`floats` lies at 288, where `blocks` ends at 352"),
        (edited(|it| it.tensors[1].offset = u64::MAX), "where `blocks` ends at 288"),
        (edited(|it| it.tensors[1].shape = vec![1 << 40]), "short of the end of `floats`"),
        (edited(|it| it.data.extend([0; 3])), "3 bytes more than its header accounts for"),
    ] {
        let message = read(&bytes).expect_err(cause).to_string();
        assert!(message.contains("w.gguf") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_file_cut_anywhere_says_that_it_is_truncated() {
    let bytes = whole().bytes();
    for len in 0..bytes.len() {
        let message = read(&bytes[..len]).unwrap_err().to_string();
        assert!(message.contains("truncated"), "at {len}: {message}");
    }
}

/// `PROPTEST_CASES` makes it a longer run.
fn config() -> Config {
    let cases = Config::default().cases.max(2000);
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}

/// Bytes, and the numbers that lie at the edges of counts and sizes.
fn patch() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        any::<u8>().prop_map(|it| vec![it]),
        (0u8..42).prop_map(|it| vec![it]),
        (0..64u32, 0..2u64).prop_map(|(bit, less)| ((1u64 << bit) - less).to_le_bytes().into()),
        Just(vec![0xff; 8]),
    ]
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn no_damage_to_a_header_panics(patches in prop::collection::vec((any::<Index>(), patch()), 1..4)) {
        let mut bytes = whole().bytes();
        let header = bytes.len() - whole().data.len();
        for (at, patch) in patches {
            bytes[at.index(header)..][..patch.len()].copy_from_slice(&patch);
        }
        if let Err(error) = read(&bytes) {
            prop_assert!(error.to_string().contains("w.gguf"), "{error}");
        }
    }
}
