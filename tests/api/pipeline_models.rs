//! The decoder and T5 by themselves, against what `tests/fixtures/pipeline/make.py` wrote.

use burn::prelude::*;
use burn::tensor::Tolerance;
use burn_offload::{Checkpoint, ModelOptions};
use burn_offload_hub::{Fetch, Files, read_json};
use burn_offload_models::t5::T5Config;
use burn_offload_models::vae::VaeConfig;
use burn_offload_support::testing::stored;

use crate::{CPU, Offloaded, offload};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/pipeline");

fn expected(name: &str) -> TensorData {
    stored(format!("{FOLDER}/tensors.safetensors"), name)
}

#[test]
fn the_decoder_gives_diffusers_picture_in_tiles_of_any_size() {
    let config: VaeConfig = read_json(format!("{FOLDER}/model/vae/config.json").as_ref()).unwrap();
    let checkpoint = Checkpoint::open(format!("{FOLDER}/model/vae")).unwrap().with_pytorch_layout();
    let loader = offload(20_000).with_options(ModelOptions::new().allow_unused("^(encoder|quant)"));
    let model = loader.load(config.init::<Offloaded>(&CPU), checkpoint).unwrap();
    for (tile_values, count) in [(config.tile_values(28 * 20), 1), (500, 4), (1, 28)] {
        let tiles = model.forward(Tensor::from_data(expected("decoder_input"), &CPU), tile_values);
        assert_eq!(tiles.len(), count);
        let found = Tensor::cat(tiles, 0).into_data();
        found.assert_approx_eq::<f32>(&expected("decoder_output"), Tolerance::absolute(1e-4));
    }
}

#[test]
fn the_full_decoder_has_the_size_of_fluxs() {
    let plan = offload(1 << 30).dry_run(&VaeConfig::default().init::<Offloaded>(&CPU)).unwrap();
    assert_eq!(plan.model_bytes / 4, 49_545_475);
}

#[test]
#[ignore = "downloads google/flan-t5-small, which is 308 MB"]
fn t5_gives_the_numbers_of_transformers_with_real_weights() {
    let files = Files::open("google/flan-t5-small", &Default::default()).unwrap();
    let config: T5Config = read_json(&files.path("config.json").unwrap()).unwrap();
    let checkpoint = Checkpoint::open(files.checkpoint("model", Fetch::Whole).unwrap()).unwrap();
    let options = ModelOptions::new().allow_unused("^(decoder|lm_head)");
    let loader = offload(16 << 20).with_options(options);
    let model = loader.load(config.init::<Offloaded>(&CPU), checkpoint.with_pytorch_layout());
    let output = model.unwrap().forward(&Vec::from_iter(expected("flan_tokens").iter()));
    let found = output.slice(s![.., ..;32]).into_data();
    found.assert_approx_eq::<f32>(&expected("flan_output"), Tolerance::absolute(1e-5));
}
