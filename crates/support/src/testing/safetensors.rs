//! Burn's tensors in safetensors files.

use std::path::Path;

use burn::tensor::{DType, TensorData};
use burn_store::{ModuleStore, SafetensorsStore};

use super::File;

impl File {
    pub fn with(self, name: &str, data: &TensorData) -> Self {
        self.with_raw(name, &data.dtype.name().to_uppercase(), &data.shape, data.as_bytes())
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
