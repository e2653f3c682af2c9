//! Fills a model from one of Burn's stores, and accounts for the tensors that are left over.

use std::collections::{HashMap, HashSet};

use burn::module::Module;
use burn_backend::Backend;
use burn_offload_core::error::NewError;
use burn_offload_core::grouping::Patterns;
use burn_offload_core::model::{Filled, prefix, pytorch_norm_key};
use burn_offload_core::storage::names::{is_harmless, modules_above, split, unsupported_scheme};
use burn_offload_core::storage::refusal;
use burn_offload_core::tensor::Padding;
use burn_store::ModuleStore;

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
            let remedy = diagnose(&store.keys().unwrap_or_default(), &model);
            let remedy = remedy.map(|it| format!("; {it}")).unwrap_or_default();
            return Err(Error::load(format_args!("{cause}{remedy}")));
        }
    };
    let errors: Vec<_> = result.errors.iter().map(ToString::to_string).collect();
    if !errors.is_empty() {
        return Err(Error::load(errors.join("; ")));
    }

    let visited = || result.applied.iter().chain(&result.skipped);
    let allowed = Patterns::new(allow_unused, visited().chain(&result.unused).map(|it| &**it))?;
    // Burn lists a norm's `weight` as unused even when its adapter has loaded that as `gamma`.
    let renamed: HashSet<_> = visited().filter_map(|path| pytorch_norm_key(path)).collect();
    let mut unused = result.unused.clone();
    unused.retain(|name| !renamed.contains(name) && !allowed.cover(name));
    if !unused.is_empty() {
        check_unused(store, &result.applied, &mut unused)?;
    }

    let names = || unused.iter().map(String::as_str);
    let wanted = result.missing.iter().map(|(path, _)| &**path);
    let remedy = unsupported_scheme(names()).or_else(|| prefix::remedy(wanted, names()));
    let missing = result.missing.iter().map(|(path, _)| path.clone()).collect();
    Ok((model, Filled::of_paths(visited(), missing, unused, remedy)))
}

/// Drops the harmless ones, and refuses those beside a weight in integers. A store applies no
/// scale.
fn check_unused(
    store: &mut impl ModuleStore,
    applied: &[String],
    unused: &mut Vec<String>,
) -> Result<(), Error> {
    let tensors = store.get_all_snapshots().map_err(Error::load)?;
    let is_quantized = |name: &&String| {
        let is_integer =
            tensors.get(*name).is_some_and(|it| it.dtype.is_int() || it.dtype.is_uint());
        is_integer && split(name).1.contains("weight")
    };
    let quantized: HashMap<_, _> =
        applied.iter().filter(is_quantized).map(|name| (split(name).0, name)).collect();
    unused.retain(|name| {
        !tensors.get(name).is_some_and(|it| is_harmless(name, &it.shape, !quantized.is_empty()))
    });
    for name in unused {
        if let Some(weight) = modules_above(name).find_map(|module| quantized.get(module)) {
            return Err(Error::load(refusal(format!(
                "`{weight}` is quantized, and a store ignores `{name}`; use `Checkpoint::open`"
            ))));
        }
    }
    Ok(())
}

/// Why a store with these keys may have refused the model.
fn diagnose<B: Backend>(keys: &[String], model: &impl Module<OffloadBackend<B>>) -> Option<String> {
    let inventory = Inventory::of(model, Padding::None);
    let (paths, known): (HashSet<_>, HashSet<_>) =
        (inventory.paths().collect(), keys.iter().map(String::as_str).collect());
    let unused = || keys.iter().map(String::as_str).filter(|key| !paths.contains(key));
    let wanted = inventory.paths().filter(|path| !known.contains(path));
    unsupported_scheme(unused()).or_else(|| prefix::remedy(wanted, unused()))
}
