//! Weights that the data chooses.

use burn::prelude::*;
use burn::tensor::DType;
use burn_flex::Flex;
use burn_offload::{MemorySize, Offload, OffloadConfig};
use burn_offload_models::{ExpertForm, Mixture, MixtureConfig};
use burn_offload_support::routing::{Routing, ideal_misses, skewed};
use burn_offload_support::testing::{Weights, is_same, values};

use crate::{CPU, Offloaded, offload};

const WIDTH: usize = 4;
const HIDDEN: usize = 64;
const EXPERT_BYTES: u64 = (3 * 4 * WIDTH * HIDDEN) as u64;

fn config(form: ExpertForm, layers: usize) -> MixtureConfig {
    MixtureConfig { form, layers, experts: 32, width: WIDTH, hidden: HIDDEN }
}

fn run<B: Backend>(model: &Mixture<B>, routing: &Routing) -> Tensor<B, 2> {
    let input = Tensor::from_data(values(1, &[1, WIDTH], DType::F32), &Default::default());
    model.forward(input, routing)
}

/// Returns the bytes that moved.
fn decode(
    offload: &Offload<Flex>,
    model: &Mixture<Offloaded>,
    tokens: impl Iterator<Item = Routing>,
) -> u64 {
    let moved = || offload.report().models[0].streamed_bytes;
    let before = moved();
    tokens.for_each(|routing| drop(run(model, &routing)));
    moved() - before
}

/// What granite-3.1-1b-a400m-instruct chose while it wrote on three topics.
fn real_routing(every_nth_layer: usize) -> Vec<Routing> {
    let chosen = |mask| {
        let mask = u32::from_str_radix(mask, 16).unwrap();
        (0..32).filter(|expert| mask >> expert & 1 == 1).collect()
    };
    let lines = include_str!("../fixtures/granite/routing.txt").lines();
    lines.map(|line| line.split(' ').step_by(every_nth_layer).map(chosen).collect()).collect()
}

fn replay(tokens: &[Routing]) {
    let layers = tokens[0].len();
    for form in ExpertForm::ALL {
        let reference = config(form, layers).init::<Flex>(&CPU);
        let (weights, model_bytes) = (Weights::of(&reference), 4 * reference.num_params() as u64);
        let expected = Vec::from_iter(tokens.iter().map(|routing| run(&reference, routing)));
        for budget in [10, 4, 2].map(|part| model_bytes / part) {
            let offload = offload(budget);
            let model =
                offload.load(config(form, layers).init(&CPU), &mut weights.store()).unwrap();
            for (routing, expected) in tokens.iter().zip(&expected) {
                assert!(is_same(run(&model, routing), expected.clone()), "{form:?} in {budget}");
            }
            let report = offload.report();
            let misses: usize = ideal_misses(tokens, (budget / EXPERT_BYTES) as usize).iter().sum();
            let ratio = report.streamed_bytes as f64 / (misses as u64 * EXPERT_BYTES) as f64;
            println!(
                "{form:?} in 1/{} of the model: {ratio:.3} of the ideal",
                model_bytes / budget
            );
            assert!(ratio <= 1.15 && report.peak_weight_bytes <= budget, "{ratio}: {report}");
        }
    }
}

#[test]
fn real_routing_moves_about_what_an_ideal_cache_would() {
    replay(&real_routing(6)[..100]);
}

#[test]
#[ignore = "takes minutes unless it is optimised"]
fn it_does_for_all_layers_and_topics() {
    replay(&real_routing(1));
}

/// With two layers, in a budget for twelve of their experts.
fn small_mixture(form: ExpertForm) -> (Offload<Flex>, Mixture<Offloaded>) {
    let offload = offload(12 * EXPERT_BYTES + 2000);
    let model = offload.apply(config(form, 2).init(&CPU)).unwrap();
    (offload, model)
}

/// Each layer takes two of five experts, in no order that repeats.
fn topic(first_expert: usize) -> impl Iterator<Item = Routing> {
    let shift = move |layer: Vec<usize>| layer.into_iter().map(|it| it + first_expert).collect();
    skewed([2, 5, 2], 0.0, 0).map(move |token| token.into_iter().map(shift).collect())
}

