//! A stored weight, in host memory or in a file.

use std::borrow::Cow;
use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::{io, thread};

use bytes::Bytes;
use rayon::prelude::*;

use super::codec::Source;
use super::extent::Extent;
use super::slice::Slice;
use super::{Form, Pages};
use crate::tensor::{Buffer, DType, HostTensor, Layout, Padding};

/// Two weights are compared this many bytes at a time.
const COMPARED_AT_ONCE: usize = 1 << 20;
/// A core reads this many bytes at a time.
const READ_AT_ONCE: usize = 2 << 20;
const THREADS_FOR_A_WEIGHT: usize = 6;
/// The least that one thread reads. It is a multiple of a huge page, so that no two threads fault
/// the same page in.
const MIN_SHARE: usize = 4 << 20;

/// Gives a weight's bytes exactly as the device will hold them, so that a plain copy moves it.
pub struct HostWeight {
    pub(super) form: Form,
    pub(super) backing: Backing,
    /// How many of its values were beyond the range of the type that they were cast to.
    pub saturated: u64,
}

pub(super) enum Backing {
    Memory(Arc<Pages>),
    /// One extent for each part of the form.
    File(Vec<Extent>),
    Slice(Slice),
}

/// The pages that a weight lies in, and its bytes there as a few chunks, each with its offset.
pub type InMemory = (Arc<Pages>, Vec<(usize, Bytes)>);

impl HostWeight {
    pub(super) fn new(form: Form, backing: Backing) -> Self {
        Self { form, backing, saturated: 0 }
    }

    pub fn form(&self) -> &Form {
        &self.form
    }

    pub fn layout(&self) -> &Layout {
        &self.form.layout
    }

    /// A range of its first axis, or of a matrix's second, that starts at a multiple of
    /// [`Form::granule`]. It must not be quantized.
    pub fn slice(self: &Arc<Self>, axis: usize, range: Range<usize>) -> io::Result<Self> {
        let (form, slice) = Slice::new(self, axis, range)?;
        Ok(Self::new(form, Backing::Slice(slice)))
    }

    /// Returns `None` if it is in a file, or is a slice.
    pub fn pages(&self) -> Option<&Arc<Pages>> {
        match &self.backing {
            Backing::Memory(pages) => Some(pages),
            Backing::File(_) | Backing::Slice(_) => None,
        }
    }

    /// Returns `None` if its bytes must be read or gathered first.
    pub fn in_memory(&self) -> Option<InMemory> {
        let Backing::Slice(slice) = &self.backing else {
            return self.pages().map(|pages| (pages.clone(), vec![(0, pages.share())]));
        };
        let pages = slice.whole.pages()?;
        Some((pages.clone(), slice.chunks(&pages.share())?))
    }

    pub fn is_in_file(&self) -> bool {
        self.extent().is_some()
    }

    /// Empty if it is in memory.
    pub(super) fn extents(&self) -> &[Extent] {
        match &self.backing {
            Backing::Memory(_) => &[],
            Backing::File(extents) => extents,
            Backing::Slice(slice) => slice.whole.extents(),
        }
    }

    /// Where the values are, if they are in a file.
    pub(super) fn extent(&self) -> Option<&Extent> {
        self.extents().first()
    }

    pub fn is_spilled(&self) -> bool {
        self.extent().is_some_and(|extent| extent.region.file().is_spill())
    }

    pub fn is_in_checkpoint(&self) -> bool {
        self.extent().is_some_and(|extent| !extent.region.file().is_spill())
    }

    /// Whether it is plain, and its values are known to be bf16 in all but perhaps their type.
    pub fn suits_lossless_packing(&self) -> bool {
        let source = self.extent().map_or(self.layout().dtype, |extent| extent.dtype);
        self.form.is_plain()
            && matches!((source, self.layout().dtype), (DType::BF16, DType::F32) | (_, DType::BF16))
    }

    /// Fills `into` with the stored bytes from `start` on. Both ends lie between elements.
    pub fn read_into(&self, start: usize, into: &mut [u8]) -> io::Result<()> {
        let extents = match &self.backing {
            Backing::Memory(pages) => {
                into.copy_from_slice(&pages[start..][..into.len()]);
                return Ok(());
            }
            Backing::Slice(slice) => return slice.read_into(start, into),
            Backing::File(extents) => extents,
        };
        for (part, extent) in self.form.parts.iter().zip(extents) {
            let (from, to) = (start.max(part.start), part.end().min(start + into.len()));
            if from < to {
                extent.read(
                    &part.layout,
                    from - part.start,
                    &mut into[from - start..to - start],
                )?;
            }
        }
        Ok(())
    }

