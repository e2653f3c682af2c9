//! Launches `conv_mma.cu`.

use burn_offload_core::tensor::DType;
use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{AMPERE, COMMON, Launch, Program, element_type};
use super::tensor::CHUNK;
use super::{Buffer, Described, Output, Tensor};
use crate::op::{are_half_precision, fits_an_int};
use crate::{ConvOp, Spec};

pub(super) static PROGRAM: Program =
    Program::new(Conv::NAME, &[COMMON, AMPERE, include_str!("conv_mma.cu")]);

const TILE_PIXELS: usize = 128;
/// A tile's filters are a multiple of the first, up to the second.
const MIN_TILE_FILTERS: usize = 32;
const MAX_TILE_FILTERS: usize = 128;
const STAGES: usize = 3;
/// How much of K a stage holds.
const STEP: usize = 64;
/// With fewer channels than this, much of the work could be on padding.
const MIN_CHANNELS: usize = 16;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    pixels: i64,
    filters: i64,
    channels: i64,
    bias_stride: i64,
    has_bias: i64,
    frames: Axis,
    down: Axis,
    across: Axis,
    input: Strides,
    weight: Strides,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Axis {
    input: i64,
    output: i64,
    taps: i64,
    stride: i64,
    padding: i64,
    dilation: i64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Strides {
    outer: i64,
    frame: i64,
    row: i64,
    column: i64,
}

#[derive(Clone, Debug)]
pub(crate) struct Conv {
    batch: usize,
    filters: usize,
    channels: usize,
    /// Down and across, with frames before those if it is 3D.
    axes: Vec<Axis>,
}

impl Conv {
    const NAME: &str = "conv_mma";

    pub fn new(op: &ConvOp) -> Option<Self> {
        let ConvOp { input, weight, bias, .. } = op;
        let (&[batch, channels, ..], &[filters, weight_channels, ..]) =
            (&*input.shape, &*weight.shape)
        else {
            return None;
        };
        let is_covered = are_half_precision([input, weight].into_iter().chain(bias))
            && op.groups == 1
            && matches!(op.stride.len(), 2 | 3)
            && [input, weight].iter().all(|it| it.shape.len() == 2 + op.stride.len())
            && channels == weight_channels
            && channels >= MIN_CHANNELS
            && bias.as_ref().is_none_or(|bias| *bias.shape == [filters]);
        is_covered.then_some(())?;

        let axis = |index: usize| {
            let (input, taps) = (input.shape[2 + index], weight.shape[2 + index]);
            let [stride, padding, dilation] =
                [&op.stride, &op.padding, &op.dilation].map(|it| it[index]);
            let padded = Some(input + 2 * padding).filter(|&it| fits_an_int(it))?;
            let output = padded.checked_sub(dilation * (taps - 1) + 1)?.checked_div(stride)? + 1;
            let [input, output, taps, stride, padding, dilation] =
                [input, output, taps, stride, padding, dilation].map(|it| it as i64);
            Some(Axis { input, output, taps, stride, padding, dilation })
        };
        let axes = (0..op.stride.len()).map(axis).collect::<Option<_>>()?;
        let conv = Self { batch, filters, channels, axes };
        let k = channels.next_multiple_of(CHUNK) * weight.shape[2..].iter().product::<usize>();
        (fits_an_int(k) && fits_an_int(conv.pixels()) && fits_an_int(conv.tiles())).then_some(conv)
    }

    pub fn launch<B: Buffer>(
        &self,
        mut inputs: impl Iterator<Item = Tensor<B>>,
        output: &Tensor<B>,
    ) {
        let (is_3d, mut axes) = (self.axes.len() == 3, self.axes.iter().rev().copied());
        let one = Axis { input: 1, output: 1, taps: 1, stride: 1, padding: 0, dilation: 1 };
        let [across, down, frames] = [(); 3].map(|()| axes.next().unwrap_or(one));
        let [input, weight] = [(); 2].map(|()| {
            let operand = inputs.next().expect("a convolution has two operands");
            match is_3d {
                true => operand.with_axes([0, 2, 3, 4, 1]).in_rows(Self::NAME),
                false => operand.with_axes([0, 2, 3, 1]).in_rows(Self::NAME),
            }
        });
        let bias = inputs.next();
        let strides = |tensor: &Tensor<B>| {
            let [outer, frame, row, column] = [0, 1, self.axes.len() - 1, self.axes.len()]
                .map(|axis| tensor.broadcast_stride(axis) as i64);
            Strides { outer, frame, row, column }
        };
        let own_defines = [
            ("TILE_PIXELS", TILE_PIXELS),
            ("TILE_FILTERS", self.tile_filters()),
            ("STAGES", STAGES),
            ("IS_3D", is_3d.into()),
        ];
        B::launch(Launch {
            program: &PROGRAM,
            defines: [&own_defines[..], &[element_type(input.dtype)]].concat(),
            blocks: self.tiles(),
            threads: 256,
            // Both operands of each stage, and room to align them.
            shared_bytes: STAGES * (TILE_PIXELS + self.tile_filters()) * STEP * input.dtype.size()
                + 1024,
            maps: Vec::new(),
            buffers: &[&input, &weight, bias.as_ref().unwrap_or(&input), output]
                .map(|it| &it.buffer),
            problem: cast_slice(&[Problem {
                pixels: self.pixels() as i64,
                filters: self.filters as i64,
                channels: self.channels as i64,
                bias_stride: bias.as_ref().map_or(0, |bias| bias.strides[0] as i64),
                has_bias: bias.is_some().into(),
                frames,
                down,
                across,
                input: strides(&input),
                weight: strides(&weight),
            }]),
        });
    }

    fn pixels(&self) -> usize {
        self.axes.iter().fold(self.batch, |it, axis| it.saturating_mul(axis.output as usize))
    }

    /// As few as give the fewest tiles, so that little work goes to filters past the last.
    fn tile_filters(&self) -> usize {
        let across = self.filters.div_ceil(MAX_TILE_FILTERS);
        self.filters.div_ceil(across).next_multiple_of(MIN_TILE_FILTERS)
    }

    fn tiles(&self) -> usize {
        self.pixels().div_ceil(TILE_PIXELS) * self.filters.div_ceil(MAX_TILE_FILTERS)
    }
}

impl Described for Conv {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        let lengths = Vec::from_iter(self.axes.iter().map(|it| it.output as usize));
        let shape = [&[self.batch, self.filters][..], &lengths].concat().into();
        // The channels are innermost, so that the next convolution needs no copy.
        let stride = |axis: usize| self.filters * lengths[axis..].iter().product::<usize>();
        let strides = [stride(0), 1].into_iter().chain((1..=lengths.len()).map(stride)).collect();
        vec![Output::New { spec: Spec { shape, dtype }, strides }]
    }
}
