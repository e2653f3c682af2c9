//! Writes safetensors files by hand, so that they can be as odd as real ones. It has no Burn, as the
//! tests of both front ends compile it.

use std::path::Path;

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

    pub fn bytes(&self) -> Vec<u8> {
        let header = serde_json::to_vec(&self.header).unwrap();
        [&(header.len() as u64).to_le_bytes()[..], &header, &self.data].concat()
    }

    pub fn write(&self, path: impl AsRef<Path>) {
        std::fs::write(path, self.bytes()).unwrap();
    }
}

pub fn index_of(shards: &[(&str, &File)]) -> String {
    let names = shards
        .iter()
        .flat_map(|(shard, file)| file.header.keys().map(move |it| (it.clone(), json!(shard))));
    json!({ "metadata": { "total_size": 0 }, "weight_map": names.collect::<Map<_, _>>() })
        .to_string()
}
