//! bf16 values in twelve bits each. The layout is private, and never in a file that is kept.
//!
//! Nearly all of a tensor's exponents lie among fifteen consecutive ones. The sections are:
//!
//! | Section | Holds |
//! |---|---|
//! | Fractions | A byte for each value: its sign and mantissa |
//! | Codes | Four bits for each: its exponent less `min_exponent`, or [`ESCAPE`] |
//! | Index | A `u32` for each span and one more: the count of escapes before it |
//! | Escapes | A `u32` for each, in order: its place in the span times 256, plus its exponent |

use std::io;
use std::ops::Range;

use rayon::prelude::*;

use super::{SECTION_ALIGNMENT, Source, Values};
use crate::storage::convert::{decode, encode};
use crate::tensor::DType;

pub const ESCAPE: u8 = 15;
/// Values that share an entry of the index.
pub const SPAN: usize = 4096;
/// How many values are sampled to choose the exponents. That choice affects only the size.
const SAMPLED: usize = 1 << 14;
/// The sizes that a dry run tells assume one escape in this many values, which is generous.
const VALUES_TO_AN_ESCAPE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lossless {
    pub elements: usize,
    pub min_exponent: u8,
    pub escapes: usize,
}

impl Lossless {
    pub fn estimate(elements: usize) -> Self {
        Self { elements, min_exponent: 0, escapes: elements / VALUES_TO_AN_ESCAPE }
    }

    pub fn codes_at(self) -> usize {
        self.elements.next_multiple_of(SECTION_ALIGNMENT)
    }

    pub fn index_at(self) -> usize {
        self.codes_at() + self.elements.div_ceil(2).next_multiple_of(SECTION_ALIGNMENT)
    }

    pub fn escapes_at(self) -> usize {
        self.index_at() + 4 * (self.elements.div_ceil(SPAN) + 1)
    }

    pub fn byte_len(self) -> usize {
        self.escapes_at() + 4 * self.escapes
    }

    /// Also gives each span's escapes. Returns `None` unless every value is a bf16 exactly.
    pub(super) fn survey(values: Values) -> Option<(Self, Vec<Vec<u32>>)> {
        let min_exponent = commonest_exponents(values);
        let escapes_in = |span: &[u8]| {
            let mut halves = [0; SPAN];
            let halves = upper_halves(span, values.dtype, &mut halves)?;
            Some(find_escapes(halves, min_exponent))
        };
        let spans = values.bytes.par_chunks(SPAN * values.dtype.size());
        let escapes: Vec<_> = spans.map(escapes_in).collect::<Option<_>>()?;
        let count = escapes.iter().map(Vec::len).sum();
        Some((Self { elements: values.len(), min_exponent, escapes: count }, escapes))
    }

    pub(super) fn pack(self, values: Values, escapes: &[Vec<u32>], stored: &mut [u8]) {
        let (fractions, rest) = stored.split_at_mut(self.codes_at());
        let (codes, rest) = rest.split_at_mut(self.index_at() - self.codes_at());
        let outputs = fractions.par_chunks_mut(SPAN).zip(codes.par_chunks_mut(SPAN / 2));
        let spans = values.bytes.par_chunks(SPAN * values.dtype.size());
        spans.zip(outputs).for_each(|(span, (fractions, codes))| {
            let (mut halves, mut wide_codes) = ([0; SPAN], [0; SPAN]);
            let halves = upper_halves(span, values.dtype, &mut halves).expect("it was surveyed");
            encode(halves, fractions, |half| [(half >> 8 & 0x80 | half & 0x7f) as u8]);
            encode(halves, &mut wide_codes, |half| [code_of(half, self.min_exponent)]);
            decode(&wide_codes, codes, |pair| {
                let pair = u16::from_le_bytes(pair);
                (pair | pair >> 4) as u8
            });
        });

        let ends = escapes.iter().scan(0, |count, span| {
            *count += span.len() as u32;
            Some(*count)
        });
        let words = [0].into_iter().chain(ends).chain(escapes.iter().flatten().copied());
        words.zip(rest.as_chunks_mut().0).for_each(|(word, bytes)| *bytes = word.to_le_bytes());
    }

    /// The escapes of the spans that `elements` touch: each one's element and exponent.
    pub(in crate::storage) fn read_escapes(
        self,
        stored: &impl Source,
        elements: Range<usize>,
    ) -> io::Result<Vec<(usize, u8)>> {
        let words = |at: usize, words: Range<usize>| {
            let mut found = vec![0; words.len()];
            let bytes = stored.fetch(at + 4 * words.start..at + 4 * words.end)?;
            decode(&bytes, &mut found, |word| u32::from_le_bytes(word) as usize);
            io::Result::Ok(found)
        };
        let spans = elements.start / SPAN..elements.end.div_ceil(SPAN);
        let index = words(self.index_at(), spans.start..spans.end + 1)?;
        let escapes = words(self.escapes_at(), index[0]..index[spans.len()])?;
        let of_span = |(span, ends): (usize, &[usize])| {
            let own = &escapes[ends[0] - index[0]..ends[1] - index[0]];
            own.iter().map(move |&escape| (span * SPAN + (escape >> 8), escape as u8))
        };
        Ok(spans.zip(index.windows(2)).flat_map(of_span).collect())
    }

