//! Values in a narrower type, perhaps with scales.
//!
//! The codes come first, dense and little-endian, and then the scales as `f32`. A value is its
//! code times its scale in `f32`, rounded to the weight's type.

use std::io;
use std::ops::Range;

use rayon::prelude::*;

use super::{Grid, Minifloat, SECTION_ALIGNMENT, Source, TASK_ELEMENTS, Values, hadamard};
use crate::storage::convert::{BATCH, decode, encode, narrow, widen};
use crate::tensor::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    Float(Minifloat),
    /// Two's complement in 4 or 8 bits.
    Int {
        bits: u32,
        minimum: i8,
    },
}

impl Code {
    pub const E4M3: Self = Self::Float(Minifloat::E4M3);
    pub const E5M2: Self = Self::Float(Minifloat::E5M2);
    pub const F16: Self = Self::Float(Minifloat::F16);
    pub const BF16: Self = Self::Float(Minifloat::BF16);
    pub const I8: Self = Self::Int { bits: 8, minimum: i8::MIN };

    pub fn bits(self) -> usize {
        match self {
            Self::Float(Minifloat { bits, .. }) | Self::Int { bits, .. } => bits as usize,
        }
    }

    /// The code that a block's largest magnitude is scaled to. For integers this is Burn's rule.
    fn reach(self) -> f32 {
        match self {
            Self::Float(float) => float.decode(float.largest),
            Self::Int { bits, minimum } => (greatest_int(bits) - f32::from(minimum)) / 2.0,
        }
    }

    /// Returns how many values saturated. An odd count of 4-bit codes leaves half a byte zero.
    fn encode(self, values: &[f32], codes: &mut [u8]) -> u32 {
        let (mut wide, mut saturated) = ([0; BATCH], 0);
        let pairs = wide.iter_mut().zip(values);
        match self {
            Self::Float(float) => pairs.for_each(|(code, &value)| {
                let (rounded, overflows) = float.encode(value);
                (*code, saturated) = (rounded, saturated + u32::from(overflows));
            }),
            Self::Int { bits, minimum } => pairs.for_each(|(code, &value)| {
                // This is `round`, which most x86 builds would call a library for.
                let away = value + 0.499_999_97_f32.copysign(value);
                *code = truncate(away.clamp(minimum.into(), greatest_int(bits)));
            }),
        }
        match self.bits() {
            4 => encode(wide.as_chunks().0, codes, |[low, high]| [(low & 15 | high << 4) as u8]),
            8 => encode(&wide, codes, |code| [code as u8]),
            _ => encode(&wide, codes, |code| (code as u16).to_le_bytes()),
        }
        saturated
    }

    /// `codes` begins with the byte that holds element `first`.
    #[inline(always)]
    pub(in crate::storage) fn decode(self, codes: &[u8], first: usize, values: &mut [f32]) {
        match self {
            Self::BF16 => widen(&codes[..2 * values.len()], DType::BF16, values),
            Self::F16 => widen(&codes[..2 * values.len()], DType::F16, values),
            Self::Float(float) => decode(codes, values, |[code]| float.decode(code.into())),
            Self::Int { bits: 8, .. } => decode(codes, values, |[code]| (code as i8).into()),
            Self::Int { .. } => {
                let mut pairs = [[0.0; 2]; BATCH / 2 + 1];
                let halves = |[byte]: [u8; 1]| [byte << 4, byte].map(|it| (it as i8 >> 4).into());
                decode(codes, &mut pairs, halves);
                values.copy_from_slice(&pairs.as_flattened()[first % 2..][..values.len()]);
            }
        }
    }
}

/// As `value as i32 as u32` for a small value, without the checks that keep that from vectorising.
#[inline]
fn truncate(value: f32) -> u32 {
    /// Adding this leaves the nearest integer in the low bits.
    const SHIFTER: f32 = (1 << 23) as f32;
    let (size, shifted) = (value.abs(), value.abs() + SHIFTER);
    let whole = shifted.to_bits() - SHIFTER.to_bits() - u32::from(shifted - SHIFTER > size);
    if value < 0.0 { whole.wrapping_neg() } else { whole }
}

