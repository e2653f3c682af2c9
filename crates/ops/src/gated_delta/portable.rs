//! The gated delta rule in Burn's ops, in f32. For each head and token it is
//!
//! ```text
//! state *= decay;   state += strength × (value − state · key) ⊗ key;   output = state · query
//! ```
//!
//! What a chunk's tokens write follows from a triangular system, so a chunk takes a few matmuls.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::{sigmoid, silu};
use burn_offload_kernels::GatedDeltaOp;

use super::{DeltaInputs, DeltaNet};
use crate::{rms_norm, swiglu};

const CHUNK: usize = 64;
const L2_EPSILON: f64 = 1e-6;

/// Each is `[value_heads, tokens, …]`.
struct Tokens<B: Backend> {
    queries: Tensor<B, 3>,
    keys: Tensor<B, 3>,
    values: Tensor<B, 3>,
    log_decays: Tensor<B, 3>,
    strengths: Tensor<B, 3>,
}

pub(super) fn forward<B: Backend>(
    net: &DeltaNet<B>,
    op: &GatedDeltaOp,
    DeltaInputs { channels, gate, steps, strengths }: DeltaInputs<B>,
    [history, memory]: [Tensor<B, 2>; 2],
) -> (Tensor<B, 2>, [Tensor<B, 2>; 2]) {
    let &GatedDeltaOp { tokens, key_heads, key_size, value_heads, value_size, .. } = op;
    let rows = Tensor::cat(vec![history, channels], 0);
    // A view would keep all the rows alive.
    let history = rows.clone().narrow(0, tokens, op.taps - 1) * 1.0;
    let mixed = silu(convolve(wide(rows), wide(net.taps.clone()), op));
    let heads = |first: usize, count: usize, size: usize| {
        mixed.clone().narrow(1, first, count * size).reshape([tokens, count, size]).swap_dims(0, 1)
    };
    let [queries, keys] = [0, key_heads * key_size].map(|first| {
        let own = heads(first, key_heads, key_size);
        let own = own.clone() / (own.square().sum_dim(2) + L2_EPSILON).sqrt();
        let copies = own.unsqueeze_dim::<4>(usize::from(!net.is_as_in_gguf));
        let copies = copies.repeat_dim(usize::from(!net.is_as_in_gguf), value_heads / key_heads);
        copies.reshape([value_heads, tokens, key_size])
    });
    let rates = wide(net.rates.clone());
    let rates = if net.is_as_in_gguf { rates } else { -rates.exp() };
    let steps = softplus(wide(steps) + wide(net.step_biases.clone()).unsqueeze());
    let by_head = |it: Tensor<B, 2>| it.transpose().unsqueeze_dim(2);
    let all = Tokens {
        queries: queries / (key_size as f64).sqrt(),
        keys,
        values: heads(2 * key_heads * key_size, value_heads, value_size),
        log_decays: by_head(steps * rates.unsqueeze()),
        strengths: by_head(sigmoid(wide(strengths))),
    };

    let (mut memory, mut outputs) =
        (memory.reshape([value_heads, value_size, key_size]), Vec::new());
    for first in (0..tokens).step_by(CHUNK) {
        outputs.push(all.part(first, CHUNK.min(tokens - first)).run(&mut memory));
    }
    let output = Tensor::cat(outputs, 1).swap_dims(0, 1).cast(gate.dtype());
    let output = rms_norm(output, net.gain.clone(), net.epsilon).reshape(gate.dims());
    (swiglu(gate, output), [history, memory.reshape([value_heads * value_size, key_size])])
}

fn wide<B: Backend, const D: usize>(x: Tensor<B, D>) -> Tensor<B, D> {
    x.cast(DType::F32)
}

/// Burn's overflows.
fn softplus<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    x.clone().clamp_min(0.0) + (-x.abs()).exp().log1p()
}

/// `rows` begin with those that the first token looks back at.
fn convolve<B: Backend>(rows: Tensor<B, 2>, taps: Tensor<B, 3>, op: &GatedDeltaOp) -> Tensor<B, 2> {
    let term = |tap| {
        let weights = taps.clone().narrow(2, tap, 1).reshape([1, op.channels()]);
        rows.clone().narrow(0, tap, op.tokens) * weights
    };
    (1..op.taps).map(term).fold(term(0), Tensor::add)
}

impl<B: Backend> Tokens<B> {
    fn part(&self, first: usize, count: usize) -> Self {
        let [queries, keys, values, log_decays, strengths] =
            [&self.queries, &self.keys, &self.values, &self.log_decays, &self.strengths]
                .map(|it| it.clone().narrow(1, first, count));
        Self { queries, keys, values, log_decays, strengths }
    }

    /// `memory` is `[value_heads, value_size, key_size]`.
    fn run(self, memory: &mut Tensor<B, 3>) -> Tensor<B, 3> {
        let Self { queries, keys, values, log_decays, strengths } = self;
        let (count, device) = (keys.dims()[1], keys.device());
        let mask = |is_one: &dyn Fn(usize, usize) -> bool| {
            let ones = (0..count * count).map(|at| f32::from(is_one(at / count, at % count)));
            let ones = TensorData::new(ones.collect(), [1, count, count]);
            Tensor::<B, 3>::from_data(ones, (&device, DType::F32))
        };
        // How much is left at each token of the state before the chunk, and of what each token wrote.
        // Each of the second has a sum of its own, as a difference of two long ones would be coarse.
        let of_the_past = log_decays.clone().cumsum(1).exp();
        let between = (log_decays * mask(&|row, column| column < row)).cumsum(1);
        let of_tokens = between.exp() * mask(&|row, column| column <= row);

        // The inverse of one plus the lower triangle of `overlaps`, from ever larger diagonal blocks.
        let overlaps =
            keys.clone().matmul(keys.clone().transpose()) * of_tokens.clone() * strengths.clone();
        let mut inverse = mask(&|row, column| row == column).expand(overlaps.shape());
        for size in (0..count.next_power_of_two().ilog2()).map(|power| 1 << power) {
            let corners =
                mask(&|row, column| row / size % 2 == 1 && column / size + 1 == row / size);
            inverse = inverse.clone()
                - inverse.clone().matmul(overlaps.clone() * corners).matmul(inverse);
        }

        let recall =
            |rows: Tensor<B, 3>| rows.matmul(memory.clone().transpose()) * of_the_past.clone();
        let written = inverse.matmul((values - recall(keys.clone())) * strengths);
        let scores = queries.clone().matmul(keys.clone().transpose()) * of_tokens.clone();
        let output = recall(queries) + scores.matmul(written.clone());
        let last = |it: Tensor<B, 3>| it.narrow(1, count - 1, 1);
        let added = (written.transpose() * last(of_tokens)).matmul(keys);
        *memory = memory.clone() * last(of_the_past) + added;
        output
    }
}
