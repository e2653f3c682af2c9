//! Decoding one token at a time, with random weights.

use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::softmax;
use burn_offload::{Kernels, MemorySize, ModelOptions};
use burn_offload_models::decoder::{
    Architecture, Decoder, DecoderConfig, KvCache, RopeConfig, Sequence,
};
use burn_offload_support::timing::{interleaved, per_step};
use burn_offload_text::decoding::{Generator, LanguageModel, Node, Sampling};
use serde_json::json;

use crate::measure::{Card, difference, seeded};
use crate::table::{Table, millis};
use crate::{Args, Offloaded, Plain};

const THREADS: u32 = 4;

/// Of a pass that checks guesses: its tokens, and how many of them turn out right.
const TREE_TOKENS: usize = 128;
const ACCEPTED: u32 = 6;

/// A text that starts from one token, so that every step has the same shapes.
struct Text {
    generator: Generator<'static>,
    tokens: Vec<u32>,
}

impl Text {
    fn new<B: Backend>(model: &Decoder<B>, config: &Architecture, first: u32) -> Self {
        let sequence = Sequence::new(model.clone(), config);
        Self { generator: Generator::new(sequence, Sampling::default()), tokens: vec![first] }
    }

    fn advance(&mut self) -> Result<()> {
        self.tokens.extend(self.generator.advance(&self.tokens, 1).map_err(anyhow::Error::msg)?);
        Ok(())
    }

    fn per_token(&mut self, tokens: usize) -> Result<f64> {
        per_step(tokens, || self.advance())
    }
}

/// Checks a binary tree as decoding does: it reads the logits along one branch, and keeps that.
fn check_tree(model: &mut dyn LanguageModel) {
    let node =
        |index: usize| Node { token: index as u32, parent: index.checked_sub(1).map(|it| it / 2) };
    model.keep(None);
    model.read(&Vec::from_iter((0..TREE_TOKENS).map(node)), TREE_TOKENS);
    let branch = (0..=ACCEPTED).map(|depth| (2 << depth) - 2);
    branch.clone().for_each(|row| drop(model.logits(row..row + 1)));
    model.keep(branch.max());
}

/// Times one token at each call, in sequences too short for the cache to grow.
fn token_timer<B: Backend>(
    model: &Decoder<B>,
    config: &Architecture,
) -> impl FnMut() -> Result<f64> {
    const MAX_TOKENS: usize = 100;
    let mut sequence = Text::new(model, config, 1);
    move || {
        if sequence.tokens.len() == MAX_TOKENS {
            sequence = Text::new(model, config, 1);
        }
        let start = Instant::now();
        sequence.advance()?;
        Ok(start.elapsed().as_secs_f64())
    }
}

/// Times a token's attention in every layer, as a model writes it with `matmul`. Only the plain
/// backend fuses these products with the ops after them, and may then get them wrong.
fn scores_timer<B: Backend>(config: &Architecture) -> impl FnMut() -> Result<f64> {
    let attention = config.attentions().next().expect("it is a Llama");
    let (heads, size, device) = (attention.heads, attention.head_size, Default::default());
    let random =
        |tokens| Tensor::<B, 3>::random([heads, tokens, size], Default::default(), &device);
    let (query, keys, values, layers) = (random(1), random(128), random(128), config.layers.len());
    move || {
        let start = Instant::now();
        let attend = |query: Tensor<B, 3>, _| {
            let scores = query.matmul(keys.clone().transpose()) / (size as f32).sqrt();
            softmax(scores, 2).matmul(values.clone())
        };
        (0..layers).fold(query.clone(), attend).try_into_data()?;
        Ok(start.elapsed().as_secs_f64())
    }
}

