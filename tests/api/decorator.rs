//! An unchanged model gives the plain backend's numbers.

use burn::backend::Autodiff;
use burn::module::{AutodiffModule, Param};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_flex::Flex;
use burn_offload::{ModelOptions, Offload, OffloadConfig, TransportKind};
use burn_offload_models::Zoo;
use burn_offload_models::decoder::{Decoder, DecoderConfig, KvCache};
use burn_offload_support::testing::{Weights, assert_same_steps, is_same, zoo};

use crate::{CPU, Offloaded, SMALL, offload, twins};

#[test]
fn with_nothing_offloaded_it_is_the_plain_backend() {
    let (reference, weights) = zoo::<Flex>(&CPU);
    assert_same_steps(&weights.fill(Zoo::<Offloaded>::new(&CPU)), &reference, 3);
    assert_eq!(Offloaded::name(&CPU), format!("offload<{}>", Flex::name(&CPU)));
}

#[test]
fn a_streamed_model_is_identical_over_many_steps() {
    let offload = offload(SMALL);
    let (model, reference) = twins(&offload, ModelOptions::new());
    assert_same_steps(&model, &reference, 100);

    // A model's share counts copies from their start, and this waits for them to end.
    offload.release();
    let report = offload.report();
    assert_eq!(report.transport, TransportKind::Portable);
    assert!(report.peak_weight_bytes <= SMALL && report.model_bytes > 2 * SMALL, "{report}");
    assert!(report.streamed_bytes >= 100 * (report.model_bytes - SMALL), "{report}");
    assert_eq!(report.models[0].streamed_bytes, report.streamed_bytes);
}

#[test]
fn it_needs_no_budget() {
    let offload = Offload::new(&CPU, OffloadConfig::new()).unwrap();
    let (model, reference) = twins(&offload, ModelOptions::new());
    assert_same_steps(&model, &reference, 3);
    assert!(offload.report().peak_weight_bytes < offload.report().model_bytes);
}

#[test]
fn blocks_may_be_skipped_repeated_and_reordered() {
    let offload = offload(SMALL);
    let (model, reference) = twins(&offload, ModelOptions::new());
    assert_same_steps(&model, &reference, 4);
    let before = offload.report();
    for blocks in [&[0, 2, 4][..], &[1, 1, 3, 3], &[5, 4, 3, 2, 1, 0], &[0], &[]] {
        assert!(is_same(model.forward_through(1, blocks), reference.forward_through(1, blocks)));
    }
    let after = offload.report();
    assert!(after.prefetch_misses > before.prefetch_misses);
    assert!(after.wrong_guesses > before.wrong_guesses);
}

#[test]
fn decoding_past_a_growing_cache_is_identical() {
    let config = DecoderConfig {
        vocab_size: 64,
        hidden_size: 16,
        intermediate_size: 24,
        num_hidden_layers: 2,
        num_attention_heads: 4,
        num_key_value_heads: Some(2),
        ..DecoderConfig::default()
    }
    .architecture()
    .unwrap();
    let weights = Weights::of(&Decoder::<Flex>::new(&config, &CPU));
    let reference = weights.fill(Decoder::<Flex>::new(&config, &CPU));
    let model = offload(8000).load(Decoder::new(&config, &CPU), &mut weights.store()).unwrap();
    let mut caches = (KvCache::new(&config), KvCache::new(&config));
    let prompt = (0..120).map(|index| index % 64).collect();
    for tokens in [prompt].into_iter().chain((0..20).map(|token| vec![token])) {
        let expected = reference.forward(&tokens, &mut caches.1);
        assert!(is_same(model.forward(&tokens, &mut caches.0), expected));
    }
}

fn views<B: Backend>(weight: Tensor<B, 2>) -> Vec<Tensor<B, 2>> {
    let it = || weight.clone();
    vec![
        it(),
        it().transpose(),
        it().permute([1, 0]).transpose(),
        it().reshape([4, -1]),
        it().transpose().reshape([-1, 6]),
        it().slice(s![1..7;2, -5..]),
        it().slice(s![..;-1, 2..20;-3]),
        it().flip([1]).narrow(0, 2, 3),
        it().narrow(1, 3, 1).expand([-1, 5]),
        it().unfold::<3, _>(1, 4, 3).flatten(1, 2),
        it().unsqueeze::<4>().swap_dims(0, 3).flatten(1, 3),
        it().detach().set_require_grad(false).to_device(&weight.device()).cast(weight.dtype()),
    ]
}