    /// Takes each escape's element and exponent, in order. Returns all the bytes that follow the
    /// codes, and their offset.
    pub(in crate::storage) fn set_escapes(&mut self, escapes: &[(usize, u8)]) -> (usize, Vec<u8>) {
        self.escapes = escapes.len();
        let before = |span| escapes.partition_point(|&(element, _)| element < span * SPAN) as u32;
        let index = (0..=self.elements.div_ceil(SPAN)).map(before);
        let words = escapes.iter().map(|&(at, value)| ((at % SPAN) << 8) as u32 | u32::from(value));
        // A kernel reads codes a little past the last, and must find no escape there.
        let start = self.codes_at() + self.elements.div_ceil(2);
        let gap = std::iter::repeat_n(0, self.index_at() - start);
        (start, gap.chain(index.chain(words).flat_map(u32::to_le_bytes)).collect())
    }

    #[inline(always)]
    pub(super) fn unpack(
        self,
        stored: &(impl Source + ?Sized),
        mut elements: Range<usize>,
        dtype: DType,
        mut into: &mut [u8],
    ) -> io::Result<()> {
        while !elements.is_empty() {
            let part = elements.start..elements.end.min((elements.start / SPAN + 1) * SPAN);
            let (head, tail) = into.split_at_mut(part.len() * dtype.size());
            (elements.start, into) = (part.end, tail);
            let mut halves = [0; SPAN];
            let halves = &mut halves[..part.len()];
            self.unpack_within_span(stored, part, halves)?;
            match dtype {
                DType::BF16 => encode(halves, head, u16::to_le_bytes),
                _ => encode(halves, head, |half| (u32::from(half) << 16).to_le_bytes()),
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn unpack_within_span(
        self,
        stored: &(impl Source + ?Sized),
        elements: Range<usize>,
        halves: &mut [u16],
    ) -> io::Result<()> {
        let Range { start, end } = elements;
        let codes = stored.fetch(self.codes_at() + start / 2..self.codes_at() + end.div_ceil(2))?;
        let mut pairs = [[0; 2]; SPAN / 2];
        decode(&codes, &mut pairs, |[byte]| {
            ((u16::from(byte) | u16::from(byte) << 4) & 0x0f0f).to_le_bytes()
        });
        let codes = &pairs.as_flattened()[start % 2..];
        for ((half, &fraction), &code) in
            halves.iter_mut().zip(&*stored.fetch(elements)?).zip(codes)
        {
            let (fraction, exponent) = (u16::from(fraction), code.wrapping_add(self.min_exponent));
            *half = (fraction & 0x80) << 8 | u16::from(exponent) << 7 | fraction & 0x7f;
        }

        let (entry, mut bounds) = (self.index_at() + 4 * (start / SPAN), [0; 2]);
        decode(&stored.fetch(entry..entry + 8)?, &mut bounds, u32::from_le_bytes);
        let [from, to] =
            bounds.map(|count| self.escapes_at() + 4 * self.escapes.min(count as usize));
        for &escape in stored.fetch(from..to.max(from))?.as_chunks().0 {
            let escape = u32::from_le_bytes(escape);
            if let Some(half) = halves.get_mut((escape as usize >> 8).wrapping_sub(start % SPAN)) {
                *half = *half & 0x807f | (escape as u16 & 0xff) << 7;
            }
        }
        Ok(())
    }
}

#[inline]
fn code_of(half: u16, min_exponent: u8) -> u8 {
    ((half >> 7) as u8).wrapping_sub(min_exponent).min(ESCAPE)
}

/// Returns `None` if an `f32` has bits that a bf16 lacks.
fn upper_halves<'a>(span: &[u8], dtype: DType, halves: &'a mut [u16; SPAN]) -> Option<&'a [u16]> {
    let halves = &mut halves[..span.len() / dtype.size()];
    if dtype == DType::BF16 {
        decode(span, halves, u16::from_le_bytes);
        return Some(halves);
    }
    decode(span, halves, |bytes| (i32::from_le_bytes(bytes) >> 16) as u16);
    let all_bits = span.as_chunks().0.iter().fold(0, |all, &it| all | u32::from_le_bytes(it));
    (all_bits as u16 == 0).then_some(halves)
}

fn find_escapes(halves: &[u16], min_exponent: u8) -> Vec<u32> {
    /// So many are checked at once, as most runs have no escape.
    const RUN: usize = 64;
    let mut codes = [0; SPAN];
    encode(halves, &mut codes, |half| [code_of(half, min_exponent)]);
    let runs = codes.as_chunks::<RUN>().0.iter().zip((0..).step_by(RUN));
    let runs = runs.filter(|(run, _)| run.iter().fold(0, |most, &code| code.max(most)) == ESCAPE);
    let places = runs.flat_map(|(_, start)| start..start + RUN).filter(|&it| codes[it] == ESCAPE);
    places.map(|place| (place as u32) << 8 | u32::from(halves[place] >> 7 & 0xff)).collect()
}

/// The first of the fifteen consecutive exponents that cover the most values.
fn commonest_exponents(values: Values) -> u8 {
    let (mut counts, size) = ([0u32; 256], values.dtype.size());
    // With an odd step, the sample does not keep to a few columns of a matrix whose width is a
    // power of two.
    for value in values.bytes.chunks_exact(size).step_by((values.len() / SAMPLED) | 1) {
        counts[usize::from(value[size - 1] << 1 | value[size - 2] >> 7)] += 1;
    }
    let windows = counts.windows(ESCAPE.into()).zip(0..=u8::MAX).rev();
    windows.max_by_key(|(window, _)| window.iter().sum::<u32>()).map_or(0, |(_, minimum)| minimum)
}
