//! How an op gets part of a weight.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::Registration;
use crate::device::Tensor;

/// A weight is cached in at most this many slices. Smaller slices are looked up on the host.
const MAX_SLICES: usize = 1024;
/// A slice of a matrix below this size is looked up too, as are a few rows of a table of positions.
const MIN_SLICE_OF_A_MATRIX: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// All of the weight comes to the device, or is there.
    Whole,
    /// Each slice is a weight of its own. The groups have `budget` bytes in all.
    Slices { budget: u64 },
    /// The rows are read on the host and uploaded like an activation.
    Lookup,
}

#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub bytes: u64,
    /// Whether its slices are large enough to be weights of their own.
    pub is_cacheable: bool,
    /// Whether it is alone in its group, but for vectors, and is no lookup table.
    pub is_divisible: bool,
    pub is_packed: bool,
}

impl<T: Tensor> Registration<T> {
    /// For an op on `rows` indices of the first axis. They could be cached in slices of
    /// `slice_length`, if that is given.
    pub fn route(&self, rows: usize, slice_length: Option<usize>) -> Route {
        let (form, layout) = (self.form(), &self.form().layout);
        let row_bytes = layout.data_bytes() / layout.shape[0];
        let is_cacheable = slice_length.is_some_and(|len| {
            len * MAX_SLICES >= layout.shape[0]
                && (layout.shape.len() > 2 || len * row_bytes >= MIN_SLICE_OF_A_MATRIX)
        });
        let wanted = Wanted {
            bytes: (rows * row_bytes) as u64,
            is_cacheable,
            is_divisible: self.is_divisible() && !self.is_table(),
            is_packed: form.codec().is_some(),
        };
        self.runtime().state.lock().route(self.group().id(), wanted)
    }

    /// Makes a weight of a range of the first axis, which starts at a multiple of the form's
    /// granule. It lasts as long as the result.
    pub fn slice(&self, range: Range<usize>) -> io::Result<Self> {
        Ok(self.add_slices(0, [range], false)?.remove(0))
    }

    /// Says whether a matrix should run in tiles even if the budget has room for its expansion.
    pub fn prefer_tiles(&self, prefers_tiles: bool) {
        if self.is_divisible() && self.form().layout.shape.len() == 2 {
            self.runtime().state.lock().prefer_tiles(self.group().id(), prefers_tiles);
        }
    }

    /// How long a matrix's tiles should be on `axis`. Returns `None` unless it needs any.
    pub fn tile_length(&self, axis: usize) -> Option<usize> {
        let (form, fit) = (self.form(), || self.runtime().state.lock().fit());
        (self.is_divisible() && self.is_in_oversized_group() && form.layout.shape.len() == 2)
            .then(|| fit().tile_length(form, axis, form.layout.dtype))
    }

    /// Cuts a matrix along `axis`. The last tile may be shorter.
    pub fn tiles(&self, axis: usize, length: usize) -> io::Result<Vec<Self>> {
        let end = self.form().layout.shape[axis];
        self.add_slices(axis, (0..end).step_by(length).map(|it| it..end.min(it + length)), true)
    }

    fn add_slices(
        &self,
        axis: usize,
        ranges: impl IntoIterator<Item = Range<usize>>,
        are_tiles: bool,
    ) -> io::Result<Vec<Self>> {
        let slice = |range: Range<usize>| {
            let name = format!("{}[{}{range:?}]", self.path(), ".., ".repeat(axis));
            Ok((name.into(), Arc::new(self.host().slice(axis, range)?)))
        };
        let slices: Vec<_> = ranges.into_iter().map(slice).collect::<io::Result<_>>()?;
        let groups = self.runtime().state.lock().add_slices(self.group().id(), &slices, are_tiles);
        Ok(groups.into_iter().map(|group| self.of_slice(group)).collect())
    }
}
