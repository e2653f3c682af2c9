//! Launches `conv_mma.cu`.

use std::sync::LazyLock;

use burn_backend::ops::ConvOptions;
use burn_backend::{Shape, TensorMetadata};
use burn_cubecl::ops::permute_nchw_to_nhwc;

use super::launch::{AMPERE, COMMON, Launch, Program};
use super::operand::{broadcast_strides, in_rows};
use super::{Kernel, Tensor, are_halves, is_in_range};

static PROGRAM: LazyLock<Program> =
    LazyLock::new(|| Program::new("conv_mma", &[COMMON, AMPERE, include_str!("conv_mma.cu")]));

/// Pixels and filters.
const TILE: usize = 128;
const STAGES: usize = 3;
/// Each step takes 64 channels, and with fewer than these most of its work would be on zeros.
const LEAST_CHANNELS: usize = 16;
const STEP_CHANNELS: usize = 64;

#[derive(Debug)]
pub(super) struct Conv {
    batch: usize,
    filters: usize,
    channels: usize,
    /// Down and across.
    axes: [Axis; 2],
}

#[derive(Clone, Copy, Debug)]
struct Axis {
    input: usize,
    output: usize,
    taps: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

impl Conv {
    pub fn covering<T: TensorMetadata>(
        [input, weight]: [&T; 2],
        bias: Option<&T>,
        options: &ConvOptions<2>,
    ) -> Option<Self> {
        let (input_shape, weight_shape) = (input.shape(), weight.shape());
        let (&[batch, channels, _, _], &[filters, weight_channels, _, _]) =
            (&input_shape[..], &weight_shape[..])
        else {
            return None;
        };
        let is_covered = are_halves([input, weight].into_iter().chain(bias))
            && options.groups == 1
            && channels == weight_channels
            && channels >= LEAST_CHANNELS
            && bias.is_none_or(|bias| bias.shape()[..] == [filters]);
        is_covered.then_some(())?;

        let axis = |index: usize| {
            let (input, taps) = (input_shape[2 + index], weight_shape[2 + index]);
            let [stride, padding, dilation] =
                [options.stride, options.padding, options.dilation].map(|it| it[index]);
            let padded = Some(input + 2 * padding).filter(|&it| is_in_range(it))?;
            let output = padded.checked_sub(dilation * (taps - 1) + 1)?.checked_div(stride)? + 1;
            Some(Axis { input, output, taps, stride, padding, dilation })
        };
        let conv = Self { batch, filters, channels, axes: [axis(0)?, axis(1)?] };
        (is_in_range(conv.pixels()) && is_in_range(conv.tiles())).then_some(conv)
    }

    fn pixels(&self) -> usize {
        self.batch * self.axes[0].output * self.axes[1].output
    }

    fn tiles(&self) -> usize {
        self.pixels().div_ceil(TILE) * self.filters.div_ceil(TILE)
    }
}

impl Kernel for Conv {
    fn name(&self) -> &'static str {
        PROGRAM.entry_point
    }

    fn output_shape(&self) -> Shape {
        [self.batch, self.filters, self.axes[0].output, self.axes[1].output].into()
    }

    /// With the channels innermost, so that the next convolution needs no copy.
    fn output_strides(&self) -> Vec<usize> {
        let row = self.axes[1].output * self.filters;
        vec![self.axes[0].output * row, 1, row, self.filters]
    }

    fn launch(&self, inputs: Vec<Tensor>, output: &Tensor) {
        let mut inputs = inputs.into_iter();
        let [input, weight] = [(); 2].map(|()| {
            let operand = inputs.next().expect("a convolution has two operands");
            in_rows(permute_nchw_to_nhwc(operand), self.name())
        });
        let bias = inputs.next();
        let bias_stride = bias.as_ref().map_or(0, |bias| bias.meta.strides()[0]);
        let sizes =
            [self.pixels(), self.filters, self.channels, bias_stride, bias.is_some().into()];
        let axes =
            self.axes.map(|it| [it.input, it.output, it.taps, it.stride, it.padding, it.dilation]);
        let strides = [&input, &weight].into_iter().flat_map(|it| broadcast_strides(it).take(3));
        let problem = sizes.into_iter().chain(axes.into_iter().flatten()).chain(strides);
        Launch {
            program: &PROGRAM,
            dtype: input.dtype,
            parameters: vec![("TILE", TILE), ("STAGES", STAGES)],
            blocks: self.tiles(),
            threads: 256,
            // Both operands of each stage, and room to align them.
            shared_bytes: STAGES * 2 * TILE * STEP_CHANNELS * input.dtype.size() + 1024,
            maps: Vec::new(),
            buffers: &[&input, &weight, bias.as_ref().unwrap_or(&input), output],
            problem: problem.map(|it| it as u64).collect(),
        }
        .run();
    }
}
