//! Many rows times a weight: chooses between `linear_wgmma.cu` and `linear_mma.cu`, and a tile.

use burn_offload_core::tensor::{DType, Shape};

use super::launch::Defines;
use super::{Buffer, Described, Output, Tensor, linear_mma, linear_wgmma};
use crate::op::{are_floats, fits_an_int};
use crate::{Card, Spec};

/// The part of the output that a block takes. A kernel sums in the same order with each of its
/// tiles, so the choice changes no number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tile {
    pub rows: usize,
    pub columns: usize,
    /// The rows and columns that each warp takes.
    pub warp: [usize; 2],
    /// What a stage holds of each row of the input and each column of the weight.
    pub step_bytes: usize,
    pub stages: usize,
    /// The time that a multiprocessor takes over it, in hundredths of the largest tile's.
    pub cost: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Linear {
    pub output: Shape,
    tile: Tile,
    pub uses_wgmma: bool,
    multiprocessors: usize,
}

/// What the kernel does to a matmul's result before it adds the bias and rounds.
pub(super) enum Epilogue<'a, B> {
    None,
    Scale(f64),
    /// Adds the matmul of these two.
    Add([&'a Tensor<B>; 2]),
}

/// One launch of either kernel. All but the weights are matrices with aligned rows.
pub(super) struct Matmul<'a, B> {
    pub tile: Tile,
    pub input: Tensor<B>,
    pub weight: &'a Tensor<B>,
    pub second: Option<(Tensor<B>, &'a Tensor<B>)>,
    pub scale: Option<f64>,
    pub bias: Option<Tensor<B>>,
    pub output: Tensor<B>,
}

impl Tile {
    pub fn count(self, rows: usize, columns: usize) -> usize {
        rows.div_ceil(self.rows) * columns.div_ceil(self.columns)
    }

    pub fn threads(self) -> usize {
        32 * self.rows / self.warp[0] * self.columns / self.warp[1]
    }
}

impl<B> Matmul<'_, B> {
    /// The macros that both kernels have.
    pub fn defines(&self) -> Defines {
        vec![
            ("TILE_ROWS", self.tile.rows),
            ("TILE_COLUMNS", self.tile.columns),
            ("STAGES", self.tile.stages),
            ("HAS_BIAS", self.bias.is_some().into()),
            ("IS_SCALED", self.scale.is_some().into()),
            ("HAS_SECOND", self.second.is_some().into()),
        ]
    }
}

impl Linear {
    pub fn new(card: Card, input: &Spec, weight: &Spec, bias: Option<&Spec>) -> Option<Self> {
        let mut output = input.shape.clone();
        let (batch, &[k, columns]) = weight.shape.split_last_chunk()?;
        let rows = output.num_elements().checked_div(k)?;
        let is_covered = are_floats([input, weight].into_iter().chain(bias))
            && output.len() >= weight.shape.len()
            && output.last() == Some(&k)
            && batch.iter().all(|&len| len == 1)
            && bias.is_none_or(|bias| *bias.shape == [columns])
            && fits_an_int(rows)
            // CubeCL does not pad rows of one element.
            && k.min(columns) > 1;
        is_covered.then_some(())?;

        *output.last_mut()? = columns;
        let (uses_wgmma, multiprocessors) =
            (card.has_wgmma && input.dtype != DType::F32, card.multiprocessors);
        let time = |tile: &Tile| tile.count(rows, columns).div_ceil(multiprocessors) * tile.cost;
        // With few rows the time goes to reading the weight, and small tiles spread that best.
        let tiles = tiles(uses_wgmma).into_iter().filter(|tile| rows > 64 || tile.rows == 64);
        Some(Self { output, tile: tiles.min_by_key(time)?, uses_wgmma, multiprocessors })
    }

    /// Whether a packed weight is better decoded in the kernel than expanded before it.
    pub fn reads_packed(&self) -> bool {
        let rows: usize = self.output.iter().rev().skip(1).product();
        !self.uses_wgmma && rows <= linear_mma::MAX_DECODING_ROWS
    }

    pub fn in_each_tile_size(&self) -> [Self; 3] {
        tiles(self.uses_wgmma).map(|tile| Self { tile, ..self.clone() })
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
        [input, weight]: [&Tensor<B>; 2],
        bias: Option<Tensor<B>>,
        epilogue: Epilogue<B>,
        output: &Tensor<B>,
    ) {
        let (scale, second) = match epilogue {
            Epilogue::None => (None, None),
            Epilogue::Scale(scale) => (Some(scale), None),
            Epilogue::Add([input, weight]) => (None, Some((input.as_matrix(self.name()), weight))),
        };
        let [input, output] = [input, output].map(|it| it.as_matrix(self.name()));
        let matmul = Matmul { tile: self.tile, input, weight, second, scale, bias, output };
        match self.uses_wgmma {
            true => linear_wgmma::launch(matmul, self.multiprocessors),
            false => linear_mma::launch(matmul),
        }
    }
}

impl Described for Linear {
    fn name(&self) -> &'static str {
        if self.uses_wgmma { linear_wgmma::NAME } else { linear_mma::NAME }
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        vec![Output::padded(self.output.clone(), dtype)]
    }
}

fn tiles(uses_wgmma: bool) -> [Tile; 3] {
    if uses_wgmma { linear_wgmma::TILES } else { linear_mma::TILES }
}
