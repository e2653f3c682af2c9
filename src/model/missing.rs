//! Refuses a model whose parameters a load has not all filled.

use std::collections::HashMap;

use burn_backend::Backend;
use burn_offload_core::grouping::Patterns;
use burn_offload_core::model::Filled;

use super::inventory::{Entry, Holds, Inventory};
use crate::Error;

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
    filled.refuse_missing(missing, allowed, doubts)
}
