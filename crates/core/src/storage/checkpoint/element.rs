//! The types that a checkpoint's tensors can have.

use crate::storage::codec::{BlockType, Code};
use crate::tensor::{BoolStore, DType};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Plain(DType),
    E4m3,
    E5m2,
    Blocks(&'static BlockType),
}

impl Element {
    /// Parses a type's name in safetensors. The error is that name, if the type cannot be used.
    pub(super) fn named(name: String) -> Result<Self, String> {
        use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
        let numbers = [F64, F32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8];
        let others = [Self::Plain(Bool(BoolStore::Native)), Self::E4m3, Self::E5m2];
        let mut all = numbers.map(Self::Plain).into_iter().chain(others);
        all.find(|it| it.name().eq_ignore_ascii_case(&name)).ok_or(name)
    }

    /// Its file format's name for it.
    pub fn name(self) -> String {
        match self {
            Self::Plain(DType::Bool(_)) => "BOOL".to_owned(),
            Self::Plain(DType::Flex32) => "F32".to_owned(),
            Self::Plain(dtype) => dtype.name().to_uppercase(),
            Self::E4m3 => "F8_E4M3".to_owned(),
            Self::E5m2 => "F8_E5M2".to_owned(),
            Self::Blocks(kind) => kind.name.to_owned(),
        }
    }

    /// The narrowest type that holds `code`.
    pub fn of(code: Code) -> Self {
        match code {
            Code::E4M3 => Self::E4m3,
            Code::E5M2 => Self::E5m2,
            Code::F16 => Self::Plain(DType::F16),
            Code::Float(_) => Self::Plain(DType::BF16),
            Code::Int { .. } => Self::Plain(DType::I8),
        }
    }

    /// The code of a type that needs a codec to be read as floats.
    pub fn code(self) -> Option<Code> {
        match self {
            Self::E4m3 => Some(Code::E4M3),
            Self::E5m2 => Some(Code::E5M2),
            Self::Plain(dtype) => (dtype == DType::I8).then_some(Code::I8),
            Self::Blocks(_) => None,
        }
    }

    pub fn cannot_be_held(self) -> String {
        format!("is {}, which its parameter cannot hold", self.name().to_lowercase())
    }

    pub fn of_same_size(self) -> DType {
        match self {
            Self::Plain(DType::Bool(_)) | Self::E4m3 | Self::E5m2 | Self::Blocks(_) => DType::U8,
            Self::Plain(dtype) => dtype,
        }
    }
}
