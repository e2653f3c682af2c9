//! The models that share a runtime, and their groups' weights on the host.

mod caching;
mod host_group;
mod requirements;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) use host_group::{HostGroup, Member};
pub use requirements::Requirements;

use super::state::RegisteredGroup;
use crate::engine::{Engine, GroupId, GroupSpec, ModelId};
use crate::storage::{HostWeight, Pinning};
use crate::tensor::DType;
use crate::{Error, ModelReport};

/// An op's input counts as new work when it is this many times the largest that its group has had.
const SURPRISING_GROWTH: u64 = 2;

pub struct GroupContents {
    pub name: String,
    /// Each with its path.
    pub weights: Vec<(String, Arc<HostWeight>)>,
    pub is_table: bool,
    /// The most that one op is expected to expand.
    pub scratch_bytes: u64,
}

pub struct ModelContents {
    pub name: String,
    pub groups: Vec<GroupContents>,
    /// The size of the weights that never leave the device, without padding and with it.
    pub kept_data_bytes: u64,
    pub kept_bytes: u64,
    /// The type that its quantized weights are expanded to.
    pub float: DType,
    pub has_native_storage: bool,
    pub unused_tensors: Vec<String>,
}

#[derive(Default)]
pub(super) struct Registry {
    models: BTreeMap<ModelId, ModelRecord>,
    groups: BTreeMap<GroupId, GroupRecord>,
    last_model: u64,
    /// The weights of all models that never leave the device.
    kept_bytes: u64,
    /// The count of plans when the caches last followed one.
    cached_for_plan: u64,
}

struct ModelRecord {
    name: String,
    kept_data_bytes: u64,
    kept_bytes: u64,
    group_count: usize,
    streamed_bytes: u64,
    has_native_storage: bool,
    unused_tensors: Vec<String>,
}

struct GroupRecord {
    model: ModelId,
    spec: GroupSpec,
    scratch_bytes: u64,
    on_host: Arc<HostGroup>,
    /// The size of the inputs that its ops are known to get.
    known_input: Option<u64>,
}

/// Where the groups' bytes are on the host.
#[derive(Default)]
pub(super) struct Tiers {
    pub pinned: u64,
    pub refused: u64,
    pub disk: u64,
    pub spilled: u64,
    /// The weights that every step copies in.
    pub streamed: u64,
    /// The part of them that lossless packing would shrink.
    pub packable: u64,
    pub reads_every_step: bool,
}

impl Registry {
    /// Adds the model here and to the engine, unless a fixed `budget` is too small for it.
    pub fn add(
        &mut self,
        model: &ModelContents,
        budget: Option<u64>,
        engine: &mut Engine,
    ) -> Result<(ModelId, Vec<RegisteredGroup>), Error> {
        let on_host = Vec::from_iter(model.groups.iter().map(|it| Arc::new(HostGroup::new(it))));
        let spec = |(group, on_host): (&GroupContents, &Arc<HostGroup>)| GroupSpec {
            bytes: on_host.device_bytes(),
            is_table: group.is_table,
        };
        let specs = Vec::from_iter(model.groups.iter().zip(&on_host).map(spec));
        let needed_whole = specs.iter().zip(&model.groups).filter(|(spec, _)| !spec.is_table);
        let largest = needed_whole.map(|(spec, group)| (spec.bytes, group.name.clone())).max();
        let scratch_bytes = model.groups.iter().map(|it| it.scratch_bytes).max().unwrap_or(0);
        self.requirements(budget)
            .and(model.kept_bytes, scratch_bytes, largest.unwrap_or_default())
            .check()?;

        self.last_model += 1;
        self.kept_bytes += model.kept_bytes;
        let id = ModelId(self.last_model);
        let record = ModelRecord {
            name: model.name.clone(),
            kept_data_bytes: model.kept_data_bytes,
            kept_bytes: model.kept_bytes,
            group_count: specs.len(),
            streamed_bytes: 0,
            has_native_storage: model.has_native_storage,
            unused_tensors: model.unused_tensors.clone(),
        };
        self.models.insert(id, record);
        let groups = Vec::from_iter(engine.add_model(id, &specs).into_iter().zip(on_host));
        for (((group, on_host), spec), contents) in
            groups.iter().cloned().zip(specs).zip(&model.groups)
        {
            let scratch_bytes = contents.scratch_bytes;
            self.groups.insert(
                group,
                GroupRecord { model: id, spec, scratch_bytes, on_host, known_input: None },
            );
        }
        Ok((id, groups))
    }

