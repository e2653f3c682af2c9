//! What the shared tests need of Burn 0.22.

#[expect(dead_code)]
#[path = "../../../support/src/testing/file.rs"]
mod file;

pub use burn::module::Module as Model;
use burn::module::{Module, Param};
pub use burn::nn::{Embedding, LayerNorm, Linear};
pub use burn::tensor::Tensor;
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use burn::tensor::{DType, Device, TensorData};
pub use burn_offload_22::Offload;
use burn_offload_22::{StorageFormat, ops};
use burn_store::{ModuleSnapshot, SafetensorsStore};
pub use file::{File, index_of};

pub const IS_CUDA: bool = cfg!(feature = "cuda");

pub type Subject = crate::Stack;

#[derive(Module, Debug)]
pub struct Layer {
    pub fc: Linear,
}

#[derive(Module, Debug)]
pub struct SelfScaling {
    pub weight: Param<Tensor<2>>,
    pub weight_scale: Param<Tensor<1>>,
}

#[derive(Module, Debug)]
pub struct Tied {
    pub embed: Embedding,
    pub head: Linear,
}

impl File {
    pub fn with(self, name: &str, data: &TensorData) -> Self {
        self.with_raw(name, &data.dtype().name().to_uppercase(), data.shape(), data.as_bytes())
    }
}

pub fn device() -> Device {
    crate::device()
}

/// Values that differ with `seed`, and need rounding in every narrow type.
pub fn values(seed: usize, shape: &[usize], dtype: DType) -> TensorData {
    let values = (0..shape.iter().product()).map(|it: usize| ((seed * 1000 + it) as f32).sin());
    TensorData::new(values.collect(), shape.to_vec()).convert_dtype(dtype)
}

pub fn formats() -> [StorageFormat; 8] {
    use StorageFormat::*;
    let scheme = |value| QuantScheme::default().with_value(value);
    let int4 = scheme(QuantValue::Q4S).per_block([16], ScaleDtype::F32);
    [
        Lossless,
        Fp8E4m3,
        Fp8E5m2,
        Fp8Scaled,
        F16,
        Bf16,
        Quantized(scheme(QuantValue::Q8S)),
        Quantized(int4),
    ]
}

pub fn forward_in_tiles(linear: &Linear, x: Tensor<2>) -> Tensor<2> {
    ops::linear(x, &linear.weight, linear.bias.as_ref())
}

pub fn saved(model: &impl Module) -> Vec<u8> {
    let mut store = SafetensorsStore::from_bytes(None).clear_metadata();
    model.save_into(&mut store).unwrap();
    store.get_bytes().unwrap()
}

pub fn store_of(bytes: Vec<u8>) -> SafetensorsStore {
    SafetensorsStore::from_bytes(Some(bytes))
}

pub fn blank_subject() -> Subject {
    Subject::blank()
}

/// They are exact in bf16.
pub fn subject_weights() -> Vec<u8> {
    let tensor = |file: File, (seed, name, shape): (usize, &str, &[usize])| {
        let values = values(seed, shape, DType::BF16).convert_dtype(DType::F32);
        file.with(&format!("layers.{seed}.{name}"), &values)
    };
    let shapes = [("weight", &[crate::WIDTH; 2][..]), ("bias", &[crate::WIDTH])];
    let tensors = (0..6).flat_map(|layer| shapes.map(|(name, shape)| (layer, name, shape)));
    tensors.fold(File::default(), tensor).bytes()
}

/// Through Burn's own store, and not offloaded.
pub fn with_weights(bytes: Vec<u8>) -> Subject {
    let mut model = blank_subject();
    model.load_from(&mut store_of(bytes)).unwrap();
    model
}

pub fn outputs(model: &Subject) -> [TensorData; 2] {
    model.outputs()
}
