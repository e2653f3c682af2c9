//! Launches `layer_norm.cu`.

use std::sync::LazyLock;

use burn_backend::{Shape, TensorMetadata};

use super::launch::{COMMON, Launch, Program};
use super::operand::{CHUNK, as_matrix};
use super::{Kernel, Tensor, are_halves, is_in_range};

static PROGRAM: LazyLock<Program> =
    LazyLock::new(|| Program::new("layer_norm", &[COMMON, include_str!("layer_norm.cu")]));

/// A thread holds this many values of its row at most.
const THREAD_VALUES: usize = 4 * CHUNK;
const MOST_THREADS: usize = 1024;

#[derive(Debug)]
pub(super) struct LayerNorm {
    shape: Shape,
    epsilon: f64,
}

impl LayerNorm {
    pub fn covering<T: TensorMetadata>(
        [input, gain]: [&T; 2],
        bias: Option<&T>,
        epsilon: f64,
    ) -> Option<Self> {
        let shape = input.shape();
        let width = *shape.last()?;
        let is_covered = are_halves([input, gain].into_iter().chain(bias))
            && [gain].into_iter().chain(bias).all(|it| it.shape()[..] == [width])
            && width.is_multiple_of(CHUNK)
            && width <= THREAD_VALUES * MOST_THREADS
            && is_in_range(shape.num_elements() / width);
        is_covered.then_some(Self { shape, epsilon })
    }
}

impl Kernel for LayerNorm {
    fn name(&self) -> &'static str {
        PROGRAM.entry_point
    }

    fn output_shape(&self) -> Shape {
        self.shape.clone()
    }

    fn launch(&self, inputs: Vec<Tensor>, output: &Tensor) {
        let inputs: Vec<_> = inputs.into_iter().map(|it| as_matrix(it, self.name())).collect();
        let (input, gain, bias) = (&inputs[0], &inputs[1], inputs.get(2));
        let (output, [rows, width]) =
            (as_matrix(output.clone(), self.name()), input.meta.shape().dims());
        let threads = width.div_ceil(THREAD_VALUES).next_multiple_of(32);
        let [input_stride, output_stride] = [input, &output].map(|it| it.meta.strides()[0] as u64);
        Launch {
            program: &PROGRAM,
            dtype: input.dtype,
            parameters: vec![
                ("WIDTH", width),
                ("THREADS", threads),
                ("HAS_BIAS", bias.is_some().into()),
            ],
            blocks: rows,
            threads,
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &[input, gain, bias.unwrap_or(gain), &output],
            problem: vec![input_stride, output_stride, self.epsilon.to_bits()],
        }
        .run();
    }
}
