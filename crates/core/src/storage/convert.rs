//! Converts between float types, in bytes that need not be aligned.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::tensor::DType;

/// Elements go through `f32` this many at a time, which stays in the nearest cache.
pub(super) const BATCH: usize = 1024;

/// `from` and `to` must hold the same number of elements.
pub(super) fn convert(from: &[u8], from_type: DType, to: &mut [u8], to_type: DType) {
    if from_type == to_type {
        return to.copy_from_slice(from);
    }
    let mut wide = [0.0; BATCH];
    let batches = from.chunks(BATCH * from_type.size()).zip(to.chunks_mut(BATCH * to_type.size()));
    for (from, to) in batches {
        let wide = &mut wide[..from.len() / from_type.size()];
        widen(from, from_type, wide);
        narrow(wide, to, to_type);
    }
}

/// For at most a batch.
#[inline(always)]
pub(super) fn widen(from: &[u8], dtype: DType, wide: &mut [f32]) {
    match dtype {
        DType::BF16 => {
            decode(from, wide, |bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16));
        }
        DType::F16 => {
            let halves = &mut [f16::ZERO; BATCH][..wide.len()];
            decode(from, halves, f16::from_le_bytes);
            halves.convert_to_f32_slice(wide);
        }
        DType::F64 => decode(from, wide, |bytes| f64::from_le_bytes(bytes) as f32),
        _ => decode(from, wide, f32::from_le_bytes),
    }
}

/// For at most a batch.
#[inline(always)]
pub(super) fn narrow(wide: &[f32], to: &mut [u8], dtype: DType) {
    match dtype {
        DType::BF16 => encode(wide, to, |value| to_bf16(value).to_le_bytes()),
        DType::F16 => {
            let halves = &mut [f16::ZERO; BATCH][..wide.len()];
            halves.convert_from_f32_slice(wide);
            encode(halves, to, f16::to_le_bytes);
        }
        DType::F64 => encode(wide, to, |value| f64::from(value).to_le_bytes()),
        _ => encode(wide, to, f32::to_le_bytes),
    }
}

/// As `bf16::from_f32`, in a form that vectorises.
#[inline]
fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits() as i32;
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    let quiet = bits | 0x40 << 16;
    ((if value.is_nan() { quiet } else { rounded }) >> 16) as u16
}

/// Stops at the end of the shorter side.
#[inline]
pub(super) fn decode<T, const N: usize>(
    from: &[u8],
    to: &mut [T],
    value_of: impl Fn([u8; N]) -> T,
) {
    from.as_chunks().0.iter().zip(to).for_each(|(&bytes, value)| *value = value_of(bytes));
}

/// Stops at the end of the shorter side.
#[inline]
pub(super) fn encode<T: Copy, const N: usize>(
    from: &[T],
    to: &mut [u8],
    bytes_of: impl Fn(T) -> [u8; N],
) {
    from.iter().zip(to.as_chunks_mut().0).for_each(|(&value, bytes)| *bytes = bytes_of(value));
}

/// Conversions by the `half` crate, one value at a time, for tests to compare with.
#[cfg(test)]
pub(super) mod test_values {
    use half::{bf16, f16};

    use super::DType;

    pub fn bytes_of(values: &[f32], dtype: DType) -> Vec<u8> {
        let bytes = |&value: &f32| match dtype {
            DType::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            DType::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        values.iter().flat_map(bytes).collect()
    }

    pub fn values_of(bytes: &[u8], dtype: DType) -> Vec<f32> {
        let value = |bytes: &[u8]| match dtype {
            DType::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
            DType::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
            _ => f32::from_le_bytes(bytes.try_into().unwrap()),
        };
        bytes.chunks(dtype.size()).map(value).collect()
    }
}
