//! The gated delta net against its recurrence in f64, on any backend.

use burn::prelude::*;
use burn::tensor::DType;
use burn_flex::Flex;

use super::explicit::{assert_rows_close, dot, noise, sigmoid, tensor};
use crate::ops::{DeltaInputs, DeltaNet, DeltaState};

const EPSILON: f64 = 1e-3;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// The heads, and the size of one.
    pub keys: [usize; 2],
    pub values: [usize; 2],
    pub taps: usize,
    pub is_as_in_gguf: bool,
}

struct Reference {
    sizes: Sizes,
    /// The taps, the rates as they are stored, the steps' biases and the gain.
    weights: [Vec<f64>; 4],
    rows: Vec<Vec<f64>>,
    /// A row for each value of each head.
    memory: Vec<Vec<f64>>,
}

impl Reference {
    fn next(&mut self, [channels, gate, steps, strengths]: [&[f64]; 4]) -> Vec<f64> {
        let Sizes { keys: [key_heads, key_size], values: [heads, size], taps, is_as_in_gguf } =
            self.sizes;
        let [weights, rates, biases, gain] = &self.weights;
        self.rows.push(channels.to_vec());
        let convolved = |at: usize| {
            let past = self.rows.iter().rev().map(|row| row[at]);
            let sum: f64 =
                past.zip(weights[at * taps..][..taps].iter().rev()).map(|(x, tap)| x * tap).sum();
            sum * sigmoid(sum)
        };
        let (mixed, mut output) = (Vec::from_iter((0..channels.len()).map(convolved)), Vec::new());
        for head in 0..heads {
            let shared = if is_as_in_gguf { head % key_heads } else { head / (heads / key_heads) };
            let [query, key] = [shared, key_heads + shared].map(|it| {
                let own = &mixed[it * key_size..][..key_size];
                Vec::from_iter(own.iter().map(|x| x / (dot(own, own) + 1e-6).sqrt()))
            });
            let rate = if is_as_in_gguf { rates[head] } else { -rates[head].exp() };
            let decay = (rate * (steps[head] + biases[head]).exp().ln_1p()).exp();
            let recall = |at: usize| {
                let row = &mut self.memory[at];
                let missing = mixed[2 * key_heads * key_size + at] - decay * dot(row, &key);
                let change = sigmoid(strengths[head]) * missing;
                row.iter_mut().zip(&key).for_each(|(it, key)| *it = decay * *it + change * key);
                dot(row, &query) / (key_size as f64).sqrt()
            };
            let own = Vec::from_iter((head * size..(head + 1) * size).map(recall));
            let factor = (dot(&own, &own) / size as f64 + EPSILON).sqrt().recip();
            let gates = gate[head * size..].iter().map(|it| it * sigmoid(*it));
            output.extend(
                own.iter().zip(gain).zip(gates).map(|((x, gain), gate)| x * factor * gain * gate),
            );
        }
        output
    }
}

/// Passes of many lengths, one of which repeats a token, and a return to an earlier state.
pub(crate) fn check<B: Backend>(sizes: Sizes, dtype: DType) {
    let Sizes { keys: [key_heads, key_size], values: [heads, size], taps, is_as_in_gguf } = sizes;
    let channels = 2 * key_heads * key_size + heads * size;
    // Some heads forget within a token, and others hardly at all.
    let rate =
        |head: usize| if is_as_in_gguf { [-0.0078125, -16.0] } else { [-5.0, 3.0] }[head % 2];
    let weights = [
        noise(1, channels * taps),
        (0..heads).map(rate).collect(),
        noise(2, heads),
        noise(3, size),
    ];
    let shape = if is_as_in_gguf { [1, channels, taps] } else { [channels, 1, taps] };
    let [rates, biases, gain] =
        [1, 2, 3].map(|it| tensor(&weights[it], [weights[it].len()], dtype));
    let net = DeltaNet::<B>::new(
        key_heads,
        tensor(&weights[0], shape, dtype),
        [rates, biases],
        (gain, EPSILON),
    );
    let (net, mut state) = (net.as_in_gguf(is_as_in_gguf), DeltaState::default());
    let memory = vec![vec![0.0; key_size]; heads * size];
    let mut reference = Reference { sizes, weights, rows: Vec::new(), memory };

    let widths = [channels, heads * size, heads, heads];
    for (pass, tokens) in [1, 2, 150, 1, 64, 7].into_iter().enumerate() {
        let rows = [0, 1, 2, 3].map(|it| match pass {
            4 => noise(it, widths[it]).repeat(tokens),
            _ => noise(10 + 4 * pass + it, tokens * widths[it]),
        });
        let of_token =
            |token: usize| [0, 1, 2, 3].map(|it| &rows[it][token * widths[it]..][..widths[it]]);
        let expected = Vec::from_iter((0..tokens).map(|token| reference.next(of_token(token))));
        let [channels, gate, steps, strengths] =
            [0, 1, 2, 3].map(|it| tensor(&rows[it], [tokens, widths[it]], dtype));
        let (inputs, mut earlier) =
            (DeltaInputs { channels, gate, steps, strengths }, state.clone());
        let found = net.forward(inputs.clone(), &mut state).into_data();
        assert!(net.forward(inputs, &mut earlier).into_data() == found, "a clone has changed");
        let case = format!("{sizes:?} in {dtype:?}, pass {pass}");
        assert_rows_close(&Vec::from_iter(found.iter()), &expected, dtype, &case);
    }
}

#[test]
fn chunks_give_the_numbers_of_the_recurrence() {
    for (is_as_in_gguf, taps) in [(false, 4), (true, 2)] {
        check::<Flex>(Sizes { keys: [2, 6], values: [6, 5], taps, is_as_in_gguf }, DType::F32);
    }
}

#[test]
#[should_panic(expected = "do not fit a delta net")]
fn inputs_of_other_widths_are_refused() {
    let zeros = |width| Tensor::<Flex, 2>::zeros([1, width], &Default::default());
    let [rates, biases, gain] = [2, 2, 4].map(|it| zeros(it).squeeze_dim(0));
    let net = DeltaNet::new(1, zeros(48).reshape([12, 1, 4]), [rates, biases], (gain, EPSILON));
    let [channels, gate, steps, strengths] = [12, 8, 2, 3].map(zeros);
    net.forward(DeltaInputs { channels, gate, steps, strengths }, &mut DeltaState::default());
}
