//! Refuses a model whose parameters a load has not all filled.

use std::collections::HashMap;

use burn_backend::Backend;
use burn_offload_core::error::NewError;
use burn_offload_core::grouping::Patterns;

use super::inventory::{Entry, Holds, Inventory};
use super::source::Filled;
use crate::Error;

const USUAL_REMEDY: &str =
    "remap its keys, or name weights that should start fresh with `ModelOptions::allow_missing`";

/// `doubts` says, by path, why a parameter was not given the value of another with its id.
pub(super) fn check<B: Backend>(
    inventory: &Inventory<B>,
    filled: &Filled,
    doubts: &HashMap<String, String>,
    allowed: &Patterns,
) -> Result<(), Error> {
    let is_missing = |entry: &&Entry<B>| match entry.holds {
        Holds::Nothing => true,
        // Its initialiser ran before the load, so only the source knows.
        Holds::DeviceTensor => filled.missing.contains(&entry.path),
        Holds::HostWeight(_) | Holds::OffloadedWeight => false,
    };
    let missing = inventory.0.iter().filter(is_missing).map(|entry| &entry.path);
    let paths: Vec<_> = missing.filter(|path| !allowed.cover(path)).cloned().collect();
    let Some(first) = paths.first() else { return Ok(()) };
    let remedy = filled.remedy.as_ref().or(doubts.get(first)).map_or(USUAL_REMEDY, |it| it);
    Err(Error::missing_weights(paths, remedy.to_owned()))
}
