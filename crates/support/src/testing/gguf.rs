//! Writes GGUF files by hand, so that they can be as odd as damaged ones.

use std::path::Path;

use burn_offload_core::storage::codec::BlockType;
use serde_json::Value;

const ALIGNMENT: usize = 32;
/// Each with GGUF's number for it.
#[rustfmt::skip]
pub const BLOCK_TYPES: [(u32, &BlockType); 20] = [
    (2, &BlockType::Q4_0), (3, &BlockType::Q4_1), (6, &BlockType::Q5_0), (7, &BlockType::Q5_1),
    (8, &BlockType::Q8_0), (10, &BlockType::Q2_K), (11, &BlockType::Q3_K), (12, &BlockType::Q4_K),
    (13, &BlockType::Q5_K), (14, &BlockType::Q6_K), (20, &BlockType::IQ4_NL),
    (23, &BlockType::IQ4_XS), (39, &BlockType::MXFP4), (19, &BlockType::IQ1_S),
    (29, &BlockType::IQ1_M), (16, &BlockType::IQ2_XXS), (17, &BlockType::IQ2_XS),
    (22, &BlockType::IQ2_S), (18, &BlockType::IQ3_XXS), (21, &BlockType::IQ3_S),
];

/// Bytes without a pattern, which differ with `seed`.
pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let byte = |index: u64| {
        let mixed = ((seed << 40) + index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as u8
    };
    (0..len as u64).map(byte).collect()
}

/// Random blocks. No byte has the top bit of a float's exponent, so every value is finite.
pub fn finite_blocks(seed: u64, kind: &BlockType, elements: usize) -> Vec<u8> {
    random_bytes(seed, kind.bytes_of(elements)).into_iter().map(|byte| byte & 0xbf).collect()
}

#[derive(Clone, Default)]
pub struct Gguf {
    /// Each key with its type and value as they are stored.
    pub metadata: Vec<(String, Vec<u8>)>,
    pub tensors: Vec<GgufTensor>,
    pub data: Vec<u8>,
}

#[derive(Clone)]
pub struct GgufTensor {
    pub name: String,
    /// Outermost axis first.
    pub shape: Vec<u64>,
    pub kind: u32,
    pub offset: u64,
}

impl Gguf {
    /// Replaces any entry of that key. Integers are stored as `u32`, and other numbers as `f32`.
    pub fn with_value(self, key: &str, value: impl Into<Value>) -> Self {
        let (kind, bytes) = encoded(&value.into());
        self.with_raw_value(key, kind, &bytes)
    }

    pub fn with_raw_value(mut self, key: &str, kind: u32, bytes: &[u8]) -> Self {
        self.metadata.retain(|(other, _)| other != key);
        self.metadata.push((key.to_owned(), [&kind.to_le_bytes(), bytes].concat()));
        self
    }

    /// `kind` is GGUF's number for the type.
    pub fn with_tensor(mut self, name: &str, kind: u32, shape: &[usize], bytes: &[u8]) -> Self {
        let (name, shape) = (name.to_owned(), shape.iter().map(|&len| len as u64).collect());
        self.tensors.push(GgufTensor { name, shape, kind, offset: self.data.len() as u64 });
        self.data.extend(bytes);
        self.data.resize(self.data.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = b"GGUF\x03\0\0\0".to_vec();
        bytes.extend([self.tensors.len(), self.metadata.len()].map(count).concat());
        for (key, value) in &self.metadata {
            bytes.extend(string(key).iter().chain(value));
        }
        for GgufTensor { name, shape, kind, offset } in &self.tensors {
            bytes.extend(string(name).into_iter().chain((shape.len() as u32).to_le_bytes()));
            bytes.extend(shape.iter().rev().flat_map(|len| len.to_le_bytes()));
            bytes.extend(kind.to_le_bytes().into_iter().chain(offset.to_le_bytes()));
        }
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        bytes.extend(&self.data);
        bytes
    }

    pub fn write(&self, path: impl AsRef<Path>) {
        std::fs::write(path, self.bytes()).unwrap();
    }
}

fn count(count: usize) -> [u8; 8] {
    (count as u64).to_le_bytes()
}

fn string(text: &str) -> Vec<u8> {
    [&count(text.len()), text.as_bytes()].concat()
}

/// Its type's number, and its bytes.
fn encoded(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Number(it) => match it.as_u64() {
            Some(integer) => (4, u32::try_from(integer).unwrap().to_le_bytes().into()),
            None => (6, (it.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
        Value::Bool(it) => (7, vec![u8::from(*it)]),
        Value::String(it) => (8, string(it)),
        Value::Array(items) => {
            let (kinds, items): (Vec<_>, Vec<_>) = items.iter().map(encoded).unzip();
            let kind = kinds.first().unwrap_or(&0).to_le_bytes();
            (9, [&kind[..], &count(items.len()), &items.concat()].concat())
        }
        Value::Null | Value::Object(_) => panic!("GGUF has no value like {value}"),
    }
}