    pub fn remove_model(&mut self, model: ModelId) {
        self.kept_bytes -= self.models.remove(&model).map_or(0, |it| it.kept_bytes);
    }

    pub fn remove_group(&mut self, group: GroupId) {
        self.groups.remove(&group);
    }

    pub fn kept_bytes(&self) -> u64 {
        self.kept_bytes
    }

    pub fn group_bytes(&self, group: GroupId) -> u64 {
        self.groups[&group].spec.bytes
    }

    /// What all groups would take on the device.
    pub fn device_bytes(&self) -> u64 {
        self.groups.values().map(|it| it.spec.bytes).sum()
    }

    /// What they would take in RAM.
    pub fn host_bytes(&self) -> u64 {
        self.groups.values().map(|it| it.on_host.bytes()).sum()
    }

    pub fn host_group(&self, group: GroupId) -> &HostGroup {
        &self.groups[&group].on_host
    }

    /// Counts `bytes` of a group as sent to the device.
    pub fn note_streamed(&mut self, group: GroupId, bytes: u64) {
        let model = self.models.get_mut(&self.groups[&group].model);
        model.expect("a model outlives its groups").streamed_bytes += bytes;
    }

    pub fn requirements(&self, budget: Option<u64>) -> Requirements {
        let needed_whole = self.groups.values().filter(|record| !record.spec.is_table);
        let largest = needed_whole.map(|record| (record.spec.bytes, record.on_host.name())).max();
        let largest = largest.map(|(bytes, name)| (bytes, name.to_string())).unwrap_or_default();
        let scratch_bytes = self.groups.values().map(|it| it.scratch_bytes).max().unwrap_or(0);
        Requirements { budget, kept_bytes: self.kept_bytes, scratch_bytes, largest }
    }

    /// If an op's input is new work for one of its groups, returns the number of groups in that
    /// group's model.
    pub fn note_input(&mut self, groups: &[GroupId], input_bytes: u64) -> Option<usize> {
        let mut group_count = None;
        for group in groups {
            let record = self.groups.get_mut(group).expect("a requested group is registered");
            if record.known_input.is_none_or(|known| input_bytes > SURPRISING_GROWTH * known) {
                record.known_input = Some(input_bytes);
                group_count = Some(self.models[&record.model].group_count);
            }
        }
        group_count
    }

    /// Spends `capacity` bytes of RAM by the engine's latest plan. A resident group needs no copy
    /// there, and groups that stream on every step come before those of models that run once.
    pub fn plan_caches(&mut self, engine: &Engine, capacity: u64) {
        let plans = engine.counters().plans;
        if std::mem::replace(&mut self.cached_for_plan, plans) == plans {
            return;
        }
        let (mut looping, mut others, mut in_memory) = (Vec::new(), Vec::new(), 0);
        for (&id, GroupRecord { on_host, .. }) in &self.groups {
            in_memory += on_host.bytes() - on_host.file_bytes();
            if engine.is_resident(id) {
                on_host.set_cached(false);
            } else if engine.is_in_cycle(id) {
                looping.push(&**on_host);
            } else {
                others.push(&**on_host);
            }
        }
        caching::spread(&others, caching::spread(&looping, capacity.saturating_sub(in_memory)));
    }