fn greatest_int(bits: u32) -> f32 {
    ((1 << (bits - 1)) - 1) as f32
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cast {
    pub code: Code,
    pub grid: Option<Grid>,
    pub elements: usize,
    /// The size of the groups, if the codes are those of [rotated](hadamard) values. They are then
    /// 8-bit integers, with at most one scale for each row.
    pub rotation: Option<usize>,
}

impl Cast {
    pub fn code_bytes(self) -> usize {
        (self.elements * self.code.bits()).div_ceil(8)
    }

    pub fn scales_at(self) -> usize {
        self.code_bytes().next_multiple_of(self.grid.map_or(1, |_| SECTION_ALIGNMENT))
    }

    /// Returns `None` if integers would have to stand for an infinity or a NaN.
    pub(super) fn scales_for(self, values: Values) -> Option<Vec<f32>> {
        let Some(grid) = self.grid else { return Some(Vec::new()) };
        let of_task = |first: usize| {
            let elements = first..self.elements.min(first + TASK_ELEMENTS);
            let scales = grid.scales_of(&elements);
            let (mut peaks, mut are_finite) = (vec![0; scales.len()], true);
            values.for_each_batch(elements, |first, batch| {
                are_finite &= batch.iter().fold(true, |all, value| all & value.is_finite());
                for (run, own) in grid.runs(first..first + batch.len()) {
                    let sizes = batch[run].iter().map(|&value| finite_size(value));
                    match &mut peaks[own.start - scales.start..own.end - scales.start] {
                        [peak] => *peak = sizes.fold(*peak, i32::max),
                        each => {
                            each.iter_mut().zip(sizes).for_each(|(it, size)| *it = size.max(*it))
                        }
                    }
                }
            });
            (scales, peaks, are_finite)
        };
        let firsts = (0..self.elements).into_par_iter().step_by(TASK_ELEMENTS);
        let mut peaks = vec![0; grid.scale_count()];
        for (scales, found, are_finite) in firsts.map(of_task).collect::<Vec<_>>() {
            (are_finite || matches!(self.code, Code::Float(_))).then_some(())?;
            peaks[scales].iter_mut().zip(found).for_each(|(peak, it)| *peak = it.max(*peak));
        }
        let scale = |peak| (f32::from_bits(peak as u32) / self.code.reach()).max(f32::MIN_POSITIVE);
        Some(peaks.into_iter().map(scale).collect())
    }

    /// Returns how many values saturated.
    pub(super) fn pack(self, values: Values, scales: &[f32], stored: &mut [u8]) -> u64 {
        encode(scales, &mut stored[self.scales_at()..], f32::to_le_bytes);
        let bits = self.code.bits();
        let tasks = stored[..self.code_bytes()].par_chunks_mut(TASK_ELEMENTS * bits / 8);
        let pack_task = |(task, codes): (usize, &mut [u8])| {
            let (start, mut saturated) = (task * TASK_ELEMENTS, 0);
            values.for_each_batch(
                start..self.elements.min(start + TASK_ELEMENTS),
                |first, batch| {
                    let (part, scales) = ((first, &mut *batch), (0, scales));
                    match (self.grid, self.code) {
                        (None, _) => {}
                        (Some(grid), Code::Float(_)) => grid.apply(part, scales, |it, by| it / by),
                        (Some(grid), _) => grid.apply(part, scales, |it, by| it * by.recip()),
                    }
                    let codes = &mut codes[(first - start) * bits / 8..];
                    let codes = &mut codes[..(batch.len() * bits).div_ceil(8)];
                    saturated += u64::from(self.code.encode(batch, codes));
                },
            );
            saturated
        };
        tasks.enumerate().map(pack_task).sum()
    }

    #[inline(always)]
    pub(super) fn unpack(
        self,
        stored: &(impl Source + ?Sized),
        elements: Range<usize>,
        dtype: DType,
        into: &mut [u8],
    ) -> io::Result<()> {
        let byte_of = |element: usize| element * self.code.bits() / 8;
        let start = byte_of(elements.start);
        let codes = stored.fetch(start..(elements.end * self.code.bits()).div_ceil(8))?;
        let wanted = self.grid.map_or(0..0, |grid| grid.scales_of(&elements));
        let mut scales = vec![0.0; wanted.len()];
        let bytes = self.scales_at() + 4 * wanted.start..self.scales_at() + 4 * wanted.end;
        decode(&stored.fetch(bytes)?, &mut scales, f32::from_le_bytes);

        let mut batch = [0.0; BATCH];
        for (first, into) in elements.step_by(BATCH).zip(into.chunks_mut(BATCH * dtype.size())) {
            let batch = &mut batch[..into.len() / dtype.size()];
            self.code.decode(&codes[byte_of(first) - start..], first, batch);
            if let Some(group) = self.rotation {
                hadamard::rotate(batch, group);
            }
            if let Some(grid) = self.grid {
                grid.apply((first, batch), (wanted.start, &scales), |code, scale| code * scale);
            }
            narrow(batch, into, dtype);
        }
        Ok(())
    }
}

/// The bits of a magnitude, which order as integers do and so have a maximum that vectorises.
#[inline]
fn finite_size(value: f32) -> i32 {
    if value.is_finite() { value.abs().to_bits() as i32 } else { 0 }
}
