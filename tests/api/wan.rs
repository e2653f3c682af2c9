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
    model
        .forward(latents, 700.0, &[text], &Positions::new(config, [3, 4, 10], 1, &device))
        .remove(0)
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
fn passes_give_the_same_together_as_in_turns_and_then_fetch_each_weight_once() {
    let config = std::fs::read(format!("{FOLDER}/transformer/config.json")).unwrap();
    let config: WanConfig = serde_json::from_slice(&config).unwrap();
    let run = |texts: usize, joined: usize| {
        let checkpoint = Checkpoint::open(format!("{FOLDER}/transformer")).unwrap();
        let offload = offload(20_000);
        let model = offload.load(config.init(&CPU), checkpoint.with_pytorch_layout()).unwrap();
        let text = Tensor::<Offloaded, 2>::from_data(stored("text"), &CPU);
        let (latents, all) = (Tensor::from_data(stored("latents"), &CPU), [-text.clone(), text]);
        let positions = Positions::new(&config, [3, 4, 10], joined, &CPU);
        let mut velocities = model.forward(latents, 700.0, &all[2 - texts..], &positions);
        let last = velocities.pop().unwrap().into_data();
        last.assert_approx_eq::<f32>(&stored("velocity"), Tolerance::absolute(5e-5));
        offload.report().streamed_bytes
    };
    let [alone, together, in_turns] = [run(1, 1), run(2, 2), run(2, 1)];
    assert!(together <= alone && alone < in_turns, "{alone}, {together} and {in_turns}");
}

#[test]
fn the_default_has_the_size_of_wan_14b_and_one_for_images_is_refused() {
    let plan = offload(1 << 30).dry_run(&WanConfig::default().init::<Offloaded>(&CPU)).unwrap();
    assert_eq!(plan.model_bytes / 4, 14_288_491_584);
    assert!(WanConfig { image_dim: Some(1280), ..WanConfig::default() }.check().is_err());
}
