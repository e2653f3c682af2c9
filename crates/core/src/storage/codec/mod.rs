//! Packs float weights into fewer bytes, and unpacks them on the host.

pub mod blocks;
mod cast;
pub mod codebooks;
mod grid;
pub mod hadamard;
pub mod lossless;
pub mod minifloat;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::io;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use multiversion::multiversion;
use rayon::prelude::*;

pub use blocks::BlockType;
pub use cast::{Cast, Code};
pub use grid::Grid;
pub use lossless::Lossless;
pub use minifloat::Minifloat;

use super::convert::{BATCH, widen};
use super::{Form, Pages};
use crate::tensor::{DType, Layout};

/// Each section of a packed weight starts at a multiple of this.
const SECTION_ALIGNMENT: usize = 16;
/// The work that one core takes at a time.
const TASK_ELEMENTS: usize = 1 << 18;
/// Kernels count elements in 32 bits, and look a little past the last.
const MAX_ELEMENTS: usize = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Cast(Cast),
    Lossless(Lossless),
    /// Each row is whole blocks.
    Blocks(&'static BlockType),
}

/// What a weight is to be packed into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cast(Code, Option<Grid>),
    Lossless,
}

impl Target {
    /// The form that a weight would get, unless that is no gain. It is an estimate for
    /// [`Target::Lossless`].
    pub fn expected_form(self, layout: &Layout) -> Option<Form> {
        let elements = layout.shape.num_elements();
        smaller_form(
            layout,
            match self {
                Self::Cast(code, grid) => {
                    Codec::Cast(Cast { code, grid, elements, rotation: None })
                }
                Self::Lossless if layout.dtype == DType::F16 => return None,
                Self::Lossless => Codec::Lossless(Lossless::estimate(elements)),
            },
        )
    }

    /// Packs a weight's unpadded bytes on every core. Returns `None` if they are better left as
    /// they are.
    pub fn pack(self, layout: &Layout, bytes: &[u8]) -> io::Result<Option<Packed>> {
        let values = Values { bytes, dtype: layout.dtype };
        let Some(form) = self.expected_form(layout) else { return Ok(None) };
        if let Some(Codec::Cast(cast)) = form.codec() {
            let Some(scales) = cast.scales_for(values) else { return Ok(None) };
            let mut pages = Pages::new(form.byte_len(), None)?;
            let saturated = cast.pack(values, &scales, &mut pages);
            return Ok(Some(Packed { form, pages, saturated }));
        }
        let Some((lossless, escapes)) = Lossless::survey(values) else { return Ok(None) };
        let Some(form) = smaller_form(layout, Codec::Lossless(lossless)) else { return Ok(None) };
        let mut pages = Pages::new(form.byte_len(), None)?;
        lossless.pack(values, &escapes, &mut pages);
        Ok(Some(Packed { form, pages, saturated: 0 }))
    }
}

fn smaller_form(layout: &Layout, codec: Codec) -> Option<Form> {
    let form = Codec::serves(layout).then(|| Form::packed(layout.clone(), codec))?;
    (form.byte_len() < layout.data_bytes()).then_some(form)
}

pub struct Packed {
    pub form: Form,
    pub pages: Pages,
    pub saturated: u64,
}

impl Codec {
    /// Whether a packed weight can be expanded to `layout`.
    pub fn serves(layout: &Layout) -> bool {
        matches!(layout.dtype, DType::F32 | DType::BF16 | DType::F16)
            && (1..MAX_ELEMENTS).contains(&(layout.padded_bytes() / layout.dtype.size()))
    }

    /// Whether its values may differ from those that were packed.
    pub fn rounds(self) -> bool {
        !matches!(self, Self::Lossless(_))
    }

    /// How many adjacent values can only be decoded together.
    pub fn granule(self) -> usize {
        match self {
            Self::Cast(cast) => cast.rotation.unwrap_or(1),
            Self::Lossless(_) => 1,
            Self::Blocks(kind) => kind.elements as usize,
        }
    }

    /// Fills `values` from element `first` on, on this thread. They must be whole granules.
    pub fn decode(self, stored: &[u8], first: usize, values: &mut [f32]) {
        decode(self, stored, first, values);
    }

    /// Fills `into` with values of `dtype`, from element `first` on.
    pub(super) fn unpack(
        self,
        stored: &(impl Source + ?Sized),
        first: usize,
        dtype: DType,
        into: &mut [u8],
    ) -> io::Result<()> {
        let unpack_task = |(task, into): (usize, &mut [u8])| {
            let start = first + task * TASK_ELEMENTS;
            let elements = start..start + into.len() / dtype.size();
            match self {
                Self::Cast(cast) => cast.unpack(stored, elements, dtype, into),
                Self::Lossless(lossless) => lossless.unpack(stored, elements, dtype, into),
                Self::Blocks(kind) => kind.unpack(stored, elements, dtype, into),
            }
        };
        into.par_chunks_mut(TASK_ELEMENTS * dtype.size()).enumerate().try_for_each(unpack_task)
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2"))]
fn decode(codec: Codec, stored: &[u8], first: usize, values: &mut [f32]) {
    let elements = first..first + values.len();
    let unpacked = match codec {
        Codec::Blocks(kind) => return kind.decode(&stored[kind.bytes_of(first)..], values),
        Codec::Cast(it) => it.unpack(stored, elements, DType::F32, cast_slice_mut(values)),
        Codec::Lossless(it) => it.unpack(stored, elements, DType::F32, cast_slice_mut(values)),
    };
    unpacked.expect("memory can be read");
}

/// Reads ranges of a packed weight's bytes, so that unpacking a few rows need not read them all.
pub(super) trait Source: Sync {
    fn fetch(&self, range: Range<usize>) -> io::Result<Cow<'_, [u8]>>;
}

impl Source for [u8] {
    fn fetch(&self, range: Range<usize>) -> io::Result<Cow<'_, [u8]>> {
        Ok(Cow::Borrowed(&self[range]))
    }
}

/// Floats with no padding.
#[derive(Clone, Copy)]
struct Values<'a> {
    bytes: &'a [u8],
    dtype: DType,
}

impl Values<'_> {
    fn len(self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Gives each batch with the index of its first element.
    fn for_each_batch(self, elements: Range<usize>, mut work: impl FnMut(usize, &mut [f32])) {
        let (mut batch, size) = ([0.0; BATCH], self.dtype.size());
        for first in elements.clone().step_by(BATCH) {
            let batch = &mut batch[..BATCH.min(elements.end - first)];
            widen(&self.bytes[first * size..][..batch.len() * size], self.dtype, batch);
            work(first, batch);
        }
    }
}
