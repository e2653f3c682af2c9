//! Routed and shared experts.

use burn::module::Param;
use burn::nn::Linear;

use super::*;
use crate::ops::{self, Experts, Routing, routed_experts};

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
    let offload =
        crate::Offload::<Flex>::new(&Default::default(), crate::tests::budget(80_000)).unwrap();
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
