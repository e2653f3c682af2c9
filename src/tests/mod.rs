//! Whole models on transports that the public API cannot choose: the simulated device, and CUDA
//! without its fence.

mod adapters;
mod aliases;
mod budgets;
mod failures;
#[cfg(feature = "cuda")]
mod gpu;
#[path = "../../examples/models/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the examples use the rest")]
mod models;
mod races;
#[path = "../../tests/api/support.rs"]
mod support;
mod tiers;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::sync::Arc;

use burn_flex::Flex;

use crate::runtime::Runtime;
use crate::transport::simulated::{Behaviour, Simulated};
use crate::{Checkpoint, MemorySize, Offload, OffloadBackend, OffloadConfig, StorageFormat};

type Offloaded = OffloadBackend<Flex>;

fn simulated(config: &OffloadConfig, behaviour: Behaviour) -> (Offload<Flex>, Simulated) {
    let device = Simulated::new(behaviour);
    let runtime = Runtime::over(Arc::new(device.clone()), &Default::default(), config).unwrap();
    (Offload { runtime: Arc::new(runtime) }, device)
}

fn budget(bytes: u64) -> OffloadConfig {
    OffloadConfig::new().with_weight_budget(MemorySize::bytes(bytes))
}
