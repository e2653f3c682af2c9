//! Launches `delta_conv.cu`, `delta_rule.cu` and `delta_norm.cu`, once each for any number of tokens.

use burn_offload_core::tensor::DType;
use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{COMMON, ELEMENT, Launch, Program, any_element_type};
use super::{Buffer, Described, Output, Tensor};
use crate::op::{are_floats, fits_an_int};
use crate::{GatedDeltaOp, Spec};

const SHARED: &str = include_str!("delta.cuh");
static CONV: Program =
    Program::new("delta_conv", &[COMMON, ELEMENT, SHARED, include_str!("delta_conv.cu")]);
pub(super) static RULE: Program =
    Program::new("delta_rule", &[COMMON, ELEMENT, SHARED, include_str!("delta_rule.cu")]);
static NORM: Program =
    Program::new("delta_norm", &[COMMON, ELEMENT, SHARED, include_str!("delta_norm.cu")]);

const THREADS: usize = 128;
/// The lanes that share a row of the state, and the most values that their registers hold.
const ROW_LANES: usize = 8;
const MAX_KEY_SIZE: usize = 256;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    tokens: i64,
    key_heads: i64,
    key_size: i64,
    value_heads: i64,
    value_size: i64,
    taps: i64,
    is_as_in_gguf: i64,
    input_stride: i64,
    gate_stride: i64,
    step_stride: i64,
    strength_stride: i64,
    taps_stride: i64,
    history_stride: i64,
    state_stride: i64,
    mixed_stride: i64,
    output_stride: i64,
    new_history_stride: i64,
    new_state_stride: i64,
    epsilon: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct GatedDelta(GatedDeltaOp);

impl GatedDelta {
    pub fn new(op: &GatedDeltaOp) -> Option<Self> {
        let input = Spec { shape: [op.tokens, op.channels()].into(), dtype: op.dtype };
        let is_covered = are_floats([&input])
            && fits_an_int((op.tokens + op.taps) * op.channels())
            && op.key_size.is_multiple_of(4 * ROW_LANES)
            && op.key_size <= MAX_KEY_SIZE;
        is_covered.then_some(Self(*op))
    }

    pub fn launch<B: Buffer>(
        &self,
        mut inputs: impl Iterator<Item = Tensor<B>>,
        outputs: &[Tensor<B>],
    ) {
        let (op, mut next) = (&self.0, || inputs.next().expect("the op has these operands"));
        let [input, gate, steps, strengths] = [(); 4].map(|()| next().as_matrix(self.name()));
        let taps = next().with_adjacent_values(self.name());
        let [rates, biases, gain, history, state] = [(); 5].map(|()| next().as_matrix(self.name()));
        let [output, new_history, new_state] = outputs else { unreachable!("there are three") };
        let mixed = Output::padded([op.tokens, op.channels()], DType::F32);
        let mixed = &input.new_for(mixed, self.name());
        let stride = |matrix: &Tensor<B>| matrix.strides[0] as i64;
        let problem = [Problem {
            tokens: op.tokens as i64,
            key_heads: op.key_heads as i64,
            key_size: op.key_size as i64,
            value_heads: op.value_heads as i64,
            value_size: op.value_size as i64,
            taps: op.taps as i64,
            is_as_in_gguf: op.is_as_in_gguf.into(),
            input_stride: stride(&input),
            gate_stride: stride(&gate),
            step_stride: stride(&steps),
            strength_stride: stride(&strengths),
            taps_stride: stride(&taps),
            history_stride: stride(&history),
            state_stride: stride(&state),
            mixed_stride: stride(mixed),
            output_stride: stride(output),
            new_history_stride: stride(new_history),
            new_state_stride: stride(new_state),
            epsilon: op.epsilon,
        }];
        let launch = |program, threads: usize, operands: &[&Tensor<B>]| {
            B::launch(Launch {
                program,
                defines: [&any_element_type(op.dtype)[..], &[("KEY_SIZE", op.key_size)]].concat(),
                blocks: threads.div_ceil(THREADS),
                threads: THREADS,
                shared_bytes: 0,
                maps: Vec::new(),
                buffers: &Vec::from_iter(operands.iter().map(|it| &it.buffer)),
                problem: cast_slice(&problem),
            });
        };
        let warps = (op.tokens + op.taps - 1) * (2 * op.key_heads + op.value_heads);
        launch(&CONV, 32 * warps, &[&input, &history, &taps, mixed, new_history]);
        let operands = [mixed, &steps, &strengths, &rates, &biases, &state, output, new_state];
        launch(&RULE, ROW_LANES * op.value_heads * op.value_size, &operands);
        launch(&NORM, 32 * op.tokens * op.value_heads, &[&gate, &gain, output]);
    }
}

impl Described for GatedDelta {
    fn name(&self) -> &'static str {
        "gated_delta"
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        let (op, values) = (&self.0, self.0.value_heads * self.0.value_size);
        vec![
            Output::padded([op.tokens, values], dtype),
            Output::padded([op.taps - 1, op.channels()], dtype),
            Output::padded([values, op.key_size], DType::F32),
        ]
    }
}