#[test]
fn a_prompt_that_uses_every_expert_does_not_flush_the_hot_ones() {
    for form in ExpertForm::ALL {
        let ((offload, model), mut tokens) = (small_mixture(form), topic(3));
        decode(&offload, &model, tokens.by_ref().take(40));
        let chunks = std::iter::repeat_n(vec![Vec::from_iter(0..32); 2], 3);
        assert!(decode(&offload, &model, chunks) >= 3 * 50 * EXPERT_BYTES, "{form:?}");
        assert_eq!(decode(&offload, &model, tokens.take(20)), 0, "{form:?}");
    }
}

#[test]
fn the_cache_follows_a_change_of_topic() {
    for form in ExpertForm::ALL {
        let ((offload, model), mut tokens) = (small_mixture(form), topic(20));
        decode(&offload, &model, topic(3).take(200));
        assert!(decode(&offload, &model, tokens.by_ref().take(20)) >= 10 * EXPERT_BYTES);
        assert_eq!(decode(&offload, &model, tokens.take(20)), 0, "{form:?}");
    }
}

#[test]
fn the_report_gives_the_hit_rate_and_what_more_budget_would_buy() {
    let ((offload, model), mut tokens) =
        (small_mixture(ExpertForm::Modules), skewed([2, 32, 4], 1.2, 0));
    decode(&offload, &model, tokens.by_ref().take(100));
    let wasted = offload.report().wasted_transfers;
    let recent = decode(&offload, &model, tokens.by_ref().take(16)) as f64 / 16.0;
    let before = decode(&offload, &model, tokens.by_ref().take(100)) as f64;
    let report = offload.report();
    assert_eq!(report.wasted_transfers, wasted);
    assert!((report.step_streamed_bytes.unwrap() as f64 / recent - 1.0).abs() < 0.25, "{report}");
    let hit_rate = 1.0 - before / (100 * 8 * EXPERT_BYTES) as f64;
    assert!((report.cache_hit_rate.unwrap() - hit_rate).abs() < 0.05, "{hit_rate}: {report}");
    assert!(report.cache_bytes >= 11 * EXPERT_BYTES && report.to_string().contains("% hits"));

    let (_, advice) = report.limit.split_once("A budget of ").expect(&report.limit);
    let (budget, promise) = advice.split_once(" would spare about ").expect(advice);
    let promised: f64 = promise.split('%').next().unwrap().parse().unwrap();
    offload.set_weight_budget(budget.parse::<MemorySize>().unwrap()).unwrap();
    decode(&offload, &model, tokens.by_ref().take(20));
    let spared = 100.0 * (1.0 - decode(&offload, &model, tokens.take(100)) as f64 / before);
    assert!(spared > 20.0 && (spared - promised).abs() < 12.0, "{spared}% for {promised}%");
}

#[test]
fn ram_keeps_the_experts_that_the_device_misses_most() {
    const EXPERT: u64 = 3 * 4 * 128 * 128;
    for form in ExpertForm::ALL {
        let config = MixtureConfig { form, layers: 3, experts: 32, width: 128, hidden: 128 };
        let folder = tempfile::tempdir().unwrap();
        let checkpoint = Weights::of(&config.init::<Flex>(&CPU)).checkpoint_in(folder.path());
        // The host has room for 28 of the 96 experts.
        let settings = OffloadConfig::new()
            .with_weight_budget(MemorySize::bytes(8 * EXPERT))
            .with_host_budget(MemorySize::bytes(8 << 20));
        let offload = Offload::new(&CPU, settings).unwrap();
        let model: Mixture<Offloaded> = offload.load(config.init(&CPU), checkpoint).unwrap();
        let read_for = |tokens: &mut dyn Iterator<Item = Routing>| {
            let before = offload.report().read_bytes;
            tokens.for_each(|it| drop(model.forward(Tensor::ones([1, 128], &CPU), &it)));
            offload.report().read_bytes - before
        };
        let prompt = || std::iter::once(vec![Vec::from_iter((0..32).rev()); 3]);
        let mut tokens = skewed([3, 8, 3], 0.0, 0);
        read_for(&mut prompt());
        read_for(&mut tokens.by_ref().take(40));
        assert!(read_for(&mut prompt()) >= 60 * EXPERT);
        assert!(read_for(&mut tokens.take(20)) <= 3 * EXPERT, "{form:?}: {}", offload.report());
        let report = offload.report();
        assert!(
            report.peak_host_bytes <= 8 << 20 && report.limit.contains("off the disk"),
            "{report}"
        );
    }
}