    /// Fills `into` with all the stored bytes. Page faults limit one thread to a twentieth of a
    /// link's speed, so several threads share a large weight, unless each would need a buffer.
    pub fn read_all_into(&self, into: &mut [u8]) -> io::Result<()> {
        let needs_no_buffer = matches!(&self.backing, Backing::File(extents)
            if self.form.parts.iter().zip(extents).all(|(part, it)| it.needs_no_buffer(&part.layout)));
        let share = into.len().div_ceil(THREADS_FOR_A_WEIGHT).next_multiple_of(MIN_SHARE);
        if !needs_no_buffer || into.len() <= share {
            return self.read_into(0, into);
        }
        // Not on rayon's pool, whose threads may all be waiting for this weight.
        thread::scope(|scope| {
            let start = |(index, into)| {
                thread::Builder::new()
                    .spawn_scoped(scope, move || self.read_into(index * share, into))
            };
            let threads = Vec::from_iter(into.chunks_mut(share).enumerate().map(start));
            threads.into_iter().try_for_each(|it| it?.join().unwrap_or_else(|it| resume_unwind(it)))
        })
    }

    /// The stored bytes. From a file, they are in memory of their own, outside the host budget.
    pub fn bytes(&self) -> io::Result<Bytes> {
        if let Some(pages) = self.pages() {
            return Ok(pages.share());
        }
        let mut pages = Pages::new(self.form.byte_len(), None)?;
        self.read_into(0, &mut pages)?;
        Ok(Arc::new(pages).share())
    }

    /// The elements of a plain weight. Unless they are in memory with no padding, every core
    /// reads them into `buffer`, which grows as it must.
    pub(super) fn values<'a>(&'a self, buffer: &'a mut Option<Pages>) -> io::Result<&'a [u8]> {
        let layout = self.layout();
        if let Some(pages) = self.pages().filter(|_| !layout.is_padded()) {
            return Ok(pages);
        }
        buffer.take_if(|pages| pages.len() < layout.padded_bytes());
        let pages = buffer.take().map_or_else(|| Pages::new(layout.padded_bytes(), None), Ok)?;
        let bytes = &mut buffer.insert(pages)[..layout.padded_bytes()];
        let pieces = bytes.par_chunks_mut(READ_AT_ONCE).enumerate();
        pieces.try_for_each(|(index, into)| self.read_into(index * READ_AT_ONCE, into))?;
        let padded_rows = if layout.is_padded() { bytes.len() / layout.pitch } else { 0 };
        for row in 1..padded_rows {
            let start = row * layout.pitch;
            bytes.copy_within(start..start + layout.row_bytes(), row * layout.row_bytes());
        }
        Ok(&bytes[..layout.data_bytes()])
    }

    /// The tensor with its axes as stored.
    pub fn to_data(&self) -> io::Result<HostTensor> {
        Ok(self.form.to_data(self.bytes()?))
    }

    /// Its floats, with the layout that they are in. A packed weight is expanded.
    pub fn elements(&self) -> io::Result<(Buffer, Layout)> {
        let layout = self.layout();
        Ok(match self.form.is_plain() {
            true => (Buffer::Shared(self.bytes()?), layout.clone()),
            false => (
                self.to_data()?.bytes,
                Layout::new(layout.shape.clone(), layout.dtype, Padding::None),
            ),
        })
    }

    /// Some indices of the first axis, of floats with two axes or more.
    pub fn rows(&self, rows: &[usize]) -> io::Result<HostTensor> {
        let (layout, own) = (self.layout(), self.layout().with_length(0, rows.len()));
        // An index of a stack has several rows, each with its own padding.
        let each = layout.data_bytes() / layout.shape[0] / layout.row_bytes();
        let rows = rows.iter().flat_map(|index| index * each..(index + 1) * each);
        let mut elements = vec![0; own.data_bytes()];
        for (row, into) in rows.zip(elements.chunks_exact_mut(layout.row_bytes())) {
            match self.form.codec() {
                Some(codec) => codec.unpack(self, row * layout.width(), layout.dtype, into)?,
                None => self.read_into(row * layout.pitch, into)?,
            }
        }
        Ok(own.tensor(Buffer::Owned(elements)))
    }

    pub fn equals(&self, other: &Self) -> io::Result<bool> {
        if std::ptr::eq(self, other) || self.form != other.form {
            return Ok(std::ptr::eq(self, other));
        }
        let len = self.form.byte_len();
        for start in (0..len).step_by(COMPARED_AT_ONCE) {
            // Padding is zero in memory, and a read from a file leaves it as it is.
            let range = start..len.min(start + COMPARED_AT_ONCE);
            if self.fetch(range.clone())? != other.fetch(range)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Source for HostWeight {
    fn fetch(&self, range: Range<usize>) -> io::Result<Cow<'_, [u8]>> {
        if let Some(pages) = self.pages() {
            return Ok(Cow::Borrowed(&pages[range]));
        }
        let mut bytes = vec![0; range.len()];
        self.read_into(range.start, &mut bytes)?;
        Ok(Cow::Owned(bytes))
    }
}
