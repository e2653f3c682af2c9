//! A tensor's elements in a file.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use super::convert::convert;
use super::file::SECTOR;
use super::read_mode::{Mode, ModeChooser};
use super::region::Region;
use super::{Pages, mxfp4};
use crate::tensor::{DType, Layout};

/// What all reads of one `Offload`'s files share.
#[derive(Default)]
pub struct Reads {
    chooser: Mutex<ModeChooser>,
    bytes: AtomicU64,
    direct_bytes: AtomicU64,
    /// Buffers for bytes that cannot be read straight to their place.
    scratch: Mutex<Vec<Pages>>,
    piece_bytes: usize,
}

impl Reads {
    pub fn in_pieces_of(piece_bytes: usize) -> Arc<Self> {
        Arc::new(Self { piece_bytes, ..Self::default() })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// The part that was read past the page cache.
    pub fn direct_bytes(&self) -> u64 {
        self.direct_bytes.load(Relaxed)
    }

    pub fn piece_bytes(&self) -> usize {
        self.piece_bytes
    }

    fn with_scratch(&self, work: impl FnOnce(&mut [u8]) -> io::Result<()>) -> io::Result<()> {
        let spare = self.scratch.lock().pop();
        let mut scratch =
            spare.map_or_else(|| Pages::new(self.piece_bytes + 2 * SECTOR, None), Ok)?;
        let outcome = work(&mut scratch);
        self.scratch.lock().push(scratch);
        outcome
    }
}

pub(super) struct Extent {
    name: Arc<str>,
    pub region: Region,
    /// Present if `region` has only the codes of MXFP4 blocks.
    pub exponents: Option<Region>,
    pub dtype: DType,
    reads: Arc<Reads>,
    elements_read: AtomicU64,
}

impl Extent {
    pub fn new(name: Arc<str>, region: Region, dtype: DType, reads: Arc<Reads>) -> Self {
        Self { name, region, exponents: None, dtype, reads, elements_read: 0.into() }
    }

    /// The same bytes, to be read without conversion.
    pub fn as_bytes(&self) -> Self {
        Self::new(self.name.clone(), self.region.clone(), DType::U8, self.reads.clone())
    }

    /// Fills `into` with the part of `layout`'s padded bytes that begins at `start`.
    pub fn read(&self, layout: &Layout, start: usize, into: &mut [u8]) -> io::Result<()> {
        let elements = layout.element_at(start)..layout.element_at(start + into.len());
        let step = self.reads.piece_bytes / self.dtype.size();
        for first in elements.clone().step_by(step) {
            let count = step.min(elements.end - first);
            let into = &mut into[layout.offset_of(first) - start..];
            self.read_elements(layout, first, count, into).map_err(|error| {
                let file = self.region.file();
                let place = if file.is_spill() { "the spill file in " } else { "" };
                let (name, path) = (&self.name, file.path.display());
                io::Error::new(
                    error.kind(),
                    format!("could not read `{name}` from {place}{path}: {error}"),
                )
            })?;
        }
        Ok(())
    }

    /// Whether reading all of it would take no buffer. Only later reads may bypass the page cache.
    pub fn needs_no_buffer(&self, layout: &Layout) -> bool {
        self.is_laid_out_as(layout) && self.elements_read.load(Relaxed) == 0
    }

    fn is_laid_out_as(&self, layout: &Layout) -> bool {
        self.dtype == layout.dtype && !layout.is_padded()
    }

    fn read_elements(
        &self,
        layout: &Layout,
        first: usize,
        count: usize,
        into: &mut [u8],
    ) -> io::Result<()> {
        let Self { region, reads, .. } = self;
        let (offset, len) = ((first * self.dtype.size()) as u64, count * self.dtype.size());
        let read_before = self.elements_read.fetch_add(count as u64, Relaxed);
        // A read of rows that lie apart is not timed, as direct I/O would need a request for each
        // row.
        let is_timed = read_before >= layout.shape.num_elements() as u64
            && region.offset().is_some()
            && self.exponents.is_none()
            && region.file().allows_direct();
        let mode = if is_timed { reads.chooser.lock().mode() } else { Mode::Cached };

        let start = Instant::now();
        let note_time = || {
            reads.bytes.fetch_add(len as u64, Relaxed);
            reads
                .direct_bytes
                .fetch_add(if mode == Mode::Direct { len as u64 } else { 0 }, Relaxed);
            if is_timed {
                reads.chooser.lock().record(mode, len as u64, start.elapsed());
            }
        };
        let read = |into: &mut [u8]| match &self.exponents {
            Some(exponents) => mxfp4::read([region, exponents], offset, into),
            None => region.read(offset, into),
        };
        if mode == Mode::Cached && self.is_laid_out_as(layout) {
            return read(&mut into[..len]).inspect(|()| note_time());
        }
        reads.with_scratch(|scratch| {
            let bytes = match region.offset().filter(|_| mode == Mode::Direct) {
                Some(start) => region.file().read_direct(start + offset, len, scratch)?,
                None => read(&mut scratch[..len]).map(|()| &scratch[..len])?,
            };
            note_time();
            self.lay_out(bytes, layout, first, into);
            Ok(())
        })
    }

    /// Converts elements from `first` on, and puts each row in its place.
    fn lay_out(&self, mut bytes: &[u8], layout: &Layout, first: usize, into: &mut [u8]) {
        let width = if layout.is_padded() { layout.width() } else { usize::MAX };
        let mut element = first;
        while !bytes.is_empty() {
            let count = (bytes.len() / self.dtype.size()).min(width - element % width);
            let (run, rest) = bytes.split_at(count * self.dtype.size());
            let into = &mut into[layout.offset_of(element) - layout.offset_of(first)..];
            convert(run, self.dtype, &mut into[..count * layout.dtype.size()], layout.dtype);
            (bytes, element) = (rest, element + count);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::storage::convert::test_values::{bytes_of, values_of};
    use crate::storage::file::SourceFile;
    use crate::tensor::Padding;

    proptest! {
        #[test]
        fn pieces_of_any_size_make_up_the_converted_and_padded_tensor(
            shape in [1..40usize, 1..200usize],
            [from, to] in [(); 2].map(|()| select(&[DType::F32, DType::BF16, DType::F16])),
            padding in select(&[Padding::None, Padding::Pitched(512)]),
            piece in (6..14usize).prop_map(|power| 1 << power),
            offset in 0..9u64,
        ) {
            let values = Vec::from_iter((0..shape[0] * shape[1]).map(|index| (index as f32).sin()));
            let stored = bytes_of(&values, from);
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&[&vec![0; offset as usize][..], &stored].concat()).unwrap();
            let file = Arc::new(SourceFile::private(file, "".as_ref()));
            let region = Region::new(file, offset, stored.len() as u64);
            let extent = Extent::new("".into(), region, from, Reads::in_pieces_of(piece));

            let layout = Layout::new(shape.into(), to, padding);
            let mut padded = vec![0; layout.padded_bytes()];
            for (index, into) in padded.chunks_mut(piece).enumerate() {
                extent.read(&layout, index * piece, into).unwrap();
            }
            let rows: Vec<_> = padded.chunks(layout.pitch).map(|row| &row[..layout.row_bytes()]).collect();
            prop_assert!(rows.concat() == bytes_of(&values_of(&stored, from), to));
        }
    }
}
