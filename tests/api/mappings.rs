//! Mappings that rename tensors and move their rows.

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::DType;
use burn_offload::{Checkpoint, Mapping};
use burn_offload_support::testing::{BLOCK_TYPES, File, Gguf, finite_blocks, values};
use tempfile::TempDir;

use crate::{CPU, Offloaded, gguf, offload};

const WIDTH: usize = 256;

pub fn opened(file: &File) -> (Checkpoint, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    file.write(folder.path().join("model.safetensors"));
    (Checkpoint::open(folder.path()).unwrap(), folder)
}

/// Each has a `first.weight` of 12 rows and a `second.weight` of 6.
fn every_form() -> Vec<(Checkpoint, TempDir)> {
    let both = [("first", 12, 1), ("second", 6, 2)];
    let floats = both.iter().fold(File::default(), |file, &(name, rows, seed)| {
        file.with(&format!("{name}.weight"), &values(seed, &[rows, WIDTH], DType::BF16))
    });
    let scaled = |grid: fn(usize) -> Vec<usize>| {
        both.iter().fold(File::default(), |file, &(name, rows, seed)| {
            let codes = finite_blocks(seed as u64, BLOCK_TYPES[4].1, rows * WIDTH);
            file.with_raw(
                &format!("{name}.weight"),
                "F8_E4M3",
                &[rows, WIDTH],
                &codes[..rows * WIDTH],
            )
            .with(&format!("{name}.weight_scale"), &values(seed, &grid(rows), DType::F32))
        })
    };
    let (number, kind) = BLOCK_TYPES[9];
    let blocks = both.iter().fold(Gguf::default(), |file, &(name, rows, seed)| {
        let blocks = finite_blocks(seed as u64, kind, rows * WIDTH);
        file.with_tensor(&format!("{name}.weight"), number, &[rows, WIDTH], &blocks)
    });
    let grids = [|_| vec![], |rows| vec![rows, 1], |_| vec![1, WIDTH], |rows| vec![rows / 3, 4]];
    let files = grids.map(scaled).into_iter().chain([floats]);
    files.map(|file| opened(&file)).chain([gguf::opened(&blocks)]).collect()
}

fn rows_of(file: &Checkpoint, module: &str) -> Vec<Vec<f32>> {
    file.values(&format!("{module}.weight")).unwrap().chunks(WIDTH).map(<[_]>::to_vec).collect()
}

#[derive(Module, Debug)]
struct Matrix<B: Backend> {
    weight: Param<Tensor<B, 2>>,
}

/// The modules `0`, `1` and so on must stream as `expected`, in whole and row by row.
#[track_caller]
fn assert_streams(file: &Checkpoint, mapping: &Mapping, expected: &[&[Vec<f32>]]) {
    let blank = |rows: &&[_]| Matrix::<Offloaded> {
        weight: Param::from_tensor(Tensor::zeros([rows.len(), WIDTH], &CPU)),
    };
    let (offload, file) = (offload(1 << 20), file.clone().with_mapping(mapping).unwrap());
    let model = offload.load(Vec::from_iter(expected.iter().map(blank)), file).unwrap();
    for (Matrix { weight }, rows) in model.iter().zip(expected) {
        let last = weight.val().narrow(0, rows.len() - 1, 1).neg().neg();
        assert!(last.into_data().to_vec::<f32>().unwrap() == rows[rows.len() - 1]);
        assert!(weight.val().neg().neg().into_data().to_vec::<f32>().unwrap() == rows.concat());
    }
    let report = offload.report();
    assert!(report.models[0].unused_tensors.is_empty() && report.spilled_bytes == 0, "{report}");
}

#[test]
fn rows_are_split_joined_and_reordered_with_their_scales_and_blocks() {
    for (file, _folder) in every_form() {
        let (first, second) = (rows_of(&file, "first"), rows_of(&file, "second"));
        let split = Mapping::new().split("first", [("0", 1), ("1", 2)]).rename("second", "2");
        assert_streams(&file, &split, &[&first[..4], &first[4..], &second]);

        let joined = [second, first].concat();
        let join = Mapping::new().join([("second", 1), ("first", 2)], "0");
        assert_streams(&file, &join, &[&joined]);

        let order = |rows: usize| Vec::from_iter((0..rows).map(|row| row * 5 % rows));
        let reordered = Vec::from_iter(order(18).into_iter().map(|row| joined[row].clone()));
        let all = join.reorder("0", order).rename("0", "all").split("all", [("0", 1), ("1", 1)]);
        assert_streams(&file, &all, &[&reordered[..9], &reordered[9..]]);
    }
}

#[test]
fn a_rule_takes_whole_names_keeps_their_numbers_and_moves_biases() {
    let data = |rows| values(1, &[rows], DType::F32);
    let names = ["net.b.3.qk.bias", "net.b.12.qk.bias", "net.b.3.qkv.bias", "network.bias"];
    let (file, _folder) =
        opened(&names.iter().fold(File::default(), |file, it| file.with(it, &data(4))));
    let mapping = Mapping::new().rename("net", "").split("b.*.qk", [("c.*.q", 3), ("c.*.k", 1)]);
    let file = file.with_mapping(&mapping).unwrap();
    let mut keys = Vec::from_iter(file.keys());
    keys.sort_unstable();
    let expected = "b.3.qkv.bias c.12.k.bias c.12.q.bias c.3.k.bias c.3.q.bias network.bias";
    assert_eq!(keys.join(" "), expected);
    assert_eq!(file.values("c.12.k.bias").unwrap(), data(4).to_vec::<f32>().unwrap()[3..]);
}

#[test]
fn a_rule_that_cannot_be_followed_is_named() {
    let file = File::default()
        .with("a.weight", &values(1, &[6, 2], DType::F32))
        .with("b.weight", &values(2, &[6, 3], DType::F32));
    let ((file, _folder), new) = (opened(&file), Mapping::new);
    for (mapping, cause) in [
        (new().rename("a", "b"), "`a.weight` the name `b.weight`"),
        (new().rename("a.*", "c"), "must have as many `*`"),
        (new().split("a", [("c", 1), ("d", 3)]), "6 rows, which do not make 4 equal shares"),
        (new().split("a", [("c", 0)]), "shares above zero"),
        (new().join([("a", 1), ("b", 1)], "c"), "differ in type, width or scales"),
        (new().join([("a", 1), ("b", 2)], "c"), "does not have its share"),
        (new().join([("a", 1), ("z", 1)], "c"), "lacks its part number 2"),
        (new().reorder("a", |rows| vec![0; rows]), "does not list each once"),
    ] {
        let message = file.clone().with_mapping(&mapping).expect_err(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}
