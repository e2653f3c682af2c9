//! Lets a model be saved over the checkpoint that it streams from.

use std::cell::Cell;
use std::sync::Arc;

use burn::module::{Module, ModuleMapper, Param};
use burn_backend::Backend;
use burn_offload_core::storage::SaveGuard;
use burn_tensor::Tensor;

use super::walk::map_weights;
use crate::OffloadBackend;
use crate::backend::Lazy;
use crate::runtime::Runtime;

thread_local! {
    static IS_UNGUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Burn's stores run every parameter's save mapper before they open their file. So each mapper
/// first lets the guard copy a checkpoint that has no lease.
pub(super) fn guard<B: Backend, M: Module<OffloadBackend<B>>>(runtime: &Runtime<B>, model: M) -> M {
    let mut weights = Vec::new();
    let model = map_weights(model, |_, tensor| {
        weights.extend(Lazy::within(&tensor).map(|lazy| lazy.weight.host().clone()));
        tensor
    });
    match SaveGuard::of(&weights, runtime.core.host()) {
        Some(guard) => model.map(&mut Guarding(Arc::new(guard))),
        None => model,
    }
}

/// Runs save mappers for a purpose that writes into no existing file.
pub(super) fn unguarded(visit: impl FnOnce()) {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            IS_UNGUARDED.set(self.0);
        }
    }

    let _restore = Restore(IS_UNGUARDED.replace(true));
    visit();
}

struct Guarding(Arc<SaveGuard>);

impl<B: Backend> ModuleMapper<B> for Guarding {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
        let (own, guard) = (param.clone().consume().2, self.0.clone());
        param.save_mapper(move |tensor| {
            if !IS_UNGUARDED.get() {
                guard.before_save();
            }
            own.on_save(tensor)
        })
    }
}