#[test]
fn metadata_views_and_reads_move_nothing() {
    let offload = offload(SMALL);
    let (model, reference) = twins(&offload, ModelOptions::new());
    let (block, twin) = (&model.trunk.blocks[2], &reference.trunk.blocks[2]);
    let found = [views(block.up.weight.val()), views(block.down.weight.val())].concat();
    let expected = [views(twin.up.weight.val()), views(twin.down.weight.val())].concat();

    for (view, expected) in found.iter().zip(&expected) {
        assert_eq!((view.shape(), view.dtype()), (expected.shape(), expected.dtype()));
        assert!(is_same(view.clone(), expected.clone()));
    }
    assert_eq!(model.num_params(), reference.num_params());
    assert_eq!(model.to_string(), reference.to_string());
    let report = offload.report();
    assert_eq!((report.streamed_bytes, report.weight_bytes), (0, report.kept_bytes));

    for (view, expected) in found.into_iter().zip(expected) {
        assert!(is_same(view.exp(), expected.exp()));
    }
    assert!(offload.report().streamed_bytes > 0);
}

#[test]
fn an_op_never_changes_a_weight_in_place() {
    let offload = offload(1 << 20);
    let (model, reference) = twins(&offload, ModelOptions::new());
    let Zoo { scales, .. } = model;
    for _ in 0..3 {
        assert!(is_same(scales.val() * 2.0, reference.scales.val() * 2.0));
    }
}

#[test]
fn a_replaced_weight_is_used_from_the_next_step() {
    let offload = offload(SMALL);
    let (mut model, mut reference) = twins(&offload, ModelOptions::new());
    assert_same_steps(&model, &reference, 3);
    // This is the next weight to be used, so it has been prefetched.
    model.positions = Param::from_tensor(model.positions.val() * 3.0);
    reference.positions = Param::from_tensor(reference.positions.val() * 3.0);
    assert_same_steps(&model, &reference, 3);
}

#[test]
fn updates_to_running_statistics_persist() {
    fn train<B: Backend>(norm: BatchNorm<B>, batches: &[TensorData]) -> BatchNorm<B> {
        let norm = BatchNorm::<Autodiff<B>>::from_inner(norm);
        for batch in batches {
            let _ = norm.forward(Tensor::<_, 3>::from_data(batch.clone(), &Default::default()));
        }
        norm.valid()
    }
    let batch = |_| Tensor::<Flex, 3>::random([2, 64, 5], Distribution::Default, &CPU).into_data();
    let batches: Vec<_> = (0..3).map(batch).collect();
    let config = BatchNormConfig::new(64);
    let expected = train(config.init::<Flex>(&CPU), &batches);
    assert!(!is_same(expected.running_mean.value(), Tensor::<Flex, 1>::zeros([64], &CPU)));

    // Beside a model that takes the budget, even these small tensors have to stream.
    for (bytes, streams) in [(1 << 20, false), (7000, true)] {
        let offload = offload(bytes);
        let norms: Vec<_> = (0..8).map(|_| config.init::<Offloaded>(&CPU)).collect();
        let trained = train(offload.apply(norms).unwrap().remove(3), &batches);
        assert_eq!(offload.report().streamed_bytes > 0, streams);
        assert!(is_same(trained.running_mean.value(), expected.running_mean.value()));
        assert!(is_same(trained.running_var.value(), expected.running_var.value()));
    }
}

/// The library takes another route for some of these.
#[test]
fn few_rows_times_a_transposed_weight_are_identical() {
    fn results<B: Backend>(linear: &Linear<B>, input: &TensorData) -> Vec<TensorData> {
        let input = Tensor::<B, 2>::from_data(input.clone(), &linear.weight.device());
        let product = input.clone().matmul(linear.weight.val());
        let batched = linear.forward(input.clone().unsqueeze::<3>());
        let matrices = [product.clone().sum_dim(1), product, linear.forward(input)];
        matrices.map(Tensor::into_data).into_iter().chain([batched.into_data()]).collect()
    }
    for [depth, columns] in [[2, 200], [3, 129], [70, 128], [70, 131], [2100, 140]] {
        let config = LinearConfig::new(depth, columns).with_layout(LinearLayout::Col);
        let weights = Weights::of(&config.init::<Flex>(&CPU));
        let reference = weights.fill(config.init::<Flex>(&CPU));
        let model = offload(2 << 20).load(config.init(&CPU), &mut weights.store()).unwrap();
        for rows in [1, 2, 7, 64, 65] {
            let input =
                Tensor::<Flex, 2>::random([rows, depth], Default::default(), &CPU).into_data();
            let is_identical = results(&model, &input) == results(&reference, &input);
            assert!(is_identical, "{rows} × {depth} × {columns}");
        }
    }
}
