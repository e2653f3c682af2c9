//! The models that share a runtime, and the claims that free their memory when they are dropped.

use std::sync::Arc;
use std::thread;

use burn_backend::Backend;

use super::cargo::{Cargo, Item};
use super::{Home, Runtime, State, Weight};
use crate::engine::{Engine, GroupId, GroupSpec, ModelId};
use crate::{Error, MemorySize};

pub(crate) struct GroupContents<B: Backend> {
    pub name: String,
    /// Each with its path.
    pub weights: Vec<(String, Arc<Weight<B>>)>,
    pub is_table: bool,
    /// The most that one op is expected to expand.
    pub scratch_bytes: u64,
}

pub(crate) struct ModelContents<B: Backend> {
    pub name: String,
    pub groups: Vec<GroupContents<B>>,
    /// The kept weights' own size, and their size on the device.
    pub kept_data_bytes: u64,
    pub kept_bytes: u64,
    pub has_native_storage: bool,
    pub unused_tensors: Vec<String>,
}

pub(super) struct ModelRecord {
    pub name: String,
    pub kept_data_bytes: u64,
    pub kept_bytes: u64,
    pub group_count: usize,
    pub has_native_storage: bool,
    pub unused_tensors: Vec<String>,
}

pub(super) struct GroupRecord {
    pub model: ModelId,
    pub spec: GroupSpec,
    pub scratch_bytes: u64,
    pub cargo: Arc<Cargo>,
    /// The size of the inputs that its ops are known to get.
    pub known_input: Option<u64>,
}

/// What a budget has to cover, whatever the plan.
#[derive(Clone, Debug, Default)]
pub(crate) struct Commitments {
    /// Absent when it is automatic.
    pub budget: Option<u64>,
    pub kept_bytes: u64,
    pub scratch_bytes: u64,
    /// The size and name of the largest group that is needed whole.
    pub largest: (u64, String),
}

impl Commitments {
    pub fn and(&self, kept_bytes: u64, scratch_bytes: u64, largest: (u64, String)) -> Self {
        Self {
            budget: self.budget,
            kept_bytes: self.kept_bytes + kept_bytes,
            scratch_bytes: self.scratch_bytes.max(scratch_bytes),
            largest: if largest.0 >= self.largest.0 { largest } else { self.largest.clone() },
        }
    }

    pub fn smallest_budget(&self) -> u64 {
        self.kept_bytes + self.scratch_bytes + self.largest.0
    }

    pub fn check(&self) -> Result<(), Error> {
        match self.budget {
            Some(budget_bytes) if budget_bytes < self.smallest_budget() => {
                Err(Error::BudgetTooSmall {
                    budget_bytes,
                    weight: self.largest.1.clone(),
                    weight_bytes: self.largest.0,
                    kept_bytes: self.kept_bytes,
                    scratch_bytes: self.scratch_bytes,
                    smallest_budget: MemorySize::at_least(self.smallest_budget()),
                })
            }
            _ => Ok(()),
        }
    }
}

/// The plan that a model would start with.
pub(crate) struct Preview {
    pub budget_bytes: u64,
    pub window_bytes: u64,
    pub resident: Vec<bool>,
}

impl<B: Backend> State<B> {
    pub(super) fn commitments(&self, budget: Option<u64>) -> Commitments {
        let needed_whole = self.groups.values().filter(|record| !record.spec.is_table);
        let largest = needed_whole.map(|record| (record.spec.bytes, &record.cargo.name)).max();
        let largest = largest.map(|(bytes, name)| (bytes, name.to_string())).unwrap_or_default();
        let scratch_bytes = self.groups.values().map(|it| it.scratch_bytes).max().unwrap_or(0);
        Commitments { budget, kept_bytes: self.kept_bytes, scratch_bytes, largest }
    }
}

impl<B: Backend> Runtime<B> {
    pub fn commitments(&self) -> Commitments {
        let state = self.state.lock();
        state.commitments(state.budget.fixed())
    }

    /// Plans for a model as if it alone were looping, in the order of `specs`. `joined` is what
    /// the budget must cover with it.
    pub fn preview(&self, specs: &[GroupSpec], joined: &Commitments) -> Preview {
        let state = self.state.lock();
        let held = state.kept_bytes + state.block_bytes;
        let prospect = state.budget.prospect(self.transport.memory(), held);
        let set_aside = joined.kept_bytes + joined.scratch_bytes;
        let mut engine = Engine::new(0, state.engine.streaming());
        drop(state);

        let groups = engine.add_model(ModelId(0), specs);
        let budget_bytes = prospect.unwrap_or(set_aside + engine.least_streaming_budget());
        engine.set_budget(budget_bytes.saturating_sub(set_aside));
        let resident = groups.into_iter().map(|group| engine.is_resident(group)).collect();
        Preview { budget_bytes, window_bytes: engine.window_bytes(), resident }
    }