    pub fn model_reports(&self, engine: &Engine) -> Vec<ModelReport> {
        let report = |(&id, model): (&ModelId, &ModelRecord)| {
            let mut report = ModelReport {
                name: model.name.clone(),
                model_bytes: model.kept_data_bytes,
                stored_bytes: model.kept_data_bytes,
                saturated_values: 0,
                kept_bytes: model.kept_bytes,
                resident_bytes: 0,
                offloaded_bytes: 0,
                host_bytes: 0,
                streamed_bytes: model.streamed_bytes,
                groups: 0,
                unused_tensors: model.unused_tensors.clone(),
            };
            for (&group, record) in self.groups.iter().filter(|(_, record)| record.model == id) {
                for member in record.on_host.members() {
                    report.model_bytes += member.weight().form().ordinary_bytes().0;
                    report.stored_bytes += member.weight().form().stored_bytes();
                    report.saturated_values += member.weight().saturated;
                    report.host_bytes += member.pages().map_or(0, |_| member.bytes());
                }
                report.groups += 1;
                match engine.is_resident(group) {
                    true => report.resident_bytes += record.spec.bytes,
                    false => report.offloaded_bytes += record.spec.bytes,
                }
            }
            report
        };
        self.models.iter().map(report).collect()
    }

    pub fn tiers(&self, engine: &Engine) -> Tiers {
        let mut tiers = Tiers::default();
        for (&id, GroupRecord { model, on_host, .. }) in &self.groups {
            for member in on_host.members() {
                let (pages, bytes) = (member.pages(), member.bytes());
                tiers.spilled += if member.weight().is_spilled() { bytes } else { 0 };
                match pages.as_ref().map(|pages| pages.pinning()) {
                    Some(Some(Pinning::Pinned { .. })) => tiers.pinned += bytes,
                    Some(Some(Pinning::Refused)) => tiers.refused += bytes,
                    Some(_) => {}
                    None => tiers.disk += bytes,
                }
                if engine.is_in_cycle(id) && !engine.is_resident(id) {
                    tiers.streamed += bytes;
                    if self.models[model].has_native_storage
                        && member.weight().suits_lossless_packing()
                    {
                        tiers.packable += bytes;
                    }
                    tiers.reads_every_step |= pages.is_none() && !on_host.is_cached();
                }
            }
        }
        tiers
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::OffloadConfig;
    use crate::storage::{Host, WeightStore};
    use crate::tensor::Padding;

    /// With one group of `bytes`, beside ten that are kept.
    fn model(bytes: usize) -> ModelContents {
        let mut store =
            WeightStore::new(Host::new(&OffloadConfig::new()).unwrap(), Padding::None, 0);
        let weight = store.store("weight", [bytes].into(), DType::U8, &vec![0; bytes]).unwrap();
        let weights = vec![("weight".to_owned(), Arc::new(weight))];
        ModelContents {
            name: "model".to_owned(),
            groups: vec![GroupContents {
                name: "weight".to_owned(),
                weights,
                is_table: false,
                scratch_bytes: 0,
            }],
            kept_data_bytes: 10,
            kept_bytes: 10,
            float: DType::F32,
            has_native_storage: true,
            unused_tensors: Vec::new(),
        }
    }

    #[test]
    fn a_model_that_the_budget_cannot_cover_leaves_no_trace() {
        let (mut registry, mut engine) = (Registry::default(), Engine::default());
        registry.add(&model(80), Some(100), &mut engine).unwrap();
        let refusal = registry.add(&model(81), Some(100), &mut engine).map(drop);
        assert!(matches!(
            refusal,
            Err(Error::BudgetTooSmall { kept_bytes: 20, weight_bytes: 81, .. })
        ));
        assert_eq!((registry.kept_bytes(), registry.device_bytes()), (10, 80));
    }

    #[test]
    fn an_input_is_new_work_at_first_and_once_it_has_more_than_doubled() {
        let mut registry = Registry::default();
        let (_, groups) = registry.add(&model(8), None, &mut Engine::default()).unwrap();
        let is_new =
            [100, 200, 201].map(|bytes| registry.note_input(&[groups[0].0], bytes).is_some());
        assert_eq!(is_new, [true, false, true]);
    }
}
