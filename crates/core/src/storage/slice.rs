//! Some rows or columns of a weight, as a weight of their own. Packed values stay packed and are
//! not rounded again, and the bytes are fetched from the whole weight on each read.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::codec::{Codec, Source};
use super::{Form, HostWeight};

pub(super) struct Slice {
    pub whole: Arc<HostWeight>,
    sections: Vec<Section>,
    /// Bytes that the whole weight does not have, with their offset: a lossless slice's escapes.
    tail: Option<(usize, Bytes)>,
}

/// Equally spaced runs of the whole weight's bytes. All is counted in half bytes, as that is the
/// size of the smallest codes.
#[derive(Clone, Copy)]
struct Section {
    from: usize,
    from_pitch: usize,
    to: usize,
    to_pitch: usize,
    len: usize,
    count: usize,
}

/// A block of a row-major matrix that is `width` wide.
struct Block {
    rows: Range<usize>,
    columns: Range<usize>,
    width: usize,
}

impl Block {
    /// For a matrix at the byte `from` with no padding. The block goes to the byte `to`.
    fn section(&self, bits: usize, from: usize, to: usize) -> Section {
        let (Self { rows, columns, width }, size) = (self, bits / 4);
        let (len, count) = match columns.len() == *width {
            true => (rows.len() * width * size, 1),
            false => (columns.len() * size, rows.len()),
        };
        let from = 2 * from + (rows.start * width + columns.start) * size;
        Section { from, from_pitch: width * size, to: 2 * to, to_pitch: len, len, count }
    }

    /// From its first element to its last, as the matrix counts them.
    fn span(&self) -> Range<usize> {
        let Self { rows, columns, width } = self;
        rows.start * width + columns.start..(rows.end - 1) * width + columns.end
    }

    /// Where an element of the matrix lies in the block.
    fn place_of(&self, element: usize) -> Option<usize> {
        let (Self { rows, columns, width }, row) = (self, element / self.width);
        (rows.contains(&row) && columns.contains(&(element % width)))
            .then(|| (row - rows.start) * columns.len() + element % width - columns.start)
    }
}

impl Slice {
    /// `axis` is the first, or the second of a matrix. `range` is not empty, and starts at a
    /// multiple of [`Form::granule`].
    pub fn new(
        whole: &Arc<HostWeight>,
        axis: usize,
        range: Range<usize>,
    ) -> io::Result<(Form, Self)> {
        let (stored, mut form) = (whole.form(), whole.form().narrowed(axis, range.len()));
        assert!(!stored.is_quantized() && range.start.is_multiple_of(stored.granule(axis)));
        let height = stored.layout.shape[0];
        let width = stored.layout.shape.num_elements() / height;
        let block = match axis {
            0 => Block { rows: range.clone(), columns: 0..width, width },
            _ => Block { rows: 0..height, columns: range.clone(), width },
        };

        let (mut sections, mut tail) = (Vec::new(), None);
        match (stored.codec(), form.codec()) {
            (Some(Codec::Cast(from)), Some(Codec::Cast(to))) => {
                sections.push(block.section(from.code.bits(), 0, 0));
                sections.extend(from.grid.zip(to.grid).map(|(grid, own)| {
                    let row = block.rows.start / grid.block_height;
                    let column = block.columns.start / grid.block_width;
                    let (rows, columns) = (row..row + own.rows(), column..column + own.columns());
                    let scales = Block { rows, columns, width: grid.columns() };
                    scales.section(32, from.scales_at(), to.scales_at())
                }));
            }
            (Some(Codec::Lossless(from)), Some(Codec::Lossless(mut to))) => {
                sections.push(block.section(8, 0, 0));
                sections.push(block.section(4, from.codes_at(), to.codes_at()));
                let escapes = from.read_escapes(&**whole, block.span())?.into_iter();
                let own = escapes.filter_map(|(at, value)| Some((block.place_of(at)?, value)));
                let (start, bytes) = to.set_escapes(&Vec::from_iter(own));
                tail = Some((start, bytes.into()));
                form = Form::packed(form.layout, Codec::Lossless(to));
            }
            (Some(Codec::Blocks(kind)), _) => {
                let columns = kind.bytes_of(block.columns.start)..kind.bytes_of(block.columns.end);
                let bytes = Block { columns, width: kind.bytes_of(width), ..block };
                sections.push(bytes.section(8, 0, 0));
            }
            _ if axis == 0 => {
                let padded = stored.byte_len() / height;
                let bytes = Block { rows: range, columns: 0..padded, width: padded };
                sections.push(bytes.section(8, 0, 0));
            }
            _ => {
                let size = stored.layout.dtype.size();
                let block = Block { width: stored.layout.pitch / size, ..block };
                let section = block.section(8 * size, 0, 0);
                let to_pitch = if section.count > 1 { 2 * form.layout.pitch } else { section.len };
                sections.push(Section { to_pitch, ..section });
            }
        }
        Ok((form, Self { whole: whole.clone(), sections, tail }))
    }