    /// Gives the weights their homes, and makes room for those that the caller will keep.
    pub fn register(
        self: &Arc<Self>,
        model: ModelContents<B>,
    ) -> Result<Arc<ModelClaim<B>>, Error> {
        let (specs, cargoes): (Vec<_>, Vec<_>) = model.groups.iter().map(pack).unzip();
        let needed_whole = std::iter::zip(&specs, &model.groups).filter(|(spec, _)| !spec.is_table);
        let largest = needed_whole.map(|(spec, group)| (spec.bytes, group.name.clone())).max();
        let scratch_bytes = model.groups.iter().map(|it| it.scratch_bytes).max().unwrap_or(0);

        let (id, groups) = self.between_ops(|state| {
            let commitments = state.commitments(state.budget.fixed());
            commitments
                .and(model.kept_bytes, scratch_bytes, largest.unwrap_or_default())
                .check()?;
            state.totals.models += 1;
            let id = ModelId(state.totals.models);
            let record = ModelRecord {
                name: model.name.clone(),
                kept_data_bytes: model.kept_data_bytes,
                kept_bytes: model.kept_bytes,
                group_count: specs.len(),
                has_native_storage: model.has_native_storage,
                unused_tensors: model.unused_tensors.clone(),
            };
            state.models.insert(id, record);
            let groups = state.engine.add_model(id, &specs);
            for (index, &group) in groups.iter().enumerate() {
                let record = GroupRecord {
                    model: id,
                    spec: specs[index],
                    scratch_bytes: model.groups[index].scratch_bytes,
                    cargo: cargoes[index].clone(),
                    known_input: None,
                };
                state.groups.insert(group, record);
            }
            state.reset_scratch();
            state.kept_bytes += model.kept_bytes;
            if state.groups.values().map(|it| it.cargo.bytes()).sum::<u64>()
                > self.host.ledger.capacity()
            {
                state.engine.expect_slow_reads();
            }
            self.apply_budget(state);
            self.carry_out_quietly(state);
            state.note_peak();
            Ok::<_, Error>((id, groups))
        })?;

        let claim = Arc::new(ModelClaim { runtime: self.clone(), id });
        for ((id, contents), cargo) in groups.into_iter().zip(model.groups).zip(cargoes) {
            let group = Arc::new(GroupClaim { model: claim.clone(), id });
            for ((path, weight), item) in contents.weights.into_iter().zip(&cargo.items) {
                let (form, offset) = (item.weight.form().clone(), item.offset);
                let scratch_bytes = form.scratch_bytes(self.float_dtype());
                weight.settle(Home {
                    group: group.clone(),
                    offset,
                    form,
                    scratch_bytes,
                    path: path.into(),
                });
            }
        }
        Ok(claim)
    }

    /// Fusion skips a tensor's drop on a panicking thread, which would strand its memory.
    fn clean_up(&self, change: impl FnOnce(&mut State<B>) + Send) {
        let clean_up = || change(&mut self.state.lock());
        if thread::panicking() {
            thread::scope(|scope| drop(scope.spawn(clean_up).join()));
        } else {
            clean_up();
        }
    }
}

/// Lays a group's weights end to end.
fn pack<B: Backend>(group: &GroupContents<B>) -> (GroupSpec, Arc<Cargo>) {
    let mut bytes = 0;
    let mut place = |weight: &Weight<B>| {
        let offset = bytes;
        bytes += weight.host().form().device_bytes();
        Arc::new(Item { offset, weight: weight.host().clone(), cache: Default::default() })
    };
    let items = group.weights.iter().map(|(_, weight)| place(weight)).collect();
    let cargo = Cargo { name: group.name.as_str().into(), items };
    (GroupSpec { bytes, is_table: group.is_table }, Arc::new(cargo))
}

/// Held by a model's weights. It keeps the runtime alive.
pub(crate) struct ModelClaim<B: Backend> {
    pub(super) runtime: Arc<Runtime<B>>,
    id: ModelId,
}

impl<B: Backend> Drop for ModelClaim<B> {
    fn drop(&mut self) {
        self.runtime.clean_up(|state| {
            state.kept_bytes -= state.models.remove(&self.id).map_or(0, |model| model.kept_bytes);
            state.reset_scratch();
            self.runtime.apply_budget(state);
            self.runtime.carry_out_quietly(state);
        });
    }
}

/// Held by a group's weights, and by leases on it.
pub(super) struct GroupClaim<B: Backend> {
    pub model: Arc<ModelClaim<B>>,
    pub id: GroupId,
}

impl<B: Backend> Drop for GroupClaim<B> {
    fn drop(&mut self) {
        let runtime = &self.model.runtime;
        runtime.clean_up(|state| {
            state.engine.remove_group(self.id);
            runtime.carry_out_quietly(state);
            state.groups.remove(&self.id);
        });
    }
}
