//! Products that Fusion would get wrong are kept apart from the ops after them.

use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::{Distribution, TensorPrimitive};
use burn_flex::Flex;
use burn_ir::{BaseOperationIr, FloatOperationIr, ModuleOperationIr, OperationIr};
use burn_offload::{MemorySize, ModelOptions, Offload, OffloadBackend, OffloadConfig};
use burn_offload_support::testing::{Weights, is_same};

use crate::CPU;
use crate::numbered::{Card, FUSING, Numbered, take_ops};

const INPUTS: usize = 96;
const OUTPUTS: usize = 64;

type Routed = OffloadBackend<Numbered>;

/// Runs one product, checks its values, and tells whether an op that cannot be fused follows it.
fn is_kept_apart<const D: usize>(
    (model, reference): (&Linear<Routed>, &Linear<Flex>),
    shape: [usize; D],
    op: fn(&Linear<Routed>, Tensor<Routed, D>) -> Tensor<Routed, D>,
    reference_op: fn(&Linear<Flex>, Tensor<Flex, D>) -> Tensor<Flex, D>,
) -> bool {
    let x = Tensor::<Flex, D>::random(shape, Distribution::Default, &CPU);
    let routed = Tensor::from_data(x.to_data(), &model.weight.device());
    take_ops();
    assert!(is_same(op(model, routed).exp(), reference_op(reference, x).exp()));

    let mut ops = take_ops().into_iter().filter(|op| !matches!(op, OperationIr::Drop(_)));
    let (product, next) = (ops.find(is_product), ops.next());
    let has_bias = matches!(
        product.unwrap(),
        OperationIr::Module(ModuleOperationIr::Linear(linear)) if linear.bias.is_some()
    );
    !has_bias && matches!(next, Some(OperationIr::BaseFloat(BaseOperationIr::Permute(_))))
}

fn is_product(op: &OperationIr) -> bool {
    matches!(
        op,
        OperationIr::Float(_, FloatOperationIr::Matmul(_))
            | OperationIr::Module(
                ModuleOperationIr::Linear(_) | ModuleOperationIr::LinearXBackward(_)
            )
    )
}

fn by_hand<B: Backend>(linear: &Linear<B>, x: Tensor<B, 3>) -> Tensor<B, 3> {
    x.matmul(linear.weight.val().unsqueeze())
}

fn backwards<B: Backend>(linear: &Linear<B>, x: Tensor<B, 2>) -> Tensor<B, 2> {
    x.matmul(linear.weight.val().transpose())
}

fn gradient<B: Backend>(linear: &Linear<B>, x: Tensor<B, 2>) -> Tensor<B, 2> {
    let [weight, x] = [linear.weight.val(), x].map(|it| it.into_primitive().tensor());
    Tensor::from_primitive(TensorPrimitive::Float(B::linear_x_backward(weight, x)))
}

fn from_the_left<B: Backend>(linear: &Linear<B>, x: Tensor<B, 2>) -> Tensor<B, 2> {
    linear.weight.val().matmul(x)
}

/// A streamed layer, a kept one and a restored one, and their resident twin.
fn layers(card: Card, layout: LinearLayout) -> ([Linear<Routed>; 3], Linear<Flex>) {
    let config = LinearConfig::new(INPUTS, OUTPUTS).with_layout(layout);
    let weights = Weights::of(&config.init::<Flex>(&CPU));
    let settings = OffloadConfig::new().with_weight_budget(MemorySize::bytes(1 << 20));
    let offload = Offload::<Numbered>::new(&card, settings).unwrap();
    let load = |options| {
        offload.with_options(options).load(config.init(&card), &mut weights.store()).unwrap()
    };
    let restored = offload.restore(load(ModelOptions::new())).unwrap();
    let kept = load(ModelOptions::new().keep_resident("weight"));
    ([load(ModelOptions::new()), kept, restored], weights.fill(config.init(&CPU)))
}

#[test]
fn a_row_times_a_transposed_weight_is_not_fused() {
    for (layout, is_transposed) in [(LinearLayout::Row, false), (LinearLayout::Col, true)] {
        let (models, reference) = layers(FUSING, layout);
        for twins in models.iter().map(|model| (model, &reference)) {
            let found = [
                is_kept_apart(twins, [1, INPUTS], Linear::forward, Linear::forward),
                is_kept_apart(twins, [2, 1, INPUTS], Linear::forward, Linear::forward),
                is_kept_apart(twins, [1, 1, INPUTS], by_hand, by_hand),
            ];
            assert_eq!(found, [is_transposed; 3]);
            assert!(is_transposed || is_kept_apart(twins, [1, OUTPUTS], backwards, backwards));
            assert!(is_kept_apart(twins, [1, OUTPUTS], gradient, gradient));
            assert!(!is_kept_apart(twins, [2, OUTPUTS], gradient, gradient));
            assert!(!is_kept_apart(twins, [2, INPUTS], Linear::forward, Linear::forward));
        }
    }
}

#[test]
fn a_weight_times_a_column_is_not_fused() {
    let (models, reference) = layers(FUSING, LinearLayout::Row);
    for twins in models.iter().map(|model| (model, &reference)) {
        assert!(is_kept_apart(twins, [OUTPUTS, 1], from_the_left, from_the_left));
        assert!(!is_kept_apart(twins, [OUTPUTS, 2], from_the_left, from_the_left));
    }
}

#[test]
fn a_backend_without_fusion_gets_its_own_linear() {
    let (models, reference) = layers(Card(0), LinearLayout::Col);
    for twins in models.iter().map(|model| (model, &reference)) {
        assert!(!is_kept_apart(twins, [1, INPUTS], Linear::forward, Linear::forward));
    }
}

#[test]
fn a_product_of_two_activations_with_a_vector_is_not_fused() {
    fn with_itself<B: Backend>(_: &Linear<B>, x: Tensor<B, 2>) -> Tensor<B, 2> {
        x.clone().matmul(Tensor::cat(vec![x.clone(), x], 0).transpose() * 0.01)
    }
    fn with_a_column<B: Backend>(_: &Linear<B>, x: Tensor<B, 2>) -> Tensor<B, 2> {
        x.clone().matmul(x.mean_dim(0).transpose())
    }
    fn weight_gradient<B: Backend>(_: &Linear<B>, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let [x, grad] = [x.clone(), x.mean_dim(1)].map(|it| it.into_primitive().tensor());
        Tensor::from_primitive(TensorPrimitive::Float(B::linear_weight_backward(x, grad)))
    }

    let (models, reference) = layers(FUSING, LinearLayout::Row);
    let twins = (&models[0], &reference);
    assert!(is_kept_apart(twins, [1, 8], with_itself, with_itself));
    assert!(!is_kept_apart(twins, [2, 8], with_itself, with_itself));
    assert!(is_kept_apart(twins, [2, 8], with_a_column, with_a_column));
    assert!(is_kept_apart(twins, [2, 8], weight_gradient, weight_gradient));
}
