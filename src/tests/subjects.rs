//! The models that the race tests run.

use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::quantization::QuantValue;
use burn_offload_models::{ExpertForm, Mixture, MixtureConfig, Zoo};
use burn_offload_support::testing::{Weights, quantize_blocks, round_to_bf16, scheme, zoo};

use super::wave;

/// A model on any backend.
pub(super) trait Subject: 'static {
    type On<B: Backend>: Module<B> + 'static;

    fn init<B: Backend>() -> Self::On<B>;

    /// With bf16 values, which lossless packing takes.
    fn weights<B: Backend>() -> Weights {
        Weights::of(&round_to_bf16(Self::init::<B>()))
    }

    /// With Burn's own quantizer, as far as it can be.
    fn quantized<B: Backend>(model: Self::On<B>) -> Self::On<B> {
        model
    }

    /// `picks` are below [`PICKS`].
    fn run<B: Backend>(model: &Self::On<B>, step: usize, picks: &[usize]) -> Tensor<B, 2>;
}

pub(super) const PICKS: usize = Zoo::<burn_flex::Flex>::BLOCKS;

/// A zoo that runs the blocks which are picked.
pub(super) struct Dense;

impl Subject for Dense {
    type On<B: Backend> = Zoo<B>;

    fn init<B: Backend>() -> Zoo<B> {
        Zoo::new(&Default::default())
    }

    fn weights<B: Backend>() -> Weights {
        zoo::<B>(&Default::default()).1
    }

    fn quantized<B: Backend>(model: Zoo<B>) -> Zoo<B> {
        quantize_blocks(model, scheme(QuantValue::Q8S, Some(4)))
    }

    fn run<B: Backend>(model: &Zoo<B>, step: usize, picks: &[usize]) -> Tensor<B, 2> {
        model.forward_through(step, picks)
    }
}

/// Experts in each form, of which those that are picked run, and then a head in each layout that
/// small budgets put in tiles.
pub(super) struct Divided;

impl Subject for Divided {
    type On<B: Backend> = ([Mixture<B>; 3], [Linear<B>; 2]);

    fn init<B: Backend>() -> Self::On<B> {
        let device = Default::default();
        let mixture =
            |form| MixtureConfig { form, layers: 1, experts: PICKS, width: 20, hidden: 28 };
        let head = |layout| LinearConfig::new(20, 300).with_layout(layout).init(&device);
        (
            ExpertForm::ALL.map(|form| mixture(form).init(&device)),
            [LinearLayout::Row, LinearLayout::Col].map(head),
        )
    }

    fn run<B: Backend>(
        (mixtures, heads): &Self::On<B>,
        step: usize,
        picks: &[usize],
    ) -> Tensor<B, 2> {
        let routing = [[&[step % PICKS], picks].concat()];
        let x = mixtures.iter().fold(wave([3, 20], step), |x, it| it.forward(x, &routing));
        // Tiles may add in another order, so each sum gets only one term that is not zero.
        let x = Tensor::eye(20, &x.device()) * x.sum_dim(0);
        heads[0].forward(x.clone()) + heads[1].forward(x)
    }
}
