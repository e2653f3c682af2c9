//! The example FLUX against diffusers, on the fixture that `tests/fixtures/flux/make.py` writes.

use burn::prelude::*;
use burn::tensor::Tolerance;
use burn_flex::Flex;
use burn_offload::{Checkpoint, ModelOptions, StorageFormat};
use burn_offload_models::flux::{Flux, FluxConfig, Positions, Prompt, unpack_latents};
use burn_offload_models::sampling::Schedule;
use burn_offload_support::testing::{self, Weights, is_same};

use crate::{CPU, Offloaded, offload, with_burns_kernels};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/flux");
const PATCHES: [usize; 2] = [3, 5];
/// A fifth of the model.
const BUDGET: u64 = 60_000;

fn config() -> FluxConfig {
    serde_json::from_slice(&std::fs::read(format!("{FOLDER}/transformer/config.json")).unwrap())
        .unwrap()
}

fn load(storage: StorageFormat) -> Flux<Offloaded> {
    let checkpoint = Checkpoint::open(format!("{FOLDER}/transformer")).unwrap();
    let loader = offload(BUDGET).with_options(ModelOptions::new().with_storage(storage));
    loader.load(config().init(&CPU), checkpoint.with_pytorch_layout()).unwrap()
}

fn stored(name: &str) -> TensorData {
    testing::stored(format!("{FOLDER}/tensors.safetensors"), name)
}

fn inputs<B: Backend>() -> (Tensor<B, 2>, Prompt<B>) {
    let device = Default::default();
    let of_one_image = |name| Tensor::<B, 3>::from_data(stored(name), &device).squeeze_dim(0);
    let prompt = Prompt {
        text: of_one_image("prompt_embeds"),
        pooled: Tensor::from_data(stored("pooled_prompt_embeds"), &device),
        guidance: 3.5,
        positions: Positions::new(&config(), 7, PATCHES, &device),
    };
    (of_one_image("latents"), prompt)
}

fn denoise<B: Backend>(model: &Flux<B>) -> Tensor<B, 4> {
    let ((noise, prompt), levels) = (inputs(), Schedule::default().levels(3, 15));
    unpack_latents(
        levels.into_iter().fold(noise, |it, levels| model.step(it, levels, &prompt)),
        PATCHES,
    )
}

#[test]
fn one_pass_and_the_loop_give_diffusers_numbers() {
    // Most of this is diffusers' own rounding of angles near 3500 to f32.
    let tolerance = Tolerance::absolute(2e-4);
    let (model, (latents, prompt)) = (load(StorageFormat::Native), inputs());
    let velocity = model.forward(latents, 0.7, &prompt).unsqueeze::<3>();
    velocity.into_data().assert_approx_eq::<f32>(&stored("velocity"), tolerance);
    denoise(&model).into_data().assert_approx_eq::<f32>(&stored("denoised"), tolerance);
}

#[test]
fn the_latents_are_those_of_the_resident_model() {
    with_burns_kernels(|| {
        for storage in [StorageFormat::Native, StorageFormat::Lossless, StorageFormat::Fp8E4m3] {
            let model = load(storage);
            let resident = Weights::of(&model).fill(config().init::<Flex>(&CPU));
            assert!(is_same(denoise(&model), denoise(&resident)), "{storage:?}");
        }
    });
}

#[test]
fn the_full_model_has_the_size_of_flux() {
    let plan = offload(1 << 30).dry_run(&FluxConfig::dev().init::<Offloaded>(&CPU)).unwrap();
    assert_eq!(plan.model_bytes / 4, 11_901_408_320);
}
