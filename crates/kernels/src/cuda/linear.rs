//! Launches `linear_wgmma.cu`.

use burn_offload_core::tensor::{DType, Shape};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{COMMON, HOPPER, Launch, Program, SHARED_OVERHEAD, element_type};
use super::{Buffer, Described, Output, Tensor};
use crate::op::{are_half_precision, fits_an_int};
use crate::{Card, Spec};

pub(super) static PROGRAM: Program =
    Program::new(Linear::NAME, &[COMMON, HOPPER, include_str!("linear_wgmma.cu")]);

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    rows: i64,
    columns: i64,
    k: i64,
    bias_stride: i64,
    second_k: i64,
    scale: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tile {
    rows: usize,
    columns: usize,
    stages: usize,
    /// The time that a multiprocessor takes over it, in hundredths of the largest tile's.
    cost: usize,
}

/// Every tile sums in the same order, so the choice changes no number.
pub(crate) const TILES: [Tile; 3] = [
    Tile { rows: 128, columns: 256, stages: 4, cost: 100 },
    Tile { rows: 128, columns: 128, stages: 6, cost: 58 },
    Tile { rows: 64, columns: 64, stages: 12, cost: 33 },
];
/// The heights of the boxes that the weight is read in and the output is written in.
const WEIGHT_BOX: usize = 64;
const OUTPUT_BOX: usize = 16;
const BOX_ROW_BYTES: usize = 128;

#[derive(Clone, Debug)]
pub(crate) struct Linear {
    pub output: Shape,
    pub tile: Tile,
    multiprocessors: usize,
}

/// What the kernel does to a matmul's result before it adds the bias and rounds.
pub(super) enum Epilogue<'a, B> {
    None,
    Scale(f64),
    /// Adds the matmul of these two.
    Add([&'a Tensor<B>; 2]),
}

impl Tile {
    fn count(self, rows: usize, columns: usize) -> usize {
        rows.div_ceil(self.rows) * columns.div_ceil(self.columns)
    }
}

impl Linear {
    pub(super) const NAME: &str = "linear_wgmma";

    pub fn new(card: Card, input: &Spec, weight: &Spec, bias: Option<&Spec>) -> Option<Self> {
        let mut output = input.shape.clone();
        let (batch, &[k, columns]) = weight.shape.split_last_chunk()?;
        let rows = output.num_elements().checked_div(k)?;
        let is_covered = are_half_precision([input, weight].into_iter().chain(bias))
            && output.len() >= weight.shape.len()
            && output.last() == Some(&k)
            && batch.iter().all(|&len| len == 1)
            && bias.is_none_or(|bias| *bias.shape == [columns])
            && fits_an_int(rows)
            // CubeCL does not pad rows of one element.
            && k.min(columns) > 1;
        is_covered.then_some(())?;

        *output.last_mut()? = columns;
        let time =
            |tile: &Tile| tile.count(rows, columns).div_ceil(card.multiprocessors) * tile.cost;
        // With few rows the time goes to reading the weight, and small tiles spread that best.
        let tiles = TILES.into_iter().filter(|tile| rows > 64 || tile.rows == 64);
        Some(Self { output, tile: tiles.min_by_key(time)?, multiprocessors: card.multiprocessors })
    }

    pub fn launch<B: Buffer>(
        &self,
        mut inputs: impl Iterator<Item = Tensor<B>>,
        output: &Tensor<B>,
    ) {
        let [input, weight] = [(); 2].map(|()| inputs.next().expect("a matmul has two operands"));
        self.run([&input, &weight], inputs.next(), Epilogue::None, output);
    }

    pub(super) fn run<B: Buffer>(
        &self,
        operands: [&Tensor<B>; 2],
        bias: Option<Tensor<B>>,
        epilogue: Epilogue<B>,
        output: &Tensor<B>,
    ) {
        let (tile, matrix) = (self.tile, |tensor: &Tensor<B>| tensor.as_matrix(Self::NAME));
        let is_row_major = !operands[1].transposed().has_aligned_rows();
        let laid_out = |[input, weight]: [&Tensor<B>; 2]| match is_row_major {
            true => [matrix(input), matrix(weight)],
            false => [matrix(input), matrix(&weight.transposed())],
        };
        let ([input, weight], output) = (laid_out(operands), matrix(output));
        let (scale, second) = match epilogue {
            Epilogue::None => (None, None),
            Epilogue::Scale(scale) => (Some(scale), None),
            Epilogue::Add(operands) => (None, Some(laid_out(operands))),
        };
        let mut maps = vec![input.map(tile.rows), weight.map(WEIGHT_BOX), output.map(OUTPUT_BOX)];
        if let Some([input, weight]) = &second {
            maps.extend([input.map(tile.rows), weight.map(WEIGHT_BOX)]);
        }

        let (rows, columns) = (input.shape[0], output.shape[1]);
        let box_rows = tile.stages * (tile.rows + tile.columns) + 2 * tile.rows;
        B::launch(Launch {
            program: &PROGRAM,
            defines: vec![
                ("TILE_ROWS", tile.rows),
                ("TILE_COLUMNS", tile.columns),
                ("STAGES", tile.stages),
                ("HAS_BIAS", bias.is_some().into()),
                ("IS_ROW_MAJOR", is_row_major.into()),
                ("IS_SCALED", scale.is_some().into()),
                ("HAS_SECOND", second.is_some().into()),
                element_type(input.dtype),
            ],
            blocks: tile.count(rows, columns).min(self.multiprocessors),
            // A warpgroup for each 64 rows, and one that copies.
            threads: 128 * (tile.rows / 64 + 1),
            shared_bytes: box_rows * BOX_ROW_BYTES + SHARED_OVERHEAD,
            maps,
            buffers: &[&bias.as_ref().unwrap_or(&input).buffer],
            problem: cast_slice(&[Problem {
                rows: rows as i64,
                columns: columns as i64,
                k: input.shape[1] as i64,
                bias_stride: bias.as_ref().map_or(0, |bias| bias.strides[0] as i64),
                second_k: second.as_ref().map_or(0, |[input, _]| input.shape[1] as i64),
                scale: scale.unwrap_or(1.0),
            }]),
        });
    }
}

impl Described for Linear {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        vec![Output::padded(self.output.clone(), dtype)]
    }
}
