//! The public API on the CPU. The topics share one binary, since each would compile Burn anew.

mod adapted_views;
mod adapter_files;
mod casting;
mod checkpoints;
mod config;
mod damaged;
mod decorator;
mod devices;
mod embeddings;
mod experts;
mod flux;
mod front;
mod gguf;
mod gguf_damaged;
mod grouping;
mod live_files;
mod loading;
mod mappings;
mod matmuls;
mod numbered;
mod pipeline_models;
mod prompts;
mod quantized;
mod released;
mod saving;
mod schemes;
#[path = "../shared/mod.rs"]
mod shared;
mod sizes;
mod slices;
mod spill;
mod tiles;
mod wan;
mod work_stealing;

use burn_flex::{Flex, FlexDevice};
use burn_offload::{Kernels, MemorySize, ModelOptions, Offload, OffloadBackend, OffloadConfig};
use burn_offload_models::Zoo;
use burn_offload_support::testing::alone::alone;
use burn_offload_support::testing::zoo;

type Offloaded = OffloadBackend<Flex>;

const CPU: FlexDevice = FlexDevice;
/// About a third of the zoo.
const SMALL: u64 = 28_000;

fn offload(bytes: u64) -> Offload<Flex> {
    Offload::new(&CPU, OffloadConfig::new().with_weight_budget(MemorySize::bytes(bytes))).unwrap()
}

/// Runs `test` in a process of its own, where a format that rounds gives the bits of a dense model.
fn with_burns_kernels(test: impl FnOnce()) {
    alone(|| {
        Offloaded::set_kernels(&CPU, Kernels::Burn);
        test();
    });
}

/// An offloaded zoo and its resident twin.
fn twins(offload: &Offload<Flex>, options: ModelOptions) -> (Zoo<Offloaded>, Zoo<Flex>) {
    let (reference, weights) = zoo::<Flex>(&CPU);
    let model = offload.with_options(options).load(Zoo::new(&CPU), &mut weights.store());
    (model.unwrap(), reference)
}
