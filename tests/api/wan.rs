//! The example Wan against diffusers, on the fixture that `tests/fixtures/wan/make.py` writes.

use burn::prelude::*;
use burn::tensor::Tolerance;
use burn_flex::Flex;
use burn_offload::Checkpoint;
use burn_offload_models::wan::{Positions, Wan, WanConfig};
use burn_offload_support::testing::{Weights, is_same};
use burn_store::{ModuleStore, SafetensorsStore};

use crate::{CPU, Offloaded, offload};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/wan");

fn stored(name: &str) -> TensorData {
    let mut store = SafetensorsStore::from_file(format!("{FOLDER}/tensors.safetensors"));
    store.get_all_snapshots().unwrap()[name].to_data().unwrap()
}

fn velocity<B: Backend>(model: &Wan<B>, config: &WanConfig) -> Tensor<B, 4> {
    let device = Default::default();
    let (latents, text) =
        (Tensor::from_data(stored("latents"), &device), Tensor::from_data(stored("text"), &device));
    model.forward(latents, 700.0, text, &Positions::new(config, [3, 4, 10], &device))
}

#[test]
fn a_pass_gives_diffusers_numbers_and_those_of_the_resident_model() {
    let config = std::fs::read(format!("{FOLDER}/transformer/config.json")).unwrap();
    let config: WanConfig = serde_json::from_slice(&config).unwrap();
    config.check().unwrap();
    let checkpoint = Checkpoint::open(format!("{FOLDER}/transformer")).unwrap();
    let offload = offload(40_000);
    let model = offload.load(config.init(&CPU), checkpoint.with_pytorch_layout()).unwrap();
    assert_eq!(offload.report().unused_tensor_count, 0);

    let found = velocity(&model, &config);
    found.to_data().assert_approx_eq::<f32>(&stored("velocity"), Tolerance::absolute(5e-5));
    let resident = Weights::of(&model).fill(config.init::<Flex>(&CPU));
    assert!(is_same(found, velocity(&resident, &config)));
}

#[test]
fn the_default_has_the_size_of_wan_14b_and_one_for_images_is_refused() {
    let plan = offload(1 << 30).dry_run(&WanConfig::default().init::<Offloaded>(&CPU)).unwrap();
    assert_eq!(plan.model_bytes / 4, 14_288_491_584);
    assert!(WanConfig { image_dim: Some(1280), ..WanConfig::default() }.check().is_err());
}
