//! Changes to a model that is streaming: adapters, and weights that are replaced.

use std::time::Duration;

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_flex::{Flex, FlexDevice};
use burn_offload_models::{Stack, StackConfig};
use burn_offload_support::testing::{Weights, formats, is_same, round_to_bf16};

use super::{Behaviour, Offloaded, budget, simulated, with_burns_kernels};
use crate::{ModelOptions, Offload, StorageFormat};

const CPU: FlexDevice = FlexDevice;
const CONFIG: StackConfig = StackConfig { blocks: 12, width: 32, hidden: 32 };
/// The norms and the scratch take about half of it.
const BUDGET: u64 = 13_000;

/// Calls `check` for each format, with copies so slow that some are always in flight.
fn for_each_format(check: impl Fn(&Offload<Flex>, Stack<Offloaded>, Stack<Flex>)) {
    with_burns_kernels::<Flex>(|| {
        let weights = Weights::of(&round_to_bf16(CONFIG.init::<Flex>(&CPU)));
        for format in formats().into_iter().chain([StorageFormat::Native]) {
            let behaviour =
                Behaviour { copy_delay: Duration::from_millis(1), ..Behaviour::default() };
            let (offload, device) = simulated(&budget(BUDGET), behaviour);
            let loader = offload.with_options(ModelOptions::new().with_storage(format));
            let model = loader.load(CONFIG.init(&CPU), &mut weights.store()).unwrap();
            let reference = Weights::of(&model).fill(CONFIG.init(&CPU));
            check(&offload, model, reference);
            assert_eq!(device.races(), [""; 0], "{format:?}");
            assert!(offload.report().peak_weight_bytes <= BUDGET, "{format:?}");
        }
    });
}

fn inputs() -> (Tensor<Offloaded, 2>, Tensor<Flex, 2>) {
    let input = Tensor::random([4, CONFIG.width], Distribution::Default, &CPU);
    (Tensor::from_data(input.to_data(), &CPU), input)
}

#[test]
fn adapters_are_added_swapped_and_removed_over_one_base() {
    for_each_format(|offload, model, reference| {
        let (input, plain_input) = inputs();
        let bare = reference.forward(plain_input.clone());
        for is_offloaded in [false, true, false] {
            let plain_adapters = CONFIG.adapters::<Flex>(2, &CPU);
            let mut adapters = Weights::of(&plain_adapters).fill(CONFIG.adapters(2, &CPU));
            if is_offloaded {
                adapters = offload.apply(adapters).unwrap();
            }
            let expected = reference.forward_adapted(plain_input.clone(), &plain_adapters);
            assert!(!is_same(expected.clone(), bare.clone()));
            for _ in 0..2 {
                assert!(is_same(model.forward_adapted(input.clone(), &adapters), expected.clone()));
            }
        }
        assert!(is_same(model.forward(input), bare));
    });
}

#[test]
fn a_weight_that_is_replaced_while_it_is_prefetched_is_not_used_again() {
    fn merge<B: Backend>(model: &mut Stack<B>, index: usize) {
        let weight = &mut model.blocks[index].up.weight;
        *weight = weight.clone().map(|it| it + 0.25);
    }

    for_each_format(|offload, mut model, mut reference| {
        let (input, plain_input) = inputs();
        for index in 0..CONFIG.blocks {
            // The pass ends by prefetching the first weights that are still offloaded.
            assert!(is_same(model.forward(input.clone()), reference.forward(plain_input.clone())));
            let fresh = Tensor::<Flex, 2>::random([32, 32], Distribution::Normal(0.0, 0.1), &CPU);
            model.blocks[index].down.weight = Param::from_data(fresh.to_data(), &CPU);
            reference.blocks[index].down.weight = Param::from_tensor(fresh);
            merge(&mut model, index);
            merge(&mut reference, index);
        }
        assert!(is_same(model.forward(input), reference.forward(plain_input)));
        assert!(offload.report().prefetch_hits > 0);
    });
}
