//! What offloading a model would do, told before any weight is loaded.

use std::collections::HashMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::MemorySize;
use crate::device::Tensor;
use crate::grouping::{Choices, Unit, WeightInfo, ancestry, originals, parent};
use crate::runtime::Runtime;
use crate::size::Rounded;
use crate::storage::Form;

/// The printed table goes down to modules such as `layers.3`.
const DOTS_SHOWN: usize = 1;

/// A model's sizes, and where its weights would go. It prints as a table.
///
/// It counts parameters and running statistics. A plain `Tensor` field, such as a rotary table,
/// is invisible to Burn's visitors: it stays on the device, outside the budget.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DryRun {
    /// The model's name.
    pub name: String,
    /// Its size, with tied weights counted once.
    pub model_bytes: u64,
    /// The same in its storage format. For lossless packing this is an estimate, which takes the
    /// values to be bf16 ones of the usual spread.
    pub stored_bytes: u64,
    /// The budget that was planned for.
    pub budget_bytes: u64,
    /// The least budget that would be accepted, with the models that are loaded already.
    /// `Embedding` tables do not count, since a lookup needs only rows. A matrix counts as one
    /// tile, and a stack of matrices as one slice. On Burn 0.22 all count whole, as `val()` takes
    /// them; a model that uses the explicit ops can have less.
    pub smallest_budget_bytes: u64,
    /// The device memory that streamed weights would take turns in.
    pub window_bytes: u64,
    /// The part of the budget that packed weights would be expanded into.
    pub scratch_bytes: u64,
    /// Every module that has weights below it, outer before inner.
    pub modules: Vec<ModuleSize>,
    /// Every weight, in the order of declaration.
    pub weights: Vec<WeightPlan>,
}

/// A module's part of a [`DryRun`]. A tied weight counts where it is first declared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModuleSize {
    /// Its path.
    pub path: String,
    /// The stored size of all weights below it.
    pub bytes: u64,
    /// The part that would stay on the device.
    pub device_bytes: u64,
}

/// A weight's part of a [`DryRun`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WeightPlan {
    /// Its path.
    pub path: String,
    /// Its size.
    pub bytes: u64,
    /// Its size in the storage format, which is smaller if it would be packed.
    pub stored_bytes: u64,
    /// Where it would start. The planner revises this once it has timed some steps.
    pub placement: Placement,
    /// The name of the group that it would travel in.
    pub group: Option<String>,
    /// The earlier weight that this one is tied to.
    pub tied_to: Option<String>,
}

/// Where a weight lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Placement {
    /// On the device for good.
    Kept,
    /// On the device for as long as the plan has room for it.
    Resident,
    /// On the host, and copied in when it is used: whole, in slices or in tiles.
    Streamed,
    /// On the host, where rows are looked up in it.
    Lookup,
}

/// What `runtime` would do with a model of these weights.
pub fn describe<T: Tensor>(
    runtime: &Runtime<T>,
    name: String,
    entries: &[&WeightInfo],
    choices: Choices,
) -> DryRun {
    let others = runtime.requirements();
    let smallest_budget_bytes = choices.smallest_budget(&others);
    let arrangement = choices.pick(&others);
    let groups = &arrangement.groups;
    let preview = runtime.preview(&arrangement, others.kept_bytes + arrangement.kept_bytes);

    let mut placements = HashMap::new();
    for (group, resident) in groups.iter().zip(preview.resident) {
        let placement = match (resident, group.demand.unit == Unit::Rows) {
            (true, _) => Placement::Resident,
            (false, true) => Placement::Lookup,
            (false, false) => Placement::Streamed,
        };
        placements.extend(group.members.iter().map(|&member| (member, (placement, &group.name))));
    }
    let weights = entries.iter().enumerate().map(|(index, entry)| {
        let placed = placements.get(&entry.original);
        WeightPlan {
            path: entry.path.clone(),
            bytes: entry.data_bytes,
            stored_bytes: placed
                .and(entries[entry.original].form.as_ref())
                .map_or(entry.data_bytes, Form::stored_bytes),
            placement: placed.map_or(Placement::Kept, |(placement, _)| *placement),
            group: placed.map(|(_, group)| (*group).clone()),
            tied_to: (entry.original != index).then(|| entries[entry.original].path.clone()),
        }
    });
    let weights: Vec<_> = weights.collect();
    DryRun {
        name,
        model_bytes: originals(entries).map(|(_, entry)| entry.data_bytes).sum(),
        stored_bytes: originals(entries).map(|(index, _)| weights[index].stored_bytes).sum(),
        budget_bytes: preview.budget_bytes,
        smallest_budget_bytes,
        window_bytes: preview.window_bytes,
        scratch_bytes: preview.scratch_bytes,
        modules: modules(&weights),
        weights,
    }
}

fn modules(weights: &[WeightPlan]) -> Vec<ModuleSize> {
    let mut modules = Vec::new();
    let mut index_of = HashMap::new();
    for weight in weights.iter().filter(|weight| weight.tied_to.is_none()) {
        // A parameter at the top of the model is listed as a module of its own.
        let module = Some(parent(&weight.path)).filter(|it| !it.is_empty()).unwrap_or(&weight.path);
        for path in ancestry(module) {
            let index = *index_of.entry(path).or_insert_with(|| {
                modules.push(ModuleSize { path: path.to_owned(), ..ModuleSize::default() });
                modules.len() - 1
            });
            modules[index].bytes += weight.stored_bytes;
            if matches!(weight.placement, Placement::Kept | Placement::Resident) {
                modules[index].device_bytes += weight.stored_bytes;
            }
        }
    }
    modules
}

impl fmt::Display for DryRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.modules.iter().filter(|it| it.path.matches('.').count() <= DOTS_SHOWN);
        let width = shown.clone().map(|it| it.path.len()).fold(self.name.len(), usize::max);
        writeln!(f, "{:<width$} {:>11} {:>11} {:>11}", self.name, "size", "on device", "on host")?;
        for ModuleSize { path, bytes, device_bytes } in shown {
            let [size, device, host] = [*bytes, *device_bytes, bytes - device_bytes].map(Rounded);
            writeln!(f, "{path:<width$} {size:>11} {device:>11} {host:>11}")?;
        }
        let [size, budget, window] =
            [self.stored_bytes, self.budget_bytes, self.window_bytes].map(Rounded);
        writeln!(f, "{size} in all, under a budget of {budget} with a window of {window}.")?;
        if self.scratch_bytes > 0 {
            let [full, scratch] = [self.model_bytes, self.scratch_bytes].map(Rounded);
            writeln!(f, "That stands for {full}, and is expanded in {scratch} of scratch.")?;
        }
        let smallest = MemorySize::at_least(self.smallest_budget_bytes);
        writeln!(f, "The smallest budget that works is {smallest}.")?;
        f.write_str("Plain `Tensor` fields are not counted: no visitor sees them, and they stay on the device.")
    }
}
