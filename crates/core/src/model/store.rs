//! Accounts for what one of Burn's stores has put into a model, and for what it has left over.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use super::{Filled, prefix, pytorch_norm_key};
use crate::Error;
use crate::error::NewError;
use crate::grouping::Patterns;
use crate::storage::names::{is_harmless, modules_above, split, unsupported_scheme};
use crate::storage::refusal;

/// The lists of Burn's `ApplyResult`.
pub struct StoreResult {
    pub applied: Vec<String>,
    pub skipped: Vec<String>,
    pub missing: Vec<String>,
    pub unused: Vec<String>,
    pub errors: Vec<String>,
}

/// What a store says of one of its tensors.
pub struct StoreEntry {
    pub shape: Vec<usize>,
    pub is_integer: bool,
}

type Entries = HashMap<String, StoreEntry>;

impl StoreResult {
    /// `entries` is called only if some tensors are unused.
    pub fn into_filled(
        self,
        allow_unused: &[String],
        entries: impl FnOnce() -> Result<Entries, Error>,
    ) -> Result<Filled, Error> {
        let Self { applied, skipped, missing, mut unused, errors } = self;
        if !errors.is_empty() {
            return Err(Error::load(errors.join("; ")));
        }
        let visited = || applied.iter().chain(&skipped);
        let allowed = Patterns::new(allow_unused, visited().chain(&unused).map(String::as_str))?;
        // Burn lists a norm's `weight` as unused even when its adapter has loaded that as `gamma`.
        let renamed: HashSet<_> = visited().filter_map(|path| pytorch_norm_key(path)).collect();
        unused.retain(|name| !renamed.contains(name) && !allowed.cover(name));
        if !unused.is_empty() {
            check_unused(&entries()?, &applied, &mut unused)?;
        }
        let remedy = remedy(missing.iter().map(String::as_str), unused.iter().map(String::as_str));
        Ok(Filled::of_paths(visited(), missing.into_iter().collect(), unused, remedy))
    }
}

/// The error for a store with these `keys` that has refused a model with these `paths`.
pub fn store_refusal(cause: impl Display, keys: &[String], paths: &[&str]) -> Error {
    let own: HashSet<_> = paths.iter().copied().collect();
    let known: HashSet<_> = keys.iter().map(String::as_str).collect();
    let unused = keys.iter().map(String::as_str).filter(|key| !own.contains(key));
    match remedy(paths.iter().copied().filter(|path| !known.contains(path)), unused) {
        Some(remedy) => Error::load(format_args!("{cause}; {remedy}")),
        None => Error::load(cause),
    }
}

fn remedy<'a>(
    wanted: impl Iterator<Item = &'a str>,
    unused: impl Iterator<Item = &'a str> + Clone,
) -> Option<String> {
    unsupported_scheme(unused.clone()).or_else(|| prefix::remedy(wanted, unused))
}

/// Drops the harmless ones, and refuses those beside a weight in integers. A store applies no
/// scale.
fn check_unused(
    entries: &Entries,
    applied: &[String],
    unused: &mut Vec<String>,
) -> Result<(), Error> {
    let is_quantized = |name: &&String| {
        entries.get(*name).is_some_and(|it| it.is_integer) && split(name).1.contains("weight")
    };
    let quantized: HashMap<_, _> =
        applied.iter().filter(is_quantized).map(|name| (split(name).0, name)).collect();
    unused.retain(|name| {
        !entries.get(name).is_some_and(|it| is_harmless(name, &it.shape, !quantized.is_empty()))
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
