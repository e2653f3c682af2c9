//! Packs a model's weights into its storage format.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::Module;
use burn_backend::Backend;
use burn_offload_core::model::Targets;

use super::walk::try_map_weights;
use crate::backend::{Lazy, Weight};
use crate::runtime::Runtime;
use crate::{OffloadBackend, Refused};

/// Packs one weight at a time, each of which must be on the host. `on_progress` is told of the
/// elements that are read from a checkpoint.
pub(super) fn pack<B: Backend, M: Module<OffloadBackend<B>>>(
    targets: &Targets,
    runtime: &Runtime<B>,
    model: M,
    elements: u64,
    on_progress: &mut dyn FnMut(u64),
) -> Result<M, Refused<M>> {
    let mut store = runtime.core.weight_store(elements);
    // A weak reference frees the original's bytes, and keeps its address from being reused.
    let mut replaced = HashMap::new();
    try_map_weights(model, |path, tensor| {
        let Some(lazy) = Lazy::within(tensor) else { return Ok(tensor.clone()) };
        let (address, original) = (Arc::as_ptr(&lazy.weight), lazy.weight.host());
        if let Some(packed) = targets.pack(&mut store, path, original)? {
            let packed = Arc::new(Weight::new(packed, &runtime.device));
            replaced.insert(address, (packed, Arc::downgrade(&lazy.weight)));
        }
        if targets.includes(path) && original.is_in_checkpoint() {
            on_progress(lazy.shape.num_elements() as u64);
        }
        let weight = replaced.get(&address).map_or(&lazy.weight, |(packed, _)| packed).clone();
        Ok(Lazy { weight, ..lazy.clone() }.into_primitive())
    })
}
