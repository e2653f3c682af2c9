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
        let (mut inputs, tile) = (inputs.into_iter(), self.tile);
        let [input, weight] = [(); 2].map(|()| inputs.next().expect("a product has two operands"));
        let bias = inputs.next();
        let by_columns = Some(transposed(&weight)).filter(has_aligned_rows);
        let is_row_major = by_columns.is_none();
        let weight = by_columns.unwrap_or_else(|| as_matrix(weight, self.name()));
        let [input, output] = [input, output.clone()].map(|it| as_matrix(it, self.name()));

        let ([rows, depth], [_, columns]) = (input.meta.shape().dims(), output.meta.shape().dims());
        let bias_stride = bias.as_ref().map_or(0, |bias| bias.meta.strides()[0]);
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
            ],
            blocks: tile.count(rows, columns).min(self.multiprocessors),
            // A warpgroup for each 64 rows, and one that copies.
            threads: 128 * (tile.rows / 64 + 1),
            shared_bytes: box_rows * BOX_ROW_BYTES + SHARED_OVERHEAD,
            maps: vec![
                tensor_map(&input, tile.rows),
                tensor_map(&weight, WEIGHT_BOX),
                tensor_map(&output, OUTPUT_BOX),
            ],
            buffers: &[bias.as_ref().unwrap_or(&input)],
            problem: [rows, columns, depth, bias_stride].map(|it| it as u64).into(),
        }
        .run();
    }
}
