//! A gated delta net: linear attention whose state has a fixed size.

mod portable;

use burn::prelude::*;
use burn::tensor::DType;
use burn_offload_kernels::{GatedDeltaOp, Op};

use crate::launcher::{Call, float_type, unwrap, wrap};

/// The weights between a gated delta net's projections, as Qwen3.5 has them.
#[derive(Clone, Debug)]
pub struct DeltaNet<B: Backend> {
    key_heads: usize,
    taps: Tensor<B, 3>,
    rates: Tensor<B, 1>,
    step_biases: Tensor<B, 1>,
    gain: Tensor<B, 1>,
    epsilon: f64,
    is_as_in_gguf: bool,
}

/// What the net's projections have made of a pass's tokens. Each has a row for a token.
#[derive(Clone, Debug)]
pub struct DeltaInputs<B: Backend> {
    /// The heads of the queries, then those of the keys, and then those of the values.
    pub channels: Tensor<B, 2>,
    /// Gates the output, through a SiLU.
    pub gate: Tensor<B, 2>,
    /// For each value head. With its bias and a softplus, it says how long the state decays.
    pub steps: Tensor<B, 2>,
    /// For each value head. Its sigmoid says how much of the token's value is written.
    pub strengths: Tensor<B, 2>,
}

/// All that one net remembers of a sequence. The default is that of no tokens.
///
/// It cannot be cut back. A clone costs nothing and stays as it is, so keep one to return to.
#[derive(Clone, Debug, Default)]
pub struct DeltaState<B: Backend>(Option<[Tensor<B, 2>; 2]>);

impl<B: Backend> DeltaNet<B> {
    /// `taps` are those of a causal convolution of each channel, as `[channels, 1, taps]` or
    /// `[1, channels, taps]`. Each value head has the logarithm of its rate of decay, and a bias for
    /// its step. `gain` and `epsilon` are for the norm of each head of the output.
    pub fn new(
        key_heads: usize,
        taps: Tensor<B, 3>,
        [rates, step_biases]: [Tensor<B, 1>; 2],
        (gain, epsilon): (Tensor<B, 1>, f64),
    ) -> Self {
        Self { key_heads, taps, rates, step_biases, gain, epsilon, is_as_in_gguf: false }
    }

    /// In a GGUF file the rates are negated and no logarithms. Its value heads take the key heads in
    /// turn, where otherwise adjacent ones share one.
    #[must_use]
    pub fn as_in_gguf(self, is_as_in_gguf: bool) -> Self {
        Self { is_as_in_gguf, ..self }
    }

    /// Continues the sequence of `state`, and gives `[tokens, value_heads × value_size]`.
    ///
    /// # Panics
    ///
    /// If the shapes or the types do not fit each other, or the convolution has only one tap.
    pub fn forward(&self, inputs: DeltaInputs<B>, state: &mut DeltaState<B>) -> Tensor<B, 2> {
        let (op, dtype, device) =
            (self.describe(&inputs), inputs.gate.dtype(), inputs.gate.device());
        let shapes = [[op.taps - 1, op.channels()], [op.value_heads * op.value_size, op.key_size]];
        let zeros = |(shape, dtype)| Tensor::zeros(shape, (&device, dtype));
        let empty = || [(shapes[0], dtype), (shapes[1], DType::F32)].map(zeros);
        let before = state.0.take().unwrap_or_else(empty);
        assert!(
            before.each_ref().map(Tensor::dims) == shapes && before[0].dtype() == dtype,
            "the state is that of another net"
        );
        let call = Call::<B>::of(&device, || {
            Some(Op::GatedDelta(GatedDeltaOp { dtype: float_type(dtype)?, ..op }))
        });
        let (output, after) = match call {
            Some(call) => self.launch(call, inputs, before),
            None => portable::forward(self, &op, inputs, before),
        };
        state.0 = Some(after);
        output
    }

    fn launch(
        &self,
        call: Call<B>,
        DeltaInputs { channels, gate, steps, strengths }: DeltaInputs<B>,
        state: [Tensor<B, 2>; 2],
    ) -> (Tensor<B, 2>, [Tensor<B, 2>; 2]) {
        let mut operands = Vec::from([channels, gate, steps, strengths].map(unwrap));
        operands.push(unwrap(self.taps.clone()));
        operands.extend([&self.rates, &self.step_biases, &self.gain].map(|it| unwrap(it.clone())));
        operands.extend(state.map(unwrap));
        let [output, history, memory] = call.run(operands).map(wrap);
        (output, [history, memory])
    }

    /// Its sizes, in f32. The kernels rely on what this checks.
    fn describe(&self, inputs: &DeltaInputs<B>) -> GatedDeltaOp {
        let inputs = [&inputs.channels, &inputs.gate, &inputs.steps, &inputs.strengths];
        let (shapes, taps) = (inputs.map(Tensor::dims), self.taps.dims());
        let ([value_heads], [value_size]) = (self.rates.dims(), self.gain.dims());
        let ([tokens, channels], values) = (shapes[0], value_heads * value_size);
        let op = GatedDeltaOp {
            dtype: burn_offload_core::tensor::DType::F32,
            tokens,
            key_heads: self.key_heads,
            key_size: channels.saturating_sub(values) / (2 * self.key_heads).max(1),
            value_heads,
            value_size,
            taps: taps[2],
            epsilon: self.epsilon,
            is_as_in_gguf: self.is_as_in_gguf,
        };
        assert!(
            shapes == [op.channels(), values, value_heads, value_heads].map(|it| [tokens, it])
                && tokens * values * op.key_size > 0
                && value_heads.is_multiple_of(op.key_heads)
                && [[channels, 1], [1, channels]].contains(&[taps[0], taps[1]])
                && op.taps > 1
                && self.step_biases.dims() == [value_heads],
            "inputs of {shapes:?} do not fit a delta net with taps of {taps:?}, {} key heads and \
             {value_heads} value heads of {value_size}",
            self.key_heads
        );
        let weights = [&self.rates, &self.step_biases, &self.gain].map(Tensor::dtype);
        let mut dtypes = inputs.map(Tensor::dtype).into_iter().chain(weights);
        assert!(dtypes.all(|it| it == self.taps.dtype()), "a delta net's operands differ in type");
        op
    }
}
