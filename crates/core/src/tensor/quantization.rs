//! How a quantized tensor's values and scales are stored. Burnpack headers spell it by these names,
//! so the names are a file format.

use serde::Deserialize;

use super::{DType, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct QuantScheme {
    pub value: QuantValue,
    pub param: QuantParam,
    pub store: QuantStore,
    pub level: QuantLevel,
    pub mode: QuantMode,
    /// Whether one more scale, in f32, multiplies those of the blocks. Only Burn 0.22 has that.
    #[serde(skip)]
    pub has_global_scale: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum QuantValue {
    Q8F,
    Q8S,
    Q4F,
    Q4S,
    Q2F,
    Q2S,
    E5M2,
    E4M3,
    E2M1,
}

/// The type of the scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum QuantParam {
    F32,
    F16,
    BF16,
    UE8M0,
    UE4M3,
}

/// The number is the axis that values are packed along, counted from the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum QuantStore {
    Native,
    PackedNative(usize),
    PackedU32(usize),
}

/// What shares one scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum QuantLevel {
    Tensor,
    Block(BlockSize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum QuantMode {
    Symmetric,
}

/// A block's lengths along a tensor's last axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct BlockSize {
    storage: [u8; 5],
    len: u8,
}

impl BlockSize {
    /// Takes at most five lengths.
    pub fn new(lengths: &[u8]) -> Self {
        let storage = std::array::from_fn(|axis| lengths.get(axis).copied().unwrap_or(1));
        Self { storage, len: lengths.len().min(storage.len()) as u8 }
    }

    pub fn lengths(&self) -> &[u8] {
        &self.storage[..self.storage.len().min(self.len.into())]
    }
}

impl QuantScheme {
    pub fn value_bits(self) -> usize {
        use QuantValue::*;
        match self.value {
            Q8F | Q8S | E5M2 | E4M3 => 8,
            Q4F | Q4S | E2M1 => 4,
            Q2F | Q2S => 2,
        }
    }

    /// The bits of the word that values are packed in.
    pub fn word_bits(self) -> usize {
        match (self.store, self.value) {
            (QuantStore::PackedU32(_), _) => 32,
            (QuantStore::PackedNative(_), QuantValue::E2M1) => 8,
            _ => self.value_bits(),
        }
    }

    /// A type of the size of the scales.
    pub fn scale_dtype(self) -> DType {
        match self.param {
            QuantParam::F32 => DType::F32,
            QuantParam::F16 => DType::F16,
            QuantParam::BF16 => DType::BF16,
            QuantParam::UE8M0 | QuantParam::UE4M3 => DType::U8,
        }
    }

    /// The shape of the scales of a tensor of `shape`. Returns `None` if a block has no elements.
    pub fn scales_shape(self, shape: &Shape) -> Option<Shape> {
        let QuantLevel::Block(block) = self.level else { return Some([1].into()) };
        let (mut scales, lengths) = (shape.clone(), block.lengths());
        let lengths = &lengths[..lengths.len().min(shape.len())];
        for (count, &len) in scales.iter_mut().rev().zip(lengths.iter().rev()) {
            *count = (len > 0).then(|| count.div_ceil(len.into()))?;
        }
        Some(scales)
    }
}