    /// Like [`HostWeight::read_into`].
    pub fn read_into(&self, start: usize, into: &mut [u8]) -> io::Result<()> {
        let wanted = 2 * start..2 * (start + into.len());
        for &Section { from, from_pitch, to, to_pitch, len, count } in &self.sections {
            let first = wanted.start.saturating_sub(to) / to_pitch;
            for run in first..count.min(wanted.end.saturating_sub(to).div_ceil(to_pitch)) {
                let at = to + run * to_pitch;
                let own = at.max(wanted.start)..wanted.end.min(at + len);
                if !own.is_empty() {
                    let from = from + run * from_pitch + own.start - at;
                    self.read_run(from, own.start - wanted.start, own.len(), into)?;
                }
            }
        }
        if let Some((at, tail)) = &self.tail {
            let own = start.max(*at)..(start + into.len()).min(at + tail.len());
            if !own.is_empty() {
                into[own.start - start..own.end - start]
                    .copy_from_slice(&tail[own.start - at..own.end - at]);
            }
        }
        Ok(())
    }

    /// Its bytes as pieces of `stored`, the whole weight's, each with its offset. Returns `None`
    /// unless a few plain copies would move it.
    pub fn chunks(&self, stored: &Bytes) -> Option<Vec<(usize, Bytes)>> {
        let chunk = |&Section { from, to, len, count, .. }: &Section| {
            (count == 1 && (from | to | len) % 2 == 0)
                .then(|| (to / 2, stored.slice(from / 2..(from + len) / 2)))
        };
        self.sections.iter().map(chunk).chain(self.tail.clone().map(Some)).collect()
    }

    /// Counts in half bytes, of which the lower comes first. Writing a lower one clears the upper.
    fn read_run(&self, from: usize, to: usize, len: usize, into: &mut [u8]) -> io::Result<()> {
        if (from | to | len).is_multiple_of(2) {
            return self.whole.read_into(from / 2, &mut into[to / 2..(to + len) / 2]);
        }
        let bytes = self.whole.fetch(from / 2..(from + len).div_ceil(2))?;
        for (source, target) in (from % 2..).zip(to..to + len) {
            let half = bytes[source / 2] >> (source % 2 * 4) & 15;
            into[target / 2] = if target % 2 == 0 { half } else { into[target / 2] | half << 4 };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    use super::*;
    use crate::storage::codec::{Code, Grid, Target};
    use crate::storage::convert::test_values::bytes_of;
    use crate::storage::{Host, WeightStore};
    use crate::tensor::{DType, Padding, Shape, Strided};
    use crate::{MemorySize, OffloadConfig};

    /// With a rare value far below the others, which lossless packing must escape.
    fn value(index: usize) -> f32 {
        (index as f32).sin() * if index.is_multiple_of(97) { 1e-9 } else { 1.0 }
    }

    proptest! {
        #[test]
        fn a_slice_read_in_pieces_or_chunks_has_the_whole_weights_values(
            shape in prop_oneof![vec(1..150usize, 2), vec(1..30usize, 3)],
            (format, blocks) in (0..5, [(); 2].map(|()| select(&[1, 3, 4, usize::MAX]))),
            padding in select(&[Padding::None, Padding::Pitched(64)]),
            host_budget in select(&[0, 1 << 24]),
            (by_columns, ends) in any::<(bool, [Index; 2])>(),
            piece in (6..14usize).prop_map(|power| 1 << power),
        ) {
            let (folder, shape) = (tempfile::tempdir().unwrap(), Shape::from(shape));
            let config = OffloadConfig::new().with_host_budget(MemorySize::bytes(host_budget));
            let host = Host::new(&config.with_spill_folder(folder.path()), Default::default()).unwrap();
            let mut store = WeightStore::new(host, padding, 0);
            let bytes = bytes_of(&Vec::from_iter((0..shape.num_elements()).map(value)), DType::BF16);
            let plain = store.store("w", shape.clone(), DType::BF16, &bytes).unwrap();
            let grid = Some(Grid::new(&shape, blocks[0], blocks[1]));
            let target = match format {
                0 => None,
                1 => Some(Target::Lossless),
                2 => Some(Target::Cast(Code::E4M3, None)),
                3 => Some(Target::Cast(Code::E4M3, grid)),
                _ => Some(Target::Cast(Code::Int { bits: 4, minimum: -8 }, grid)),
            };
            let packed = target.and_then(|it| store.pack("w", &plain, it).unwrap());
            let whole = Arc::new(packed.unwrap_or(plain));

            let axis = usize::from(by_columns && shape.len() == 2);
            let [first, last] = ends.map(|it| it.index(shape[axis]));
            let granule = whole.form().granule(axis);
            let range = first.min(last) / granule * granule..first.max(last) + 1;
            let mut expected = Strided::dense(&shape);
            expected.slice(axis, range.clone(), 1);
            let expected = expected.gather(&whole.to_data().unwrap().bytes, 2);

            let slice = whole.slice(axis, range.clone()).unwrap();
            let (form, bound) = (slice.form(), whole.form().narrowed(axis, range.len()));
            prop_assert!(form.byte_len() <= bound.byte_len());
            let mut read = vec![0xff; form.byte_len()];
            for (index, into) in read.chunks_mut(piece).enumerate() {
                slice.read_into(index * piece, into).unwrap();
            }
            prop_assert!(*form.to_data(read.into()).bytes == *expected);
            if let Some((_, chunks)) = slice.in_memory() {
                let mut copied = vec![0xff; form.byte_len()];
                chunks.iter().for_each(|(at, it)| copied[*at..][..it.len()].copy_from_slice(it));
                prop_assert!(*form.to_data(copied.into()).bytes == *expected);
            }
        }
    }
}
