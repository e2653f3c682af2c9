//! What a front end holds for a registered model. Dropping the last handle to a model or a group
//! frees its memory.

use std::sync::Arc;

use super::registry::HostGroup;
use super::state::RegisteredGroup;
use super::{ModelContents, Runtime};
use crate::device::Tensor;
use crate::engine::{GroupId, ModelId};
use crate::grouping::Unit;
use crate::storage::{Form, HostWeight};

/// Held by a model's weights. It keeps the runtime alive.
pub struct ModelHandle<T: Tensor> {
    runtime: Arc<Runtime<T>>,
    id: ModelId,
}

impl<T: Tensor> Drop for ModelHandle<T> {
    fn drop(&mut self) {
        self.runtime.change_on_drop(|state| state.remove_model(self.id));
    }
}

/// Held by a group's weights, and by leases on it.
pub(super) struct GroupHandle<T: Tensor> {
    model: Arc<ModelHandle<T>>,
    id: GroupId,
    on_host: Arc<HostGroup>,
}

impl<T: Tensor> GroupHandle<T> {
    pub fn id(&self) -> GroupId {
        self.id
    }

    pub fn runtime(&self) -> &Runtime<T> {
        &self.model.runtime
    }
}

impl<T: Tensor> Drop for GroupHandle<T> {
    fn drop(&mut self) {
        self.runtime().change_on_drop(|state| state.remove_group(self.id));
    }
}

/// A weight's place in a runtime.
pub struct Registration<T: Tensor> {
    group: Arc<GroupHandle<T>>,
    /// From the start of the group.
    offset: u64,
    weight: Arc<HostWeight>,
    scratch_bytes: u64,
    path: Arc<str>,
    /// The smallest part of it that can move by itself.
    unit: Unit,
}

/// A model's handle, and a registration for each weight of its groups, in their order.
pub type Registered<T> = (Arc<ModelHandle<T>>, Vec<Registration<T>>);

pub(super) fn of_model<T: Tensor>(
    runtime: &Arc<Runtime<T>>,
    id: ModelId,
    groups: Vec<RegisteredGroup>,
    contents: &ModelContents,
) -> Registered<T> {
    let (model, mut weights) = (Arc::new(ModelHandle { runtime: runtime.clone(), id }), Vec::new());
    let is_copied_out = runtime.capabilities.tensors_outlive_leases;
    for ((id, on_host), listed) in groups.into_iter().zip(&contents.groups) {
        let group = Arc::new(GroupHandle { model: model.clone(), id, on_host });
        let members = listed.weights.iter().zip(group.on_host.members()).enumerate();
        weights.extend(members.map(|(place, ((path, weight), member))| Registration {
            group: group.clone(),
            offset: member.offset(),
            weight: weight.clone(),
            scratch_bytes: weight.form().op_bytes(contents.float, is_copied_out),
            path: path.as_str().into(),
            unit: if listed.divisible == Some(place) { listed.demand.unit } else { Unit::Whole },
        }));
    }
    (model, weights)
}

impl<T: Tensor> Registration<T> {
    pub fn path(&self) -> &Arc<str> {
        &self.path
    }

    pub fn shares_runtime_with(&self, other: &Self) -> bool {
        std::ptr::eq(self.runtime(), other.runtime())
    }

    /// Whether the weight's device memory is reused under any tensor that still points to it.
    pub fn is_overwritten_in_place(&self) -> bool {
        self.runtime().capabilities.copies_in_place
    }

    pub fn host(&self) -> &Arc<HostWeight> {
        &self.weight
    }

    /// Whether it can move in slices or tiles.
    pub fn is_divisible(&self) -> bool {
        self.unit != Unit::Whole
    }

    /// Whether leasing it would go beyond the budget.
    pub fn is_in_oversized_group(&self) -> bool {
        self.group.on_host.is_oversized()
    }

    pub fn count_lookup(&self, bytes: u64) {
        self.runtime().state.lock().note_lookup(self.group.id, bytes);
    }

    /// Counts a short-lived copy of the weight outside the budget.
    pub fn count_temporary_copy(&self) {
        self.runtime().state.lock().stats().made_temporary_copy();
    }

    /// Whether its group has no other weight.
    pub(super) fn is_alone(&self) -> bool {
        self.group.on_host.members().len() == 1
    }

    pub(super) fn is_table(&self) -> bool {
        self.unit == Unit::Rows
    }

    /// For a group that holds one slice of this weight.
    pub(super) fn of_slice(&self, (id, on_host): RegisteredGroup) -> Self {
        let (weight, path) = (on_host.members()[0].weight().clone(), on_host.name().clone());
        Self {
            group: Arc::new(GroupHandle { model: self.group.model.clone(), id, on_host }),
            offset: 0,
            scratch_bytes: weight.form().scratch_bytes(weight.layout().dtype),
            weight,
            path,
            unit: Unit::Whole,
        }
    }

    pub(super) fn runtime(&self) -> &Runtime<T> {
        self.group.runtime()
    }

    pub(super) fn group(&self) -> &Arc<GroupHandle<T>> {
        &self.group
    }

    pub(super) fn offset(&self) -> u64 {
        self.offset
    }

    pub(super) fn form(&self) -> &Form {
        self.weight.form()
    }

    pub(super) fn scratch_bytes(&self) -> u64 {
        self.scratch_bytes
    }
}
