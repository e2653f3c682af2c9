//! The budget that a language model gets if none is named.

use burn_offload_core::MemorySize;
use burn_offload_core::dry_run::{DryRun, WeightPlan};

/// A third of the model, unless its largest weight asks for more, and all of a draft. In whole MiB.
pub fn default_budget(sizes: &DryRun, draft: Option<DryRun>) -> MemorySize {
    let largest = sizes.weights.iter().map(|it| room_for(it) + it.bytes / 4).max().unwrap_or(0);
    let bytes = (sizes.model_bytes / 3).max(largest).max(sizes.smallest_budget_bytes);
    MemorySize::bytes((bytes + draft.map_or(0, |it| it.model_bytes)).next_multiple_of(1 << 20))
}

/// A packed weight is on the device beside its expansion.
fn room_for(weight: &WeightPlan) -> u64 {
    weight.bytes + if weight.stored_bytes < weight.bytes { weight.stored_bytes } else { 0 }
}
