//! The bytes that stand for a weight, on the host and on the device alike.

use std::sync::Arc;

use bytes::Bytes;

use super::Pages;
use super::codec::{Cast, Codec, Grid, Lossless};
use crate::tensor::{
    Axes, Buffer, DType, HostTensor, Layout, Padding, QuantScheme, QuantStore, QuantValue, Shape,
    Strided,
};

/// A range of a weight's bytes that is a tensor of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub start: usize,
    pub layout: Layout,
}

impl Part {
    pub fn end(&self) -> usize {
        self.start + self.layout.padded_bytes()
    }

    /// Its rows without their padding.
    pub(super) fn rows<'a>(&self, stored: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let Self { start, layout } = self;
        let (pitch, len) = match layout.is_padded() {
            true => (layout.pitch, layout.row_bytes()),
            false => (layout.data_bytes(), layout.data_bytes()),
        };
        stored[*start..self.end()].chunks_exact(pitch).map(move |row| &row[..len])
    }
}

/// A weight is *plain*, or *packed* by a codec of ours, or *quantized* in Burn's own way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Form {
    /// The tensor that an op gets. Of a quantized one, only the shape and the type mean anything.
    pub layout: Layout,
    codec: Option<Codec>,
    /// The values, and then each level of scales.
    pub parts: Vec<Part>,
}

impl Form {
    pub fn plain(layout: Layout) -> Self {
        Self { parts: vec![Part { start: 0, layout: layout.clone() }], layout, codec: None }
    }

    pub fn packed(layout: Layout, codec: Codec) -> Self {
        let flat = |start, len: usize, dtype| Part {
            start,
            layout: Layout::new([len].into(), dtype, Padding::None),
        };
        let parts = match codec {
            Codec::Lossless(lossless) => vec![flat(0, lossless.byte_len(), DType::U8)],
            Codec::Blocks(kind) => {
                vec![flat(0, kind.bytes_of(layout.shape.num_elements()), DType::U8)]
            }
            Codec::Cast(cast) => {
                let scales =
                    cast.grid.map(|grid| flat(cast.scales_at(), grid.scale_count(), DType::F32));
                [flat(0, cast.code_bytes(), DType::U8)].into_iter().chain(scales).collect()
            }
        };
        Self { layout, codec: Some(codec), parts }
    }

    /// Laid out as CubeCL does it. Returns `None` for a scheme that does not pack along the last
    /// axis.
    pub fn quantized(shape: Shape, scheme: QuantScheme, padding: Padding) -> Option<Self> {
        let word = match (scheme.store, scheme.value) {
            (QuantStore::PackedU32(0), _) => DType::U32,
            (QuantStore::Native, _) | (QuantStore::PackedNative(0), QuantValue::E2M1) => DType::U8,
            _ => return None,
        };
        let scale = scheme.scale_dtype();
        let (mut words, values_in_word) = (shape.clone(), scheme.word_bits() / scheme.value_bits());
        let width = words.last_mut().filter(|width| width.is_multiple_of(values_in_word))?;
        *width /= values_in_word;
        let values = Layout::new(words, word, padding);
        // Burn does not agree with itself on where the scales begin otherwise.
        (values.data_bytes() > 0 && values.data_bytes().is_multiple_of(4)).then_some(())?;
        let scales = Layout::new(scheme.scales_shape(&shape)?, scale, padding);
        let global = scheme.has_global_scale.then(|| Layout::new([1].into(), DType::F32, padding));
        let mut end = 0;
        let place = |layout: Layout| {
            let start = end;
            end += layout.device_bytes() as usize;
            Part { start, layout }
        };
        let parts = [values, scales].into_iter().chain(global).map(place).collect();
        Some(Self {
            layout: Layout::new(shape, DType::QFloat(scheme), padding),
            codec: None,
            parts,
        })
    }

    /// The form of a tensor as Burn holds it.
    pub fn of(shape: Shape, dtype: DType, padding: Padding) -> Option<Self> {
        match dtype {
            DType::QFloat(scheme) => Self::quantized(shape, scheme, padding),
            _ => Some(Self::plain(Layout::new(shape, dtype, padding))),
        }
    }

