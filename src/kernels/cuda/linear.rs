//! Launches `linear_wgmma.cu`.

use std::sync::LazyLock;

use burn_backend::{Shape, TensorMetadata};

use super::launch::{COMMON, HOPPER, Launch, Program, SHARED_OVERHEAD};
use super::operand::{as_matrix, has_aligned_rows, tensor_map, transposed};
use super::{Card, Kernel, Tensor, are_halves, is_in_range};

static PROGRAM: LazyLock<Program> = LazyLock::new(|| {
    Program::new("linear_wgmma", &[COMMON, HOPPER, include_str!("linear_wgmma.cu")])
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tile {
    rows: usize,
    columns: usize,
    stages: usize,
    /// The time that a multiprocessor takes over it, in hundredths of the largest tile's.
    cost: usize,
}

/// Every tile sums in the same order, so the choice changes no number.
pub(super) const TILES: [Tile; 3] = [
    Tile { rows: 128, columns: 256, stages: 4, cost: 100 },
    Tile { rows: 128, columns: 128, stages: 6, cost: 58 },
    Tile { rows: 64, columns: 64, stages: 12, cost: 33 },
];
/// The heights of the boxes that the weight is read in and the output is written in.
const WEIGHT_BOX: usize = 64;
const OUTPUT_BOX: usize = 16;
const BOX_ROW_BYTES: usize = 128;

#[derive(Debug)]
pub(super) struct Linear {
    output: Shape,
    pub tile: Tile,
    pub multiprocessors: usize,
}

impl Linear {
    pub fn covering<T: TensorMetadata>(
        card: Card,
        [input, weight]: [&T; 2],
        bias: Option<&T>,
    ) -> Option<Self> {
        let (mut output, weight_shape) = (input.shape(), weight.shape());
        let (batch, &[depth, columns]) = weight_shape.split_last_chunk()?;
        let rows = output.num_elements().checked_div(depth)?;
        let is_covered = card.has_wgmma
            && are_halves([input, weight].into_iter().chain(bias))
            && output.len() >= weight_shape.len()
            && output.last() == Some(&depth)
            && batch.iter().all(|&len| len == 1)
            && bias.is_none_or(|bias| bias.shape()[..] == [columns])
            && is_in_range(rows)
            // CubeCL does not pad rows of one element.
            && depth.min(columns) > 1;
        is_covered.then_some(())?;

        *output.last_mut()? = columns;
        let time =
            |tile: &Tile| tile.count(rows, columns).div_ceil(card.multiprocessors) * tile.cost;
        // With few rows the weight's bytes are the work, and small tiles spread those best.
        let tiles = TILES.into_iter().filter(|tile| rows > 64 || tile.rows == 64);
        Some(Self { output, tile: tiles.min_by_key(time)?, multiprocessors: card.multiprocessors })
    }
}

impl Tile {
    fn count(self, rows: usize, columns: usize) -> usize {
        rows.div_ceil(self.rows) * columns.div_ceil(self.columns)
    }
}

impl Kernel for Linear {
    fn name(&self) -> &'static str {
        PROGRAM.entry_point
    }

    fn output_shape(&self) -> Shape {
        self.output.clone()
    }

    fn launch(&self, inputs: Vec<Tensor>, output: &Tensor) {
        let mut inputs = inputs.into_iter();
        let operands = [(); 2].map(|()| inputs.next().expect("a product has two operands"));
        self.run(operands, inputs.next(), Extra::None, output);
    }
}

/// What the kernel can do to a product before it adds the bias and rounds.
pub(super) enum Extra {
    None,
    Scale(f64),
    /// Adds the product of these two.
    Second(Box<[Tensor; 2]>),
}

impl Linear {
    pub fn run(&self, operands: [Tensor; 2], bias: Option<Tensor>, extra: Extra, output: &Tensor) {
        let (tile, matrix) = (self.tile, |tensor| as_matrix(tensor, self.name()));
        let is_row_major = !has_aligned_rows(&transposed(&operands[1]));
        let laid_out = |[input, weight]: [Tensor; 2]| {
            [input, if is_row_major { weight } else { transposed(&weight) }].map(matrix)
        };
        let ([input, weight], output) = (laid_out(operands), matrix(output.clone()));
        let (scale, second) = match extra {
            Extra::None => (None, None),
            Extra::Scale(scale) => (Some(scale), None),
            Extra::Second(operands) => (None, Some(laid_out(*operands))),
        };
        let maps_of =
            |input, weight| [tensor_map(input, tile.rows), tensor_map(weight, WEIGHT_BOX)];
        let mut maps = Vec::from(maps_of(&input, &weight));
        maps.push(tensor_map(&output, OUTPUT_BOX));
        maps.extend(second.iter().flat_map(|[input, weight]| maps_of(input, weight)));

        let ([rows, depth], [_, columns]) = (input.meta.shape().dims(), output.meta.shape().dims());
        let bias_stride = bias.as_ref().map_or(0, |bias| bias.meta.strides()[0]);
        let second_depth = second.as_ref().map_or(0, |[input, _]| input.meta.shape()[1]);
        let sizes = [rows, columns, depth, bias_stride, second_depth].map(|it| it as u64);
        let box_rows = tile.stages * (tile.rows + tile.columns) + 2 * tile.rows;
        Launch {
            program: &PROGRAM,
            dtype: input.dtype,
            parameters: vec![
                ("TILE_ROWS", tile.rows),
                ("TILE_COLUMNS", tile.columns),
                ("STAGES", tile.stages),
                ("HAS_BIAS", bias.is_some().into()),
                ("IS_ROW_MAJOR", is_row_major.into()),
                ("IS_SCALED", scale.is_some().into()),
                ("HAS_SECOND", second.is_some().into()),
            ],
            blocks: tile.count(rows, columns).min(self.multiprocessors),
            // A warpgroup for each 64 rows, and one that copies.
            threads: 128 * (tile.rows / 64 + 1),
            shared_bytes: box_rows * BOX_ROW_BYTES + SHARED_OVERHEAD,
            maps,
            buffers: &[bias.as_ref().unwrap_or(&input)],
            problem: [&sizes[..], &[scale.unwrap_or(1.0).to_bits()]].concat(),
        }
        .run();
    }
}