pub fn overhead(args: &Args) -> Result<Table> {
    let config = DecoderConfig {
        vocab_size: 49_152,
        hidden_size: 576,
        intermediate_size: 1536,
        num_hidden_layers: 30,
        num_attention_heads: 9,
        num_key_value_heads: Some(3),
        tie_word_embeddings: true,
        ..DecoderConfig::default()
    }
    .architecture()
    .map_err(anyhow::Error::msg)?;
    let device = Default::default();
    let offload = args.offload(Some(args.budget_or(1024)))?;
    let tight = args.offload(Some(MemorySize::bytes(96 << 20)))?;
    let streaming = seeded(Decoder::new(&config, &device), |model| Ok(tight.apply(model)?))?;
    let reference = seeded(Decoder::<Plain>::new(&config, &device), Ok)?;
    let decorated = seeded(Decoder::<Offloaded>::new(&config, &device), Ok)?;
    let applied = seeded(Decoder::new(&config, &device), |model| Ok(offload.apply(model)?))?;

    let mut time_plain = token_timer(&reference, &config);
    let mut time_decorated = token_timer(&decorated, &config);
    let mut time_applied = token_timer(&applied, &config);
    // The host's speed drifts by more than what is being measured, so turns are one token long.
    let turns = 40 * usize::from(args.repeats);
    let mut time_forwarding = token_timer(&decorated, &config);
    let mut time_forwarded = || {
        Offloaded::set_kernels(&device, Kernels::Burn);
        let seconds = time_forwarding();
        Offloaded::set_kernels(&device, args.kernels);
        seconds
    };
    let [plain, forwarded, unapplied, applied] = interleaved(
        turns,
        [&mut time_plain, &mut time_forwarded, &mut time_decorated, &mut time_applied],
    )?;
    let [fused_scores, unfused_scores] = interleaved(
        turns,
        [&mut scores_timer::<Plain>(&config), &mut scores_timer::<Offloaded>(&config)],
    )?;
    // The first tokens pay for plans, and for the kernels of each chain that a fence cuts anew.
    let mut time_streamed = token_timer(&streaming, &config);
    let [streamed] = interleaved(turns / 4, [&mut time_streamed])?;
    interleaved(turns, [&mut time_streamed])?;
    let mut time_settled = || per_step(1, || time_streamed().map(drop));
    let [plain_beside, settled] = interleaved(turns, [&mut time_plain, &mut time_settled])?;
    let report = tight.report();
    Ok(Table(vec![vec![
        ("plain_ms", millis(plain)),
        ("decorated_ms", millis(unapplied)),
        ("decorated_ratio", json!(unapplied / plain)),
        ("burns_kernels_ratio", json!(forwarded / plain)),
        ("one_query_plain_ms", millis(fused_scores)),
        ("one_query_decorated_ms", millis(unfused_scores)),
        ("all_resident_ms", millis(applied)),
        ("all_resident_ratio", json!(applied / plain)),
        ("streamed_ms", millis(streamed)),
        ("streamed_ratio", json!(streamed / plain)),
        ("settled_ms", millis(settled)),
        ("settled_ratio", json!(settled / plain_beside)),
        ("streamed_plans", json!(report.plans)),
        ("streamed_misses", json!(report.prefetch_misses)),
        ("streamed_stall_ms", millis(report.stall_seconds)),
        ("streamed_logit_difference", json!(logit_difference(&streaming, &decorated, &config))),
    ]]))
}

