//! Gives a plain model and an offloaded one the same weights.

use std::path::Path;

use burn::module::{ModuleMapper, Param, Quantizer};
use burn::prelude::*;
use burn::tensor::quantization::{Calibration, QuantLevel, QuantScheme, QuantValue};
use burn::tensor::{Distribution, bf16};
use burn_offload_core::storage::Checkpoint;
use burn_offload_models::Zoo;
use burn_store::{ModuleSnapshot, SafetensorsStore};
use serde::de::DeserializeOwned;
use serde_json::json;

/// A model's weights as a safetensors file in memory.
#[derive(Clone, PartialEq)]
pub struct Weights(pub Vec<u8>);

impl Weights {
    pub fn of<B: Backend>(model: &impl Module<B>) -> Self {
        let mut store = SafetensorsStore::from_bytes(None).clear_metadata();
        model.save_into(&mut store).unwrap();
        Self(store.get_bytes().unwrap())
    }

    pub fn store(&self) -> SafetensorsStore {
        SafetensorsStore::from_bytes(Some(self.0.clone()))
    }

    pub fn checkpoint_in(&self, folder: &Path) -> Checkpoint {
        std::fs::write(folder.join("model.safetensors"), &self.0).unwrap();
        Checkpoint::open(folder).unwrap()
    }

    pub fn fill<B: Backend, M: Module<B>>(&self, mut model: M) -> M {
        model.load_from(&mut self.store()).unwrap();
        model
    }
}

/// A resident zoo in which no two weights are alike, except the tied ones. Its values are bf16
/// ones, which lossless packing takes.
pub fn zoo<B: Backend>(device: &B::Device) -> (Zoo<B>, Weights) {
    let mut model = round_to_bf16(jittered(Zoo::<B>::new(device)));
    model.head = model.tokens.weight.clone();
    let weights = Weights::of(&model);
    (weights.fill(Zoo::new(device)), weights)
}

/// Makes even the gains and biases differ from each other.
pub fn jittered<B: Backend, M: Module<B>>(model: M) -> M {
    struct Jitter;

    impl<B: Backend> ModuleMapper<B> for Jitter {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
            param.map(|it| it.random_like(Distribution::Uniform(0.0, 0.1)) + it)
        }
    }

    model.map(&mut Jitter)
}

pub fn round_to_bf16<B: Backend, M: Module<B>>(model: M) -> M {
    struct Round;

    impl<B: Backend> ModuleMapper<B> for Round {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
            param.map(|it| Tensor::from_data(it.to_data().convert::<bf16>(), &it.device()))
        }
    }

    model.map(&mut Round)
}

/// Bit for bit, and without the NaN that would hide a difference.
pub fn is_same<A: Backend, B: Backend, const D: usize>(
    found: Tensor<A, D>,
    expected: Tensor<B, D>,
) -> bool {
    let expected = expected.into_data();
    assert!(expected.iter::<f32>().all(f32::is_finite));
    found.into_data() == expected
}

#[track_caller]
pub fn assert_same_steps<A: Backend, B: Backend>(found: &Zoo<A>, expected: &Zoo<B>, steps: usize) {
    for step in 0..steps {
        assert!(is_same(found.forward(step), expected.forward(step)), "step {step} differs");
    }
}

/// Every `StorageFormat` that packs, with a quantized scheme of each width. They are spelled as in
/// a config, because this package cannot depend on the one that has the type.
pub fn formats<Format: DeserializeOwned>() -> [Format; 8] {
    let (eight, four) = (scheme(QuantValue::Q8S, None), scheme(QuantValue::Q4F, Some(4)));
    let formats = json!([
        "lossless", "fp8_e4m3", "fp8_e5m2", "fp8_scaled", "f16", "bf16",
        { "quantized": eight }, { "quantized": four },
    ]);
    serde_json::from_value(formats).unwrap()
}

pub fn scheme(value: QuantValue, block: Option<u8>) -> QuantScheme {
    let level = block.map_or(QuantLevel::Tensor, |len| QuantLevel::block([len]));
    QuantScheme::default().with_value(value).with_level(level)
}

/// Quantizes the matrices of a zoo's blocks with Burn's own quantizer.
pub fn quantize_blocks<B: Backend>(mut model: Zoo<B>, scheme: QuantScheme) -> Zoo<B> {
    let mut quantizer = Quantizer { calibration: Calibration::MinMax, scheme };
    for block in &mut model.trunk.blocks {
        for weight in [&mut block.up.weight, &mut block.down.weight] {
            *weight = weight.clone().quantize_weights(&mut quantizer);
        }
    }
    model
}
