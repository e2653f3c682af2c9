//! What the shared tests need of Burn 0.21.

use std::sync::LazyLock;

use burn::module::{Module, Param};
use burn::nn;
use burn::prelude::Backend;
use burn::tensor::{Float, TensorData};
use burn_flex::{Flex, FlexDevice};
use burn_offload_models::Zoo;
pub use burn_offload_support::testing::{File, formats, index_of, values};
use burn_offload_support::testing::{Weights, zoo};
use burn_store::SafetensorsStore;

use crate::{CPU, Offloaded};

pub const IS_CUDA: bool = false;

pub type Offload = burn_offload::Offload<Flex>;
pub type Tensor<const D: usize, K = Float> = burn::tensor::Tensor<Offloaded, D, K>;
pub type Embedding = nn::Embedding<Offloaded>;
pub type LayerNorm = nn::LayerNorm<Offloaded>;
pub type Linear = nn::Linear<Offloaded>;
pub type Layer = modules::Layer<Offloaded>;
pub type SelfScaling = modules::SelfScaling<Offloaded>;
pub type Tied = modules::Tied<Offloaded>;
/// A model that is about three times as large as the shared tests' budget.
pub type Subject = Zoo<Offloaded>;

pub trait Model: Module<Offloaded> {}

impl<M: Module<Offloaded>> Model for M {}

mod modules {
    use super::*;

    #[derive(Module, Debug)]
    pub struct Layer<B: Backend> {
        pub fc: nn::Linear<B>,
    }

    #[derive(Module, Debug)]
    pub struct SelfScaling<B: Backend> {
        pub weight: Param<burn::Tensor<B, 2>>,
        pub weight_scale: Param<burn::Tensor<B, 1>>,
    }

    #[derive(Module, Debug)]
    pub struct Tied<B: Backend> {
        pub embed: nn::Embedding<B>,
        pub head: nn::Linear<B>,
    }
}

pub fn device() -> FlexDevice {
    CPU
}

pub fn forward_in_tiles(linear: &Linear, x: Tensor<2>) -> Tensor<2> {
    linear.forward(x)
}

pub fn saved(model: &impl Model) -> Vec<u8> {
    Weights::of(model).0
}

pub fn store_of(bytes: Vec<u8>) -> SafetensorsStore {
    Weights(bytes).store()
}

pub fn blank_subject() -> Subject {
    Zoo::new(&CPU)
}

/// They are exact in bf16.
pub fn subject_weights() -> Vec<u8> {
    static WEIGHTS: LazyLock<Weights> = LazyLock::new(|| zoo::<Flex>(&CPU).1);
    WEIGHTS.0.clone()
}

/// Through Burn's own store, and not offloaded.
pub fn with_weights(bytes: Vec<u8>) -> Subject {
    Weights(bytes).fill(blank_subject())
}

pub fn outputs(model: &Subject) -> Vec<TensorData> {
    (0..3).map(|step| model.forward(step).into_data()).collect()
}
