//! An image that is held and worked on in tiles, each some whole rows.
//!
//! A layer finishes every tile before the next layer starts, and reads the neighbouring rows that
//! it needs. So there are no seams, and a layer's temporaries are only as large as a tile.

use std::collections::VecDeque;
use std::ops::Range;

use burn::prelude::*;

/// Takes and gives `[rows, width, channels]`.
type Layer<'a, B> = &'a dyn Fn(Tensor<B, 3>) -> Tensor<B, 3>;

#[derive(Clone, Debug)]
pub(super) struct Tiles<B: Backend> {
    /// From the top, each `[rows, width, channels]`, with its rows in the image.
    tiles: VecDeque<(Range<usize>, Tensor<B, 3>)>,
    /// Height, width and channels.
    dims: [usize; 3],
    /// About the most that a new tile may have.
    tile_values: usize,
}

impl<B: Backend> Tiles<B> {
    pub fn of(image: Tensor<B, 3>, tile_values: usize) -> Self {
        let dims = image.dims();
        Self { tiles: [(0..dims[0], image)].into(), dims, tile_values }
    }

    pub fn dims(&self) -> [usize; 3] {
        self.dims
    }

    pub fn tile_values(&self) -> usize {
        self.tile_values
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Tensor<B, 3>> {
        self.tiles.iter().map(|(_, tile)| tile.clone())
    }

    pub fn whole(mut self) -> Tensor<B, 3> {
        self.take_rows(0..self.dims[0])
    }

    /// Runs `layers` that each make `channels`, multiply both sides by `zoom`, and look at most
    /// `reach` rows of their input up and down. The input is dropped as it is used.
    pub fn map<const N: usize>(
        mut self,
        [channels, zoom, reach]: [usize; 3],
        layers: [Layer<B>; N],
    ) -> [Self; N] {
        let ([height, width, own_channels], tile_values) = (self.dims, self.tile_values);
        let dims = [zoom * height, zoom * width, channels];
        let mut outputs = layers.map(|_| Self { tiles: VecDeque::new(), dims, tile_values });
        // Going by the output gives every layer tiles of one size, which reuse each other's memory.
        let row_values = zoom * zoom * width * channels.max(own_channels / 2);
        let step = (tile_values / row_values).max(1);
        for top in (0..height).step_by(step) {
            let (bottom, above) = (height.min(top + step), top.min(reach));
            let input = self.take_rows(top - above..height.min(bottom + reach));
            for (layer, output) in layers.iter().zip(&mut outputs) {
                let tile = layer(input.clone()).narrow(0, zoom * above, zoom * (bottom - top));
                output.tiles.push_back((zoom * top..zoom * bottom, tile));
            }
        }
        outputs
    }

    pub fn add(self, mut other: Self) -> Self {
        let sum = |(rows, tile): (Range<usize>, _)| (rows.clone(), other.take_rows(rows) + tile);
        Self { tiles: self.tiles.into_iter().map(sum).collect(), ..self }
    }

    /// Also drops the tiles above these rows.
    fn take_rows(&mut self, wanted: Range<usize>) -> Tensor<B, 3> {
        self.tiles.retain(|(rows, _)| rows.end > wanted.start);
        let part = |(rows, tile): &(Range<usize>, Tensor<B, 3>)| {
            let (top, bottom) = (rows.start.max(wanted.start), rows.end.min(wanted.end));
            (top < bottom).then(|| tile.clone().narrow(0, top - rows.start, bottom - top))
        };
        let mut parts = Vec::from_iter(self.tiles.iter().map_while(part));
        if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, 0) }
    }
}
