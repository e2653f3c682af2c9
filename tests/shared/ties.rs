//! A shared `ParamId` fills a missing weight only where that is sure to be right.

use burn::nn::{EmbeddingConfig, LinearConfig, LinearLayout};
use burn::tensor::DType;
use burn_offload::{Checkpoint, Error, ModelOptions};
use burn_store::SafetensorsStore;

use super::layer::{assert_names, folder_of};
use crate::front::{Embedding, File, Linear, Model, Tensor, Tied, device, values};
use crate::offload;

const WIDTH: usize = 16;

#[derive(Clone, Copy, Debug)]
enum Tie {
    ById(LinearLayout),
    ByTranspose,
}

fn tied(words: usize, tie: Tie) -> Tied {
    let embed: Embedding = EmbeddingConfig::new(words, WIDTH).init(&device());
    let layout = if let Tie::ById(layout) = tie { layout } else { LinearLayout::Row };
    let mut head: Linear =
        LinearConfig::new(WIDTH, words).with_bias(false).with_layout(layout).init(&device());
    match tie {
        Tie::ById(_) => head.weight.id = embed.weight.id,
        Tie::ByTranspose => head.weight = embed.weight.clone().map(Tensor::transpose),
    }
    Tied { embed, head }
}

fn load<M: Model>(model: M, file: &File, options: ModelOptions) -> Result<M, Error> {
    let folder = folder_of(&[("model.safetensors", file.bytes())]);
    let checkpoint = Checkpoint::open(&folder)?.with_pytorch_layout();
    offload(1 << 20).with_options(options).load(model, checkpoint)
}

#[test]
fn a_head_is_its_tables_transpose_whichever_of_them_the_file_has() {
    let ties = [Tie::ById(LinearLayout::Col), Tie::ByTranspose, Tie::ById(LinearLayout::Row)];
    for (words, tie) in [WIDTH, 24].into_iter().flat_map(|words| ties.map(|tie| (words, tie))) {
        let table = values(0, &[words, WIDTH], DType::F32);
        for name in ["embed.weight", "head.weight"] {
            let file = File::default().with(name, &table);
            let loaded = load(tied(words, tie), &file, ModelOptions::new());
            if words == WIDTH && matches!(tie, Tie::ById(LinearLayout::Row)) {
                assert_names(&loaded.unwrap_err().to_string(), &["`head.weight`", "square"]);
                continue;
            }
            let Tied { embed, head } = loaded.unwrap();
            for found in [embed.weight.val(), head.weight.val().transpose()] {
                assert!((found * 1.0).into_data() == table, "{words} words, {tie:?}, {name}");
            }
        }
    }
}

fn layers(count: usize) -> File {
    let add = |file: File, index| {
        file.with(&format!("{index}.weight"), &values(index, &[WIDTH; 2], DType::F32))
    };
    (0..count).fold(File::default(), add)
}

fn linear() -> Linear {
    LinearConfig::new(WIDTH, WIDTH).with_bias(false).init(&device())
}

#[test]
fn cloned_layers_that_the_file_lacks_are_missing() {
    for count in [1, 5] {
        let mut store =
            SafetensorsStore::from_bytes(Some(layers(count).bytes())).allow_partial(true);
        for loaded in [
            load(vec![linear(); 9], &layers(count), ModelOptions::new()),
            offload(1 << 20).load(vec![linear(); 9], &mut store),
        ] {
            let error = loaded.unwrap_err();
            assert!(
                matches!(&error, Error::MissingWeights { paths, .. } if paths.len() == 9 - count)
            );
            assert_names(&error.to_string(), &["`8.weight`", "clones"]);
        }
    }
    let first = linear();
    let error = load((first.clone(), first), &layers(1), ModelOptions::new()).unwrap_err();
    assert_names(&error.to_string(), &["`1.weight`", "clones"]);
}

#[test]
fn cloned_layers_get_their_own_values_or_are_tied_on_request() {
    let weight_of = |layer: &Linear| layer.weight.val().transpose().into_data();
    let model = load(vec![linear(); 3], &layers(3), ModelOptions::new()).unwrap();
    assert!(model.iter().map(weight_of).eq((0..3).map(|it| values(it, &[WIDTH; 2], DType::F32))));

    let model =
        load(vec![linear(); 3], &layers(1), ModelOptions::new().allow_missing("[12]")).unwrap();
    assert!(model.iter().all(|layer| weight_of(layer) == values(0, &[WIDTH; 2], DType::F32)));
    let model =
        load(vec![linear(); 3], &layers(2), ModelOptions::new().allow_missing("2")).unwrap();
    assert!(model[..2].iter().all(|layer| weight_of(layer) != weight_of(&model[2])));
}
