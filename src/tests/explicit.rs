//! The explicit ops against f64, on any backend. Here Flex runs their portable forms.

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use burn::tensor::DType;
use burn_flex::Flex;
use burn_offload_support::testing::random_bytes;

use super::Offloaded;
use crate::ops::{
    self, Activation, Experts, Gain, Heads, KvCache, PairRotation, Rotation, Routing,
    routed_experts,
};

/// Values between −1 and 1 that are exact in every float type.
pub(crate) fn noise(seed: usize, len: usize) -> Vec<f64> {
    random_bytes(seed as u64, len).into_iter().map(|it| f64::from(it as i8) / 128.0).collect()
}

pub(crate) fn tensor<B: Backend, const D: usize>(
    values: &[f64],
    shape: [usize; D],
    dtype: DType,
) -> Tensor<B, D> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), (&Default::default(), dtype))
}

/// Each row's error must be a few roundings of `dtype`, as a share of the row's length.
#[track_caller]
pub(crate) fn assert_rows_close(found: &[f64], expected: &[Vec<f64>], dtype: DType, case: &str) {
    let allowed = match dtype {
        DType::BF16 => 2e-2,
        DType::F16 => 3e-3,
        _ => 2e-5,
    };
    assert_eq!(found.len(), expected.concat().len(), "{case}");
    for (row, (found, expected)) in found.chunks(expected[0].len()).zip(expected).enumerate() {
        let error = Vec::from_iter(found.iter().zip(expected).map(|(a, b)| a - b));
        let share = (dot(&error, &error) / dot(expected, expected)).sqrt();
        assert!(share <= allowed, "{case}: row {row} is off by {share}");
    }
}

pub(crate) fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}

pub(crate) fn sigmoid(x: f64) -> f64 {
    (1.0 + (-x).exp()).recip()
}

pub(crate) const ACTIVATIONS: [Activation; 4] = [
    Activation::Silu,
    Activation::Gelu,
    Activation::Sigmoid,
    Activation::ClampedSilu { slope: 1.75, limit: 0.5 },
];

pub(crate) fn gate_of(activation: Activation, gate: f64, up: f64) -> f64 {
    match activation {
        Activation::Silu => gate * sigmoid(gate) * up,
        Activation::Sigmoid => sigmoid(gate) * up,
        Activation::Gelu => {
            let inner = std::f64::consts::FRAC_2_PI.sqrt() * (gate + 0.044_715 * gate.powi(3));
            gate * sigmoid(2.0 * inner) * up
        }
        Activation::ClampedSilu { slope, limit } => {
            let (limit, gate) = (f64::from(limit), gate.min(limit.into()));
            gate * sigmoid(f64::from(slope) * gate) * (up.clamp(-limit, limit) + 1.0)
        }
    }
}

