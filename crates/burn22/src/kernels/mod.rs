//! Chooses, runs and counts this project's kernels.

#[cfg(feature = "cuda")]
mod card;
#[cfg(feature = "cuda")]
mod cuda;

use std::collections::BTreeMap;

use burn::tensor::Device;
use parking_lot::Mutex;

#[cfg(not(feature = "cuda"))]
pub(crate) use absent::{choose, run};
#[cfg(feature = "cuda")]
pub(crate) use {card::choose, cuda::run};

static LAUNCHES: Mutex<Vec<(Device, BTreeMap<&'static str, u64>)>> = Mutex::new(Vec::new());

pub(crate) fn count(device: &Device, kernel: &'static str) {
    let mut launches = LAUNCHES.lock();
    match launches.iter_mut().find(|it| it.0 == *device) {
        Some((_, counts)) => *counts.entry(kernel).or_default() += 1,
        None => launches.push((device.clone(), [(kernel, 1)].into())),
    }
}

pub(crate) fn launches(device: &Device) -> BTreeMap<String, u64> {
    let launches = LAUNCHES.lock();
    let counts = launches.iter().filter(|it| it.0 == *device).flat_map(|it| &it.1);
    counts.map(|(&name, &count)| (name.to_owned(), count)).collect()
}

#[cfg(not(feature = "cuda"))]
mod absent {
    use burn::backend::DispatchTensor;
    use burn::tensor::Device;
    use burn_offload_core::device::Stored;
    use burn_offload_kernels::{Kernel, Op, WeightLayout};

    pub fn choose(_: &Device, _: impl FnOnce() -> Option<Op>) -> Option<Kernel> {
        None
    }

    pub fn run(
        _: Kernel,
        _: Vec<DispatchTensor>,
        _: Option<(Stored, WeightLayout)>,
    ) -> Vec<DispatchTensor> {
        unreachable!("no kernel is chosen without CUDA")
    }
}
