//! Element types. Burnpack headers spell them by these names, so the names are a file format.

use serde::Deserialize;

use super::QuantScheme;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum DType {
    F64,
    F32,
    /// Stored as f32, and computed with at least f16's precision.
    Flex32,
    F16,
    BF16,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    Bool(BoolStore),
    QFloat(QuantScheme),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum BoolStore {
    Native,
    U8,
    U32,
}

impl DType {
    /// In bytes. For a quantized type it is the size of the word that values are packed in.
    pub fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::F32 | Self::Flex32 | Self::I32 | Self::U32 | Self::Bool(BoolStore::U32) => 4,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::I8 | Self::U8 | Self::Bool(_) => 1,
            Self::QFloat(scheme) => scheme.word_bits().div_ceil(8),
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::Flex32 | Self::F16 | Self::BF16)
    }

    pub fn is_int(self) -> bool {
        matches!(self, Self::I64 | Self::I32 | Self::I16 | Self::I8)
    }

    pub fn is_uint(self) -> bool {
        matches!(self, Self::U64 | Self::U32 | Self::U16 | Self::U8)
    }

    pub fn is_bool(self) -> bool {
        matches!(self, Self::Bool(_))
    }

    /// In lower case, for messages.
    pub fn name(self) -> String {
        match self {
            Self::Bool(_) => "bool".to_owned(),
            Self::QFloat(_) => "qfloat".to_owned(),
            _ => format!("{self:?}").to_lowercase(),
        }
    }
}