    /// The form of a slice that is `len` long on `axis`, which is the first or a matrix's second.
    /// A lossless slice may turn out smaller. The weight must not be quantized.
    pub fn narrowed(&self, axis: usize, len: usize) -> Self {
        let layout = self.layout.with_length(axis, len);
        let elements = layout.shape.num_elements();
        let clipped = |it: Grid| Grid::new(&layout.shape, it.block_height, it.block_width);
        let codec = match self.codec {
            None => return Self::plain(layout),
            Some(blocks @ Codec::Blocks(_)) => blocks,
            Some(Codec::Cast(it)) => {
                Codec::Cast(Cast { elements, grid: it.grid.map(clipped), ..it })
            }
            Some(Codec::Lossless(it)) => {
                Codec::Lossless(Lossless { elements, escapes: it.escapes.min(elements), ..it })
            }
        };
        Self::packed(layout, codec)
    }

    /// A slice of `axis` must start at a multiple of this, so that it splits no block that shares a
    /// scale.
    pub fn granule(&self, axis: usize) -> usize {
        let grid = match self.codec {
            Some(it) if it.granule() > 1 && axis + 1 == self.layout.shape.len() => {
                return it.granule();
            }
            Some(Codec::Cast(Cast { grid: Some(grid), .. })) => grid,
            _ => return 1,
        };
        let (blocks, len) = match axis {
            0 => (grid.rows(), grid.block_height),
            _ => (grid.columns(), grid.block_width),
        };
        if blocks > 1 { len } else { 1 }
    }

    /// Where its elements lie among the stored ones. Packed rows have no padding.
    pub fn strided(&self, axes: &Axes) -> Strided {
        let Layout { shape, dtype, .. } = &self.layout;
        match self.codec {
            Some(_) => Strided::new(&Layout::new(shape.clone(), *dtype, Padding::None), axes),
            None => Strided::new(&self.layout, axes),
        }
    }

    pub fn codec(&self) -> Option<Codec> {
        self.codec
    }

    pub fn is_quantized(&self) -> bool {
        matches!(self.layout.dtype, DType::QFloat(_))
    }

    pub fn is_plain(&self) -> bool {
        self.codec.is_none() && !self.is_quantized()
    }

    /// The bytes that are stored and copied. A kernel reads packed ones as whole words.
    pub fn byte_len(&self) -> usize {
        let end = self.parts.last().map_or(0, Part::end);
        if self.codec.is_some() { end.next_multiple_of(4) } else { end }
    }

    /// The same without padding.
    pub fn stored_bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.layout.data_bytes() as u64).sum()
    }

    /// The room that it takes in a block.
    pub fn device_bytes(&self) -> u64 {
        self.layout.aligned(self.byte_len())
    }

    /// Its size as an ordinary tensor, without padding and with it.
    pub fn ordinary_bytes(&self) -> (u64, u64) {
        match self.codec {
            Some(_) => (self.layout.data_bytes() as u64, self.layout.device_bytes()),
            None => (self.stored_bytes(), self.device_bytes()),
        }
    }

    /// The device memory that it is expanded into for an op, where floats default to `float`.
    pub fn scratch_bytes(&self, float: DType) -> u64 {
        match self.codec {
            Some(_) => self.layout.device_bytes(),
            None if self.is_quantized() => self.layout.with_dtype(float).device_bytes(),
            None => 0,
        }
    }

    /// The device memory that an op needs beside the stored bytes. With `is_copied_out`, a weight
    /// that is not packed needs room for a copy.
    pub fn op_bytes(&self, float: DType, is_copied_out: bool) -> u64 {
        let is_copied = is_copied_out && self.codec.is_none();
        self.scratch_bytes(float) + if is_copied { self.device_bytes() } else { 0 }
    }

    /// The tensor that `stored` stands for.
    ///
    /// # Panics
    ///
    /// If there is no memory to expand it into.
    pub fn to_data(&self, stored: Bytes) -> HostTensor {
        let Self { layout, codec, parts } = self;
        if let Some(codec) = codec {
            // Huge pages spare a large weight thousands of page faults.
            let expanded = Pages::new(layout.data_bytes(), None).and_then(|mut values| {
                codec.unpack(&*stored, 0, layout.dtype, &mut values)?;
                Ok(Arc::new(values).share())
            });
            return layout.tensor(Buffer::Shared(
                expanded.expect("the host has no memory to expand a weight"),
            ));
        }
        if self.is_plain() && !layout.is_padded() {
            return layout.tensor(Buffer::Shared(stored));
        }
        let rows: Vec<_> = parts.iter().flat_map(|part| part.rows(&stored)).collect();
        layout.tensor(Buffer::Owned(rows.concat()))
    }
}
