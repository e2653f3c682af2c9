//! Which scale belongs to which value.

use std::ops::Range;

use crate::tensor::Shape;

/// A tensor seen as a matrix of its first axis by all the others, cut into blocks. Each block has
/// one scale, and the scales lie in row-major order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub height: usize,
    pub width: usize,
    pub block_height: usize,
    pub block_width: usize,
}

impl Grid {
    /// Blocks are clipped to the matrix.
    pub fn new(shape: &Shape, block_height: usize, block_width: usize) -> Self {
        let height = shape.first().copied().unwrap_or(1);
        let width = shape.num_elements() / height;
        let (block_height, block_width) = (block_height.min(height), block_width.min(width));
        Self { height, width, block_height, block_width }
    }

    pub fn whole(shape: &Shape) -> Self {
        Self::new(shape, usize::MAX, usize::MAX)
    }

    /// The grid for which a checkpoint's scales have the shape `counts`.
    pub fn implied_by(shape: &Shape, counts: &[usize]) -> Option<Self> {
        /// The only blocks that checkpoints let overhang a matrix.
        const DEFAULT_BLOCK: usize = 128;
        let (rows, columns) = match counts {
            [rows, columns] => (*rows, *columns),
            [] => (1, 1),
            [rows, rest @ ..] => {
                let is_per_row = *rows == 1 || shape.first() == Some(rows);
                (is_per_row && rest.iter().all(|&count| count == 1)).then_some((*rows, 1))?
            }
        };
        let default = Self::new(shape, DEFAULT_BLOCK, DEFAULT_BLOCK);
        if (default.rows(), default.columns()) == (rows, columns) {
            return Some(default);
        }
        (default.height.is_multiple_of(rows) && default.width.is_multiple_of(columns))
            .then(|| Self::new(shape, default.height / rows, default.width / columns))
    }

    /// The grid in one of `blocks` for which scales have the shape `counts`.
    pub fn declared(shape: &Shape, counts: &[usize], blocks: &[[usize; 2]]) -> Option<Self> {
        let mut grids = blocks.iter().map(|&[height, width]| Self::new(shape, height, width));
        grids.find(|grid| counts == [grid.rows(), grid.columns()])
    }

    /// Whether scales of the shape `counts` are in blocks, but in none of `blocks`.
    pub fn contradicts(shape: &Shape, counts: &[usize], blocks: &[[usize; 2]]) -> bool {
        if blocks.is_empty() || shape.num_elements() == 0 {
            return false;
        }
        let needs_no_size =
            |it: Self| it.scale_count() == 1 || (it.block_height, it.columns()) == (1, 1);
        Self::declared(shape, counts, blocks).is_none()
            && !Self::implied_by(shape, counts).is_some_and(needs_no_size)
    }

    pub fn rows(self) -> usize {
        self.height.div_ceil(self.block_height)
    }

    pub fn columns(self) -> usize {
        self.width.div_ceil(self.block_width)
    }

    pub fn scale_count(self) -> usize {
        self.rows() * self.columns()
    }

    /// A range of scales that covers some elements.
    pub(super) fn scales_of(self, elements: &Range<usize>) -> Range<usize> {
        let (first, last) = (elements.start, elements.end - 1);
        let row_start = |element| element / self.width / self.block_height * self.columns();
        let scale = |element| row_start(element) + element % self.width / self.block_width;
        match first / self.width == last / self.width {
            true => scale(first)..scale(last) + 1,
            false => row_start(first)..row_start(last) + self.columns(),
        }
    }

    /// Cuts `elements` into runs, counted from its start, each with its scales: one for the
    /// whole run, or one for each element.
    pub(super) fn runs(
        self,
        elements: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let mut next = elements.start;
        std::iter::from_fn(move || {
            let (row, column) = (next / self.width, next % self.width);
            let left = (elements.end - next).min(self.width - column);
            let scale = row / self.block_height * self.columns() + column / self.block_width;
            let (len, scales) = match self.block_width {
                1 => (left, left),
                block => (left.min(block - column % block), 1),
            };
            let start = next - elements.start;
            next += len;
            (len > 0).then_some((start..start + len, scale..scale + scales))
        })
    }

    /// Changes `values`, which begin at element `first`, by their scales, which begin at
    /// `first_scale`.
    #[inline]
    pub(super) fn apply(
        self,
        (first, values): (usize, &mut [f32]),
        (first_scale, scales): (usize, &[f32]),
        change: impl Fn(f32, f32) -> f32,
    ) {
        for (run, own) in self.runs(first..first + values.len()) {
            let values = values[run].iter_mut();
            match &scales[own.start - first_scale..own.end - first_scale] {
                &[scale] => values.for_each(|value| *value = change(*value, scale)),
                each => values.zip(each).for_each(|(value, &it)| *value = change(*value, it)),
            }
        }
    }
}
