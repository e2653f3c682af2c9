//! The public API, on Burn's default device: Flex, unless a feature or `BURN_DEVICE` names another.

// The shared tests know the library by this name.
extern crate burn_offload_22 as burn_offload;

#[path = "../../../support/src/testing/alone.rs"]
mod alone;
mod example;
mod formats;
mod front;
mod lifetimes;
mod loading;
mod numbers;
mod ops;
#[path = "../../../../tests/shared/mod.rs"]
mod shared;
mod transformer_ops;
mod traps;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use burn::module::Module;
use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::tensor::activation::gelu;
use burn::tensor::{Device, Tensor, TensorData};
use burn_offload_22::{MemorySize, Offload, OffloadConfig};

const WIDTH: usize = 32;
const MATRIX_BYTES: u64 = (4 * WIDTH * WIDTH) as u64;
/// It holds the biases and two of the six matrices.
const BUDGET: u64 = 3 * MATRIX_BYTES - 1;

/// Tests share the device, and on wgpu the fast transport needs an `Offload` to be its first user.
fn device() -> Device {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| drop(Offload::new(&Device::default(), OffloadConfig::new()).unwrap()));
    Device::default()
}

/// The host budget is named, as a software GPU would have none by default.
fn offload(bytes: u64) -> Offload {
    let config = OffloadConfig::new().with_weight_budget(MemorySize::bytes(bytes));
    Offload::new(&device(), config.with_host_budget(MemorySize::bytes(1 << 30))).unwrap()
}

/// Square layers, of which every other has the column layout.
#[derive(Module, Debug)]
pub struct Stack {
    layers: Vec<Linear>,
}

impl Stack {
    /// No initialiser has run.
    fn blank() -> Self {
        let layout = [LinearLayout::Row, LinearLayout::Col].into_iter().cycle().take(6);
        let layer = |layout| LinearConfig::new(WIDTH, WIDTH).with_layout(layout).init(&device());
        Self { layers: layout.map(layer).collect() }
    }

    /// A resident model, and its offloaded clone.
    fn twins(offload: &Offload) -> [Self; 2] {
        let resident = Self::blank();
        [resident.clone(), offload.apply(resident).unwrap()]
    }

    /// For one row, whose matmuls round differently in the two layouts, and for several.
    fn outputs(&self) -> [TensorData; 2] {
        [1, 5].map(|rows| {
            let input = Tensor::<2>::from_data(wave([rows, WIDTH]), &Device::default());
            self.layers.iter().fold(input, |x, layer| gelu(layer.forward(x)) * 4.0).into_data()
        })
    }
}

fn wave<const D: usize>(shape: [usize; D]) -> TensorData {
    TensorData::new((0..shape.iter().product()).map(|it: usize| (it as f32).sin()).collect(), shape)
}

#[track_caller]
fn assert_panics<T>(words: &[&str], run: impl FnOnce() -> T) {
    let Err(panic) = catch_unwind(AssertUnwindSafe(run)) else { panic!("it did not panic") };
    let message = panic.downcast_ref::<String>().expect("the message is formatted");
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}
