//! The shards' headers are the truth, and an index is a hint.

use burn::tensor::DType;
use burn_offload::{Checkpoint, ModelOptions};

use super::layer::{Files, SHAPE, assert_names, folder_of, load};
use crate::front::{File, index_of, values};

const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

fn weight(seed: usize) -> File {
    File::default().with("fc.weight", &values(seed, &SHAPE, DType::F32))
}

fn with_bias(file: File) -> File {
    file.with("fc.bias", &values(1, &SHAPE[..1], DType::F32))
}

fn bias() -> File {
    with_bias(File::default())
}

fn whole() -> File {
    with_bias(weight(0))
}

fn halves([first, second]: [&str; 2]) -> [(&str, Vec<u8>); 2] {
    [(first, weight(0).bytes()), (second, bias().bytes())]
}

fn index_over([first, second]: [&str; 2]) -> Vec<u8> {
    index_of(&[(first, &weight(0)), (second, &bias())]).into_bytes()
}

#[track_caller]
fn assert_loads(files: &Files) {
    let loaded = load(files, true, ModelOptions::new()).unwrap();
    assert!(loaded.weight == values(0, &SHAPE, DType::F32));
    assert_eq!(loaded.bias, Some(values(1, &SHAPE[..1], DType::F32)));
    assert_eq!(loaded.warnings, "");
}

#[track_caller]
fn assert_is_refused(files: &Files, words: &[&str]) {
    assert_names(&load(files, true, ModelOptions::new()).unwrap_err().to_string(), words);
}

#[test]
fn a_variant_loads_when_it_is_the_only_one() {
    let stem = "diffusion_pytorch_model";
    let index = format!("{stem}.safetensors.index.fp16.json");
    let new = [1, 2].map(|it| format!("{stem}.fp16-0000{it}-of-00002.safetensors"));
    let old = [1, 2].map(|it| format!("{stem}-0000{it}-of-00002.fp16.safetensors"));
    // Whoever downloads every JSON file gets this one too.
    let plain = format!("{stem}.safetensors.index.json");
    let plain = (&*plain, index_over(["a.safetensors", "b.safetensors"]));
    for names in [&new, &old].map(|names| names.each_ref().map(String::as_str)) {
        let [first, second] = halves(names);
        assert_loads(&[first.clone(), second.clone(), (&index, index_over(names))]);
        assert_loads(&[first.clone(), second.clone(), (&index, index_over(names)), plain.clone()]);
        assert_loads(&[first, second, (&index, index_over(SHARDS))]);
    }
    let both = ["model.fp16.safetensors", "model.bf16.safetensors"].map(|it| (it, whole().bytes()));
    assert_is_refused(&both, &[both[0].0, both[1].0]);
}

#[test]
fn an_index_may_list_what_no_shard_has() {
    let buffer = whole().with("rotary.inv_freq", &values(2, &[4], DType::F32));
    let shard = ("model-00001-of-00001.safetensors", whole().bytes());
    assert_loads(&[shard.clone(), (INDEX, index_of(&[(shard.0, &buffer)]).into_bytes())]);

    let extra = File::default().with("vision.weight", &values(2, &[4], DType::F32));
    let index = index_of(&[(shard.0, &whole()), ("vision.safetensors", &extra)]);
    assert_loads(&[shard, (INDEX, index.into_bytes())]);
}

#[test]
fn an_index_may_leave_shards_out_or_mix_them_up_or_be_absent() {
    let [first, second] = halves(SHARDS);
    let partial = index_of(&[(SHARDS[0], &weight(0))]).into_bytes();
    assert_loads(&[first.clone(), second.clone(), (INDEX, partial)]);
    assert_loads(&[first.clone(), second.clone(), (INDEX, index_over([SHARDS[1], SHARDS[0]]))]);
    assert_loads(&[first, second]);
}

#[test]
fn a_stale_index_gives_way_to_what_is_there() {
    let stale = [1, 2].map(|it| format!("model-0000{it}-of-00004.safetensors"));
    let index = (INDEX, index_over(stale.each_ref().map(String::as_str)));
    let [first, second] = halves(SHARDS);
    assert_loads(&[first, second, index.clone()]);
    assert_loads(&[("merged.safetensors", whole().bytes()), index.clone()]);
    let files = [(SINGLE, whole().bytes()), index];
    assert_loads(&files);
    let folder = folder_of(&files);
    let checkpoint = Checkpoint::open(folder.path().join(INDEX)).unwrap();
    assert!(checkpoint.files().eq([folder.path().join(SINGLE)]));
}

#[test]
fn a_download_that_is_not_finished_names_the_missing_shard() {
    let [first, _] = halves(SHARDS);
    let other = ("consolidated.safetensors", whole().bytes());
    assert_is_refused(&[first.clone(), (INDEX, index_over(SHARDS)), other], &[SHARDS[1]]);
    assert_is_refused(&[first], &[SHARDS[1]]);
}

#[test]
fn a_tensor_in_two_shards_loads_only_if_they_agree_or_the_index_chooses() {
    let files = |seed| [(SHARDS[0], weight(seed).bytes()), (SHARDS[1], whole().bytes())];
    assert_loads(&files(0));
    assert_is_refused(&files(5), &["`fc.weight` differs", SHARDS[0], SHARDS[1]]);
    let index = index_of(&[(SHARDS[0], &bias()), (SHARDS[1], &weight(0))]).into_bytes();
    assert_loads(&[files(5).to_vec(), vec![(INDEX, index)]].concat());

    let second_set = ("model-00001-of-00001.safetensors", whole().bytes());
    assert_is_refused(&[halves(SHARDS).to_vec(), vec![second_set]].concat(), &["two sets"]);
}

#[test]
fn a_name_that_a_header_has_twice_is_refused() {
    let mut bytes = weight(0).with("fc.wEight", &values(5, &SHAPE, DType::F32)).bytes();
    let at = bytes.windows(6).position(|it| it == b"wEight").unwrap();
    bytes[at + 1] = b'e';
    assert_is_refused(&[(SINGLE, bytes)], &["`fc.weight` is in it twice"]);
}