/// One token through a mixture. `product(expert, matrix, row)` multiplies by a gate, up or down.
pub(crate) fn mixture(
    x: &[f64],
    scores: &[f64],
    (per_token, is_normalized): (usize, bool),
    activation: Activation,
    product: impl Fn(usize, usize, &[f64]) -> Vec<f64>,
) -> Vec<f64> {
    let mut ranked = Vec::from_iter(0..scores.len());
    ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let sharing = &ranked[..if is_normalized { per_token } else { scores.len() }];
    let total: f64 = sharing.iter().map(|&it| scores[it].exp()).sum();
    ranked[..per_token].iter().fold(vec![0.0; x.len()], |sums, &expert| {
        let gated = product(expert, 0, x).into_iter().zip(product(expert, 1, x));
        let hidden = Vec::from_iter(gated.map(|(gate, up)| gate_of(activation, gate, up)));
        let share = scores[expert].exp() / total;
        sums.iter().zip(product(expert, 2, &hidden)).map(|(sum, it)| sum + share * it).collect()
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Arrangement {
    Stacked,
    Fused,
    Interleaved,
    Separate,
    /// Stacked as `[experts, in, out]`, and shown transposed.
    Transposed,
}

/// One layer's experts, with the same values in any arrangement.
#[derive(Module, Debug)]
pub(crate) struct ExpertLayer<B: Backend> {
    stacks: Vec<Param<Tensor<B, 3>>>,
    separate: Vec<[Linear<B>; 3]>,
    is_transposed: bool,
    is_interleaved: bool,
    /// With these, it has other activations too.
    biases: Option<[Param<Tensor<B, 2>>; 3]>,
    scales: Option<Param<Tensor<B, 1>>>,
}

pub(crate) const EXPERTS: usize = 12;
pub(crate) const PER_TOKEN: usize = 3;
pub(crate) const WIDTH: usize = 80;
pub(crate) const HIDDEN: usize = 48;

/// The gates, ups or downs as `[experts, out, in]`.
fn stack(matrix: usize) -> (Vec<f64>, [usize; 3]) {
    let shape = if matrix == 2 { [EXPERTS, WIDTH, HIDDEN] } else { [EXPERTS, HIDDEN, WIDTH] };
    (noise(matrix, EXPERTS * WIDTH * HIDDEN).iter().map(|it| it / 4.0).collect(), shape)
}

impl Arrangement {
    pub const ALL: [Self; 5] =
        [Self::Stacked, Self::Fused, Self::Interleaved, Self::Separate, Self::Transposed];

    pub fn layer<B: Backend>(self, dtype: DType) -> ExpertLayer<B> {
        fn dense<B: Backend, const D: usize>(it: Tensor<Flex, D>, to: DType) -> Tensor<B, D> {
            Tensor::from_data(it.into_data(), (&Default::default(), to))
        }
        let all @ [gate, up, down] = &[0, 1, 2]
            .map(stack)
            .map(|(values, shape)| tensor::<Flex, 3>(&values, shape, DType::F32));
        let stacks = match self {
            Self::Stacked => all.to_vec(),
            Self::Fused => vec![Tensor::cat(vec![gate.clone(), up.clone()], 1), down.clone()],
            Self::Interleaved => {
                let pairs = Tensor::stack::<4>(vec![gate.clone(), up.clone()], 2);
                vec![pairs.reshape([EXPERTS, 2 * HIDDEN, WIDTH]), down.clone()]
            }
            Self::Transposed => all.clone().map(|it| it.swap_dims(1, 2)).into(),
            Self::Separate => Vec::new(),
        };
        let matrix =
            |it: Tensor<Flex, 3>, expert| dense(it.narrow(0, expert, 1).squeeze_dim(0), dtype);
        let expert = |index| {
            all.clone().map(|it| Linear {
                weight: Param::from_tensor(matrix(it, index).transpose()),
                bias: None,
            })
        };
        ExpertLayer {
            separate: (0..if stacks.is_empty() { EXPERTS } else { 0 }).map(expert).collect(),
            stacks: stacks.into_iter().map(|it| Param::from_tensor(dense(it, dtype))).collect(),
            is_transposed: self == Self::Transposed,
            is_interleaved: self == Self::Interleaved,
            biases: None,
            scales: None,
        }
    }
}

/// A pass's input and scores.
fn pass(step: usize, tokens: usize) -> [Vec<f64>; 2] {
    [noise(100 + step, tokens * WIDTH), noise(9000 + step, tokens * EXPERTS)]
}

pub(crate) fn inputs<B: Backend>(step: usize, tokens: usize, dtype: DType) -> [Tensor<B, 2>; 2] {
    pass(step, tokens).map(|values| tensor(&values, [tokens, values.len() / tokens], dtype))
}

/// The biases of the gates, ups or downs, and then the scales.
fn extra(index: usize) -> Vec<f64> {
    noise(40 + index, EXPERTS * [HIDDEN, HIDDEN, WIDTH, 1][index])
}

impl<B: Backend> ExpertLayer<B> {
    pub fn with_extras(self, dtype: DType) -> Self {
        let bias = |it| {
            Param::from_tensor(tensor(&extra(it), [EXPERTS, extra(it).len() / EXPERTS], dtype))
        };
        let scales = Some(Param::from_tensor(tensor(&extra(3), [EXPERTS], dtype)));
        Self { biases: Some([0, 1, 2].map(bias)), scales, ..self }
    }

    fn activation(&self, tokens: usize) -> Activation {
        ACTIVATIONS[if self.biases.is_some() { [1, 3][tokens % 2] } else { 0 }]
    }

    pub fn forward(&self, step: usize, tokens: usize, dtype: DType) -> Tensor<B, 2> {
        self.run(inputs(step, tokens, dtype), step.is_multiple_of(2))
    }

    pub fn run(&self, [x, scores]: [Tensor<B, 2>; 2], is_normalized: bool) -> Tensor<B, 2> {
        let show = |it: Tensor<B, 3>| if self.is_transposed { it.swap_dims(1, 2) } else { it };
        let experts = match &self.stacks[..] {
            [] => Experts::Separate(
                self.separate.iter().map(|it| it.each_ref().map(|it| it.weight.val())).collect(),
            ),
            [both, down] if self.is_interleaved => {
                Experts::Interleaved([both, down].map(Param::val))
            }
            [both, down] => Experts::Fused([both, down].map(Param::val)),
            stacks => Experts::Stacked([0, 1, 2].map(|it| show(stacks[it].val()))),
        };
        let mut experts =
            ops::ExpertLayer::from(experts).with_activation(self.activation(x.dims()[0]));
        if let Some((biases, scales)) = self.biases.as_ref().zip(self.scales.as_ref()) {
            experts =
                experts.with_biases(biases.each_ref().map(Param::val)).with_scales(scales.val());
        }
        routed_experts(x, scores, experts, Routing::top(PER_TOKEN).normalized(is_normalized))
    }
}

pub(crate) fn check_experts<B: Backend>(layer: &ExpertLayer<B>, dtype: DType, case: &str) {
    let stacks = [0, 1, 2].map(stack);
    let product = |expert: usize, matrix: usize, row: &[f64]| {
        let own = stacks[matrix].0.chunks(WIDTH * HIDDEN).nth(expert).unwrap();
        let sums = own.chunks(row.len()).map(|weights| dot(weights, row));
        if layer.biases.is_none() {
            return sums.collect();
        }
        let (biases, scale) = (extra(matrix), if matrix == 2 { extra(3)[expert] } else { 1.0 });
        let biases = biases.chunks(sums.len()).nth(expert).unwrap();
        sums.zip(biases).map(|(sum, bias)| (sum + bias) * scale).collect()
    };
    for (step, tokens) in [1, 1, 5, 40, 2, 41].into_iter().enumerate() {
        let ([x, scores], routing) = (pass(step, tokens), (PER_TOKEN, step % 2 == 0));
        let rows = x.chunks(WIDTH).zip(scores.chunks(EXPERTS));
        let expected = Vec::from_iter(
            rows.map(|(x, scores)| mixture(x, scores, routing, layer.activation(tokens), product)),
        );
        let found = Vec::from_iter(layer.forward(step, tokens, dtype).into_data().iter());
        assert_rows_close(&found, &expected, dtype, &format!("{case}, step {step}"));
    }
}

#[test]
fn routed_experts_are_right_in_every_arrangement_and_offloaded() {
    let offload = crate::Offload::<Flex>::new(&Default::default(), super::budget(80_000)).unwrap();
    for arrangement in Arrangement::ALL {
        let resident = arrangement.layer::<Flex>(DType::F32);
        check_experts(&resident, DType::F32, &format!("{arrangement:?}"));
        check_experts(&resident.clone().with_extras(DType::F32), DType::F32, "with extras");
        let offloaded = offload.apply(arrangement.layer::<Offloaded>(DType::F32)).unwrap();
        let found = offloaded.forward(3, 7, DType::F32).into_data();
        assert!(found == resident.forward(3, 7, DType::F32).into_data(), "{arrangement:?}");
    }
}

pub(crate) fn check_shared_expert<B: Backend>([tokens, width]: [usize; 2], dtype: DType) {
    let ([routed, shared, x], gate) =
        ([1, 2, 3].map(|it| noise(it, tokens * width)), noise(4, width));
    let row = |token: usize| {
        let share = sigmoid(dot(&x[token * width..][..width], &gate));
        (token * width..(token + 1) * width).map(|at| routed[at] + share * shared[at]).collect()
    };
    let expected = Vec::from_iter((0..tokens).map(row));
    let [routed, shared, x] = [routed, shared, x].map(|it| tensor(&it, [tokens, width], dtype));
    let found = ops::add_shared_expert::<B>(
        routed,
        shared,
        x,
        tensor(&gate, [1, width], dtype).transpose(),
    );
    assert_rows_close(&Vec::from_iter(found.into_data().iter()), &expected, dtype, "shared");
}

#[test]
fn a_shared_expert_is_added_through_its_gate() {
    check_shared_expert::<Flex>([3, 20], DType::F32);
}

#[test]
#[should_panic(expected = "shapes do not fit an input of [2, 80] and scores of [2, 11]")]
fn scores_for_too_few_experts_are_refused() {
    let zeros = |shape: [usize; 3]| Tensor::<Flex, 3>::zeros(shape, &Default::default());
    let experts = Experts::Fused([zeros([12, 8, 80]), zeros([12, 80, 4])]);
    let [x, scores] = [80, 11].map(|width| zeros([1, 2, width]).squeeze_dim(0));
    routed_experts(x, scores, experts, Routing::top(2));
}

/// A KV cache of one layer, beside the same in f64.
pub(crate) struct CacheTwins<B: Backend> {
    pub cache: KvCache<B>,
    /// Query heads, key heads and their size.
    shape: [usize; 3],
    window: Option<usize>,
    dtype: DType,
    /// For each slot: its parent, and its keys and values.
    slots: Vec<(Option<usize>, [Vec<f64>; 2])>,
    passes: usize,
    /// With sinks, normed values, gains that add one, half a rotation, and each pass a second time.
    is_rich: bool,
}

impl<B: Backend> CacheTwins<B> {
    const EPSILON: f64 = 1e-5;

    pub fn new(shape: [usize; 3], window: Option<usize>, dtype: DType) -> Self {
        Self {
            cache: KvCache::new([window]),
            shape,
            window,
            dtype,
            slots: Vec::new(),
            passes: 0,
            is_rich: false,
        }
    }

    pub fn rich(self) -> Self {
        Self { is_rich: true, ..self }
    }

    pub fn chain(&mut self, count: usize) {
        let slots = self.slots.len()..self.slots.len() + count;
        self.pass(&Vec::from_iter(slots.map(|slot| slot.checked_sub(1))));
    }

    /// Checks the first tokens of a pass and its last. Every other pass has norms.
    pub fn pass(&mut self, parents: &[Option<usize>]) {
        self.passes += 1;
        let ([heads, kv_heads, size], tokens, dtype) = (self.shape, parents.len(), self.dtype);
        let positions = self.cache.append_tree(parents.iter().copied()).to_vec();
        let frequencies = Vec::from_iter(
            (0..size / if self.is_rich { 4 } else { 2 }).map(|it| 0.8f32.powi(it as i32)),
        );
        let rotation = Rotation::new(&frequencies, 1.25, &positions);
        let widths = [heads, kv_heads, kv_heads].map(|count| count * size);
        let values = [0, 1, 2].map(|it| noise(3 * self.passes + it, tokens * widths[it]));
        let gains = [1, 2]
            .map(|it| noise(it, size))
            .map(|it| (self.passes.is_multiple_of(2)).then_some(it));
        let mut options = Heads::new(size).with_scale(0.2).with_rotation(&rotation);
        if let [Some(first), Some(second)] = &gains {
            let gain = |it: &Vec<f64>| match self.is_rich {
                true => Gain::one_plus(tensor(
                    &Vec::from_iter(it.iter().map(|it| it - 1.0)),
                    [size],
                    dtype,
                )),
                false => tensor(it, [size], dtype).into(),
            };
            options = options.with_norms([first, second].map(gain), Self::EPSILON);
        }
        if self.is_rich {
            options = options
                .with_sinks(tensor(&self.sinks(), [heads], dtype))
                .with_value_norm(Self::EPSILON);
        }
        // The queries are a view with other strides.
        let operands = [0, 1, 2].map(|it| tensor::<B, 2>(&values[it], [tokens, widths[it]], dtype));
        let [queries, keys, fresh] = operands;
        let queries =
            Tensor::<B, 2>::from_data(queries.transpose().into_data(), (&keys.device(), dtype));
        let operands = [queries.clone().transpose(), keys, fresh];
        let found = self.cache.attend(0, operands, options.clone()).into_data();
        if self.is_rich {
            assert!(self.cache.attend_again(0, queries.transpose(), options).into_data() == found);
        }

        let prepared = |which: usize, token: usize| {
            let row = &values[which][token * widths[which]..][..widths[which]];
            let turn =
                |head| rotated(head, gains[which].as_deref(), &frequencies, positions[token]);
            Vec::from_iter(row.chunks(size).flat_map(turn))
        };
        let (start, found) = (self.slots.len(), Vec::from_iter(found.iter::<f64>()));
        for (token, (&parent, row)) in parents.iter().zip(values[2].chunks(widths[2])).enumerate() {
            let ones = self.is_rich.then(|| vec![1.0; size]);
            let own = row.chunks(size).flat_map(|head| rotated(head, ones.as_deref(), &[], 0));
            self.slots.push((parent, [prepared(1, token), own.collect()]));
        }
        for token in (0..tokens).filter(|token| *token < 6 || token + 2 >= tokens) {
            let expected = self.attend(start + token, &prepared(0, token));
            let case =
                format!("{:?} in {dtype:?}, slot {}", (self.shape, self.window), start + token);
            assert_rows_close(&found[token * widths[0]..][..widths[0]], &[expected], dtype, &case);
        }
    }

    pub fn keep(&mut self, last: usize) {
        self.cache.keep(Some(last));
        let path = Vec::from_iter(self.ancestry(last)).into_iter().rev().enumerate();
        self.slots =
            path.map(|(at, slot)| (at.checked_sub(1), self.slots[slot].1.clone())).collect();
        assert_eq!(self.cache.len(), self.slots.len());
    }

    fn sinks(&self) -> Vec<f64> {
        noise(7, self.shape[0]).iter().map(|it| 4.0 * it).collect()
    }

    fn ancestry(&self, slot: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(slot), |&slot| self.slots[slot].0)
    }

    fn attend(&self, slot: usize, queries: &[f64]) -> Vec<f64> {
        let [heads, kv_heads, size] = self.shape;
        let head = |(index, query): (usize, &[f64])| {
            let (own, mut sums, mut total) = (
                index / (heads / kv_heads) * size,
                vec![0.0; size],
                f64::from(self.is_rich) * self.sinks()[index].exp(),
            );
            for seen in self.ancestry(slot).take(self.window.unwrap_or(usize::MAX)) {
                let [keys, values] = &self.slots[seen].1;
                let weight = (0.2 * dot(query, &keys[own..])).exp();
                sums.iter_mut().zip(&values[own..]).for_each(|(sum, it)| *sum += weight * it);
                total += weight;
            }
            sums.into_iter().map(move |sum| sum / total)
        };
        queries.chunks(size).enumerate().flat_map(head).collect()
    }

    /// A prompt, single tokens, a tree of which a branch is kept, a long chunk, and a step back.
    pub fn check(mut self) {
        [45, 1, 1, 3].into_iter().for_each(|count| self.chain(count));
        self.pass(&[49, 49, 50, 51, 51, 53, 52, 20].map(Some));
        self.pass(&[55, 54].map(Some));
        self.pass(&Vec::from_iter((0..40).map(|it| Some(56 + it / 2))));
        self.keep(58);
        [1, 200, 1].into_iter().for_each(|count| self.chain(count));
        self.keep(130);
        self.chain(2);
    }
}

fn rotated(head: &[f64], gain: Option<&[f64]>, frequencies: &[f32], position: usize) -> Vec<f64> {
    let factor = (dot(head, head) / head.len() as f64 + CacheTwins::<Flex>::EPSILON).sqrt().recip();
    let x = |at: usize| gain.map_or(head[at], |gain| head[at] * factor * gain[at]);
    let half = frequencies.len();
    let value = |at: usize| {
        let (sine, cosine) = f64::from(position as f32 * frequencies[at % half]).sin_cos();
        1.25 * (x(at) * cosine + if at < half { -x(at + half) } else { x(at - half) } * sine)
    };
    (0..2 * half).map(value).chain((2 * half..head.len()).map(x)).collect()
}

#[test]
fn attention_over_a_cache_is_right_for_chains_trees_and_windows() {
    for window in [None, Some(1), Some(3), Some(60)] {
        CacheTwins::<Flex>::new([4, 2, 6], window, DType::F32).check();
        CacheTwins::<Flex>::new([4, 2, 8], window, DType::F32).rich().check();
    }
}

pub(crate) fn check_sliding<B: Backend>(shape: [usize; 3], dtype: DType) {
    let mut twins = CacheTwins::<B>::new(shape, Some(16), dtype);
    for _ in 0..12 {
        [500, 1, 3].into_iter().for_each(|count| twins.chain(count));
        let (length, shortest) = (twins.cache.len(), twins.cache.min_length());
        assert!(length - shortest <= 2048 && (shortest == 0 || length - shortest >= 1000));
    }
    twins.keep(twins.cache.min_length() - 1);
    twins.chain(1);
}

#[test]
fn a_window_bounds_the_cache_and_leaves_room_to_go_back() {
    check_sliding::<Flex>([2, 1, 4], DType::F32);
}

#[test]
#[should_panic(expected = "the window's keys for 10 tokens are gone")]
fn going_back_beyond_a_window_is_refused() {
    let mut twins = CacheTwins::<Flex>::new([1, 1, 2], Some(4), DType::F32);
    [2048, 1].into_iter().for_each(|count| twins.chain(count));
    twins.keep(9);
}

/// Makes two calls, one of them with a norm, on the last tokens of a longer rotation.
pub(crate) fn check_pair_rotation<B: Backend>([tokens, heads, size]: [usize; 3], dtype: DType) {
    const EPSILON: f64 = 0.01;
    let angles = Vec::from_iter(noise(1, (3 + tokens) * size / 2).iter().map(|it| 40.0 * it));
    let rotation = PairRotation::<B>::new(angles.iter().copied(), size, &Default::default());
    let (rotation, angles) = (rotation.of_tokens(3..3 + tokens), &angles[3 * size / 2..]);
    let (values, gain) = (noise(2, tokens * heads * size), noise(3, size));
    for has_norm in [false, true] {
        let turned = |(index, head): (usize, &[f64])| {
            let factor = (dot(head, head) / size as f64 + EPSILON).sqrt().recip();
            let x = |at: usize| if has_norm { head[at] * factor * gain[at] } else { head[at] };
            let pair = |at: usize| {
                let (sine, cosine) = angles[(index / heads * size + at) / 2].sin_cos();
                [x(at) * cosine - x(at + 1) * sine, x(at + 1) * cosine + x(at) * sine]
            };
            (0..size).step_by(2).flat_map(pair).collect()
        };
        let expected = Vec::from_iter(values.chunks(size).enumerate().map(turned));
        let x = tensor(&values, [tokens, heads * size], dtype);
        let found = match has_norm {
            true => rotation.apply_normed(x, tensor(&gain, [size], dtype), EPSILON),
            false => rotation.apply(x),
        };
        let found = Vec::from_iter(found.into_data().iter::<f64>());
        assert_rows_close(&found, &expected, dtype, &format!("heads of {size}"));
    }
}

#[test]
fn pairs_are_turned_with_a_norm_and_without() {
    check_pair_rotation::<Flex>([5, 3, 6], DType::F32);
    check_pair_rotation::<Flex>([1, 1, 2], DType::F32);
}
