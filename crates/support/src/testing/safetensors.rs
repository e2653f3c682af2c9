//! Reads safetensors files, and writes them by hand so that they can be as odd as real ones.

use std::path::Path;

use burn::tensor::{DType, TensorData};
use burn_store::{ModuleStore, SafetensorsStore};
use serde_json::{Map, Value, json};

#[derive(Clone, Default)]
pub struct File {
    pub header: Map<String, Value>,
    pub data: Vec<u8>,
}

impl File {
    pub fn read(path: impl AsRef<Path>) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let (length, rest) = bytes.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        Self { header: serde_json::from_slice(header).unwrap(), data: data.to_vec() }
    }

    pub fn with_raw(mut self, name: &str, dtype: &str, shape: &[usize], bytes: &[u8]) -> Self {
        let offsets = [self.data.len(), self.data.len() + bytes.len()];
        let entry = json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets });
        self.header.insert(name.to_owned(), entry);
        self.data.extend(bytes);
        self
    }

    pub fn with(self, name: &str, data: &TensorData) -> Self {
        self.with_raw(name, &data.dtype.name().to_uppercase(), &data.shape, data.as_bytes())
    }

    pub fn bytes(&self) -> Vec<u8> {
        let header = serde_json::to_vec(&self.header).unwrap();
        [&(header.len() as u64).to_le_bytes()[..], &header, &self.data].concat()
    }

    pub fn write(&self, path: impl AsRef<Path>) {
        std::fs::write(path, self.bytes()).unwrap();
    }
}

/// One tensor of a safetensors file.
pub fn stored(path: impl AsRef<Path>, name: &str) -> TensorData {
    let mut store = SafetensorsStore::from_file(path.as_ref());
    store.get_all_snapshots().unwrap()[name].to_data().unwrap()
}

/// Values that differ with `seed`, and need rounding in every narrow type.
pub fn values(seed: usize, shape: &[usize], dtype: DType) -> TensorData {
    let values =
        (0..shape.iter().product()).map(|index: usize| ((seed * 1000 + index) as f32).sin());
    TensorData::new(values.collect(), shape.to_vec()).convert_dtype(dtype)
}

pub fn index_of(shards: &[(&str, &File)]) -> String {
    let names = shards
        .iter()
        .flat_map(|(shard, file)| file.header.keys().map(move |it| (it.clone(), json!(shard))));
    json!({ "metadata": { "total_size": 0 }, "weight_map": names.collect::<Map<_, _>>() })
        .to_string()
}
