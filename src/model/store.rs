//! Fills a model from one of Burn's stores.

use burn::module::Module;
use burn_backend::Backend;
use burn_offload_core::error::NewError;
use burn_offload_core::model::{Filled, StoreEntry, StoreResult, store_refusal};
use burn_offload_core::tensor::Padding;
use burn_store::{ApplyResult, ModuleStore};

use super::inventory::Inventory;
use crate::{Error, OffloadBackend};

pub(super) fn fill<B: Backend, M: Module<OffloadBackend<B>>>(
    store: &mut impl ModuleStore,
    mut model: M,
    allow_unused: &[String],
) -> Result<(M, Filled), Error> {
    let result = match store.apply_to(&mut model) {
        Ok(result) => result,
        Err(cause) => {
            let inventory = Inventory::of(&model, Padding::None);
            let paths = Vec::from_iter(inventory.paths());
            return Err(store_refusal(cause, &store.keys().unwrap_or_default(), &paths));
        }
    };
    let ApplyResult { applied, skipped, missing, unused, errors } = result;
    let missing = missing.into_iter().map(|(path, _)| path).collect();
    let errors = errors.iter().map(ToString::to_string).collect();
    let entries = || {
        let entries = store.get_all_snapshots().map_err(Error::load)?.iter().map(|(name, it)| {
            let is_integer = it.dtype.is_int() || it.dtype.is_uint();
            (name.clone(), StoreEntry { shape: it.shape.to_vec(), is_integer })
        });
        Ok(entries.collect())
    };
    let result = StoreResult { applied, skipped, missing, unused, errors };
    Ok((model, result.into_filled(allow_unused, entries)?))
}