pub fn llama(args: &Args, card: &Card) -> Result<Table> {
    const TOKENS: usize = 4;
    let config = DecoderConfig {
        vocab_size: 128_256,
        intermediate_size: 14_336,
        num_key_value_heads: Some(8),
        rope_parameters: RopeConfig { rope_theta: 500_000.0, ..RopeConfig::default() },
        ..DecoderConfig::default()
    }
    .architecture()
    .map_err(anyhow::Error::msg)?;
    let device = Default::default();
    let reference = seeded(Decoder::<Offloaded>::new(&config, &device), Ok)?;
    let mut expected = Text::new(&reference, &config, 1);
    expected.per_token(2 * TOKENS)?;

    let offload = args.offload(Some(args.budget_or(4096)))?;
    let start = Instant::now();
    let loader = offload.with_options(ModelOptions::new().with_storage(args.storage));
    let model = loader.apply(reference.clone())?;
    let mut sequence = Text::new(&model, &config, 1);
    sequence.per_token(2 * TOKENS)?;
    let set_up = start.elapsed().as_secs_f64();

    let mut report = offload.report();
    let mut checker = Sequence::new(model.clone(), &config);
    let mut time_tree = || {
        per_step(TOKENS, || {
            check_tree(&mut checker);
            Ok(())
        })
    };
    time_tree()?;
    let mut time_token = || sequence.per_token(TOKENS).inspect(|_| report = offload.report());
    let [seconds_per_byte, resident, step, tree] = interleaved(
        args.repeats,
        [&mut card.link()?, &mut || expected.per_token(TOKENS), &mut time_token, &mut time_tree],
    )?;
    let together = per_token_together(&model, &config, 2 * TOKENS)?;
    args.write_trace(&offload)?;

    // A step reads one row of the embedding table.
    let table_bytes = config.vocab_size * config.width * DType::BF16.size();
    let read = report.stored_bytes as f64 * (1.0 - table_bytes as f64 / report.model_bytes as f64);
    let floor = resident.max((read - report.budget_bytes as f64) * seconds_per_byte);
    Ok(Table(vec![vec![
        ("link_gb_per_s", json!(1e-9 / seconds_per_byte)),
        ("resident_ms", millis(resident)),
        ("floor_ms", millis(floor)),
        ("step_ms", millis(step)),
        ("tree_ms", millis(tree)),
        ("tree_ratio", json!(tree / step)),
        ("predicted_ms", json!(report.predicted_step_seconds.map(millis))),
        ("ratio_to_floor", json!(step / floor)),
        ("logit_difference", json!(logit_difference(&model, &reference, &config))),
        ("achieved_gb_per_s", json!(report.link_bytes_per_second.map(|it| it / 1e9))),
        ("window_bytes", json!(report.window_bytes)),
        ("peak_weight_bytes", json!(offload.report().peak_weight_bytes)),
        ("set_up_and_warm_up_s", json!(set_up)),
        ("one_thread_tokens_per_s", json!(1.0 / step)),
        ("four_threads_tokens_per_s", json!(1.0 / together)),
    ]]))
}

fn logit_difference(
    model: &Decoder<Offloaded>,
    reference: &Decoder<Offloaded>,
    config: &Architecture,
) -> f32 {
    fn logits<B: Backend>(model: &Decoder<B>, config: &Architecture) -> TensorData {
        let mut cache = KvCache::new(config);
        let steps = (1..=3).map(|token| model.forward(&[token], &mut cache).into_data());
        let values = steps.flat_map(|logits| logits.iter().collect::<Vec<f32>>());
        values.collect::<Vec<_>>()[..].into()
    }
    difference(&logits(model, config), &logits(reference, config))
}

/// The wall time for each token when several threads decode their own sequences.
fn per_token_together(
    model: &Decoder<Offloaded>,
    config: &Architecture,
    tokens: usize,
) -> Result<f64> {
    let warmed_up = Barrier::new(THREADS as usize + 1);
    thread::scope(|scope| {
        let spawn = |first| {
            let (model, warmed_up) = (model.clone(), &warmed_up);
            scope.spawn(move || {
                let mut sequence = Text::new(&model, config, first);
                let warm_up = sequence.per_token(1);
                warmed_up.wait();
                warm_up.and_then(|_| sequence.per_token(tokens - 1))
            })
        };
        let threads: Vec<_> = (1..=THREADS).map(spawn).collect();
        warmed_up.wait();
        let start = Instant::now();
        for thread in threads {
            thread.join().expect("a decoding thread panicked")?;
        }
        Ok(start.elapsed().as_secs_f64() / f64::from(THREADS) / tokens as f64)
    })
}
