//! Describes tensors: their element types, shapes and layouts in memory.

mod dtype;
mod layout;
mod quantization;
mod shape;
mod strided;

use std::ops::Deref;

pub use dtype::{BoolStore, DType};
pub use layout::{Axes, Layout, Padding};
pub use quantization::{
    BlockSize, QuantLevel, QuantMode, QuantParam, QuantScheme, QuantStore, QuantValue,
};
pub use shape::Shape;
pub use strided::Strided;

/// A row-major tensor in host memory, with no padding.
pub struct HostTensor {
    pub bytes: Buffer,
    pub shape: Shape,
    pub dtype: DType,
}

pub enum Buffer {
    Owned(Vec<u8>),
    /// Others may read these too, so they must be copied before a write.
    Shared(bytes::Bytes),
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Owned(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}
