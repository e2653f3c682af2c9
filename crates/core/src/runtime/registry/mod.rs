//! The models that share a runtime, and their groups' weights on the host.

mod caching;
mod contents;
mod host_group;
mod requirements;
mod totals;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

pub use contents::{GroupContents, ModelContents};
pub(super) use host_group::{HostGroup, Member};
pub use requirements::Requirements;
pub(super) use totals::Tiers;

use super::state::RegisteredGroup;
use crate::engine::{Engine, Family, GroupId, ModelId};
use crate::grouping::{Demand, Fit, specs};
use crate::storage::HostWeight;
use crate::{Error, ModelReport};
use caching::Caching;

/// An op's input counts as new work when it is this many times the largest that its group has had.
const SURPRISING_GROWTH: u64 = 2;

type GroupRecords = BTreeMap<GroupId, GroupRecord>;

#[derive(Default)]
pub(super) struct Registry {
    models: BTreeMap<ModelId, ModelRecord>,
    groups: GroupRecords,
    last_model: u64,
    /// The weights of all models that never leave the device.
    kept_bytes: u64,
    caching: Caching,
}

struct ModelRecord {
    name: String,
    kept_data_bytes: u64,
    kept_bytes: u64,
    group_count: usize,
    streamed_bytes: u64,
    has_native_storage: bool,
    unused_tensors: Vec<String>,
    /// The largest input that each family's ops have had. With this, an expert's first use does not
    /// count as new work if its siblings have had such inputs.
    known_inputs: HashMap<Option<Family>, u64>,
}

struct GroupRecord {
    model: ModelId,
    /// For a slice, this is the family of its whole weight.
    family: Option<Family>,
    demand: Demand,
    /// Whether its bytes are those of another group too. A tile is a slice.
    is_slice: bool,
    prefers_tiles: bool,
    on_host: Arc<HostGroup>,
    /// The largest input that its ops have had.
    known_input: Option<u64>,
}

impl Registry {
    /// Adds the model here and to the engine, unless a fixed `budget` is too small for it.
    pub fn add(
        &mut self,
        model: &ModelContents,
        budget: Option<u64>,
        engine: &mut Engine,
    ) -> Result<(ModelId, Vec<RegisteredGroup>), Error> {
        let named = || model.groups.iter().map(|group| (group.demand, &*group.name));
        self.requirements(budget).and(model.kept_bytes, named()).check()?;
        let specs = specs(named());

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
            known_inputs: HashMap::new(),
        };
        self.models.insert(id, record);
        let ids = engine.add_model(id, &specs).into_iter().zip(specs);
        let groups = ids.zip(&model.groups).map(|((group, spec), contents)| {
            let GroupContents { name, weights, demand, .. } = contents;
            let record = GroupRecord {
                model: id,
                family: spec.family,
                demand: *demand,
                is_slice: false,
                prefers_tiles: false,
                on_host: Arc::new(HostGroup::new(name, weights.iter().map(|it| &it.1))),
                known_input: None,
            };
            self.insert(group, record)
        });
        Ok((id, groups.collect()))
    }

    /// For a group that the engine has been told of.
    pub fn add_slice(
        &mut self,
        (whole, slice): (GroupId, GroupId),
        name: &str,
        weight: &Arc<HostWeight>,
    ) -> RegisteredGroup {
        let record = GroupRecord {
            demand: Demand::default(),
            is_slice: true,
            prefers_tiles: false,
            on_host: Arc::new(HostGroup::new(name, [weight].into_iter())),
            known_input: None,
            ..self.groups[&whole]
        };
        self.insert(slice, record)
    }

    pub fn remove_model(&mut self, model: ModelId) {
        self.kept_bytes -= self.models.remove(&model).map_or(0, |it| it.kept_bytes);
    }

    pub fn remove_group(&mut self, group: GroupId) {
        self.groups.remove(&group);
        self.caching.forget(group);
    }

    pub fn kept_bytes(&self) -> u64 {
        self.kept_bytes
    }

    pub fn group_bytes(&self, group: GroupId) -> u64 {
        self.host_group(group).device_bytes()
    }

    /// What all groups would take on the device.
    pub fn device_bytes(&self) -> u64 {
        self.wholes().map(|it| it.on_host.device_bytes()).sum()
    }

    /// What they would take in RAM.
    pub fn host_bytes(&self) -> u64 {
        self.wholes().map(|it| it.on_host.bytes()).sum()
    }

    pub fn demands(&self) -> impl Iterator<Item = Demand> {
        self.wholes().map(|it| it.demand)
    }

    /// The RAM of the weights that have no file to be read from.
    pub fn unbacked_bytes(&self) -> u64 {
        self.wholes().map(|it| it.on_host.bytes() - it.on_host.file_bytes()).sum()
    }

    /// Call [`follow_fit`](Self::follow_fit) afterwards.
    pub fn prefer_tiles(&mut self, group: GroupId, prefers_tiles: bool) {
        self.groups.get_mut(&group).expect("the group is registered").prefers_tiles = prefers_tiles;
    }

    /// Tells the engine and the ops which groups are oversized.
    pub fn follow_fit(&self, fit: &Fit, engine: &mut Engine) {
        for (&id, record) in &self.groups {
            let is_oversized = record.prefers_tiles || fit.is_oversized(record.demand);
            record.on_host.set_oversized(is_oversized);
            engine.set_oversized(id, is_oversized);
        }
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
        let named = self.wholes().map(|it| (it.demand, &**it.on_host.name()));
        Requirements { budget, ..Requirements::default() }.and(self.kept_bytes, named)
    }

    /// Records the size of an op's input. If that is new work for one of the op's groups, returns
    /// the number of groups in that group's model.
    pub fn note_input(
        &mut self,
        groups: &[GroupId],
        input_bytes: u64,
        engine: &Engine,
    ) -> Option<usize> {
        let is_new =
            |known: Option<u64>| known.is_none_or(|it| input_bytes > SURPRISING_GROWTH * it);
        let mut group_count = None;
        for &group in groups {
            let record = self.groups.get_mut(&group).expect("a requested group is registered");
            if !is_new(record.known_input) {
                continue;
            }
            record.known_input = Some(input_bytes);
            let model = self.models.get_mut(&record.model).expect("a model outlives its groups");
            let is_new_to_family = is_new(model.known_inputs.get(&record.family).copied());
            if is_new_to_family {
                model.known_inputs.insert(record.family, input_bytes);
            }
            if is_new_to_family || !(record.is_slice || engine.groups()[group].is_sparse) {
                let banked = engine.groups().iter().filter(|group| group.is_banked).count();
                group_count = Some(model.group_count.saturating_sub(banked).max(1));
            }
        }
        group_count
    }

    /// Spends `capacity` bytes of RAM on copies of weights, ahead of a copy of `group` to the
    /// device.
    pub fn plan_caches(&mut self, group: GroupId, engine: &Engine, capacity: u64) {
        self.caching.note_copy(group, &self.groups, engine, capacity);
    }

    pub fn model_reports(&self, engine: &Engine) -> Vec<ModelReport> {
        self.models.iter().map(|model| totals::model_report(model, &self.groups, engine)).collect()
    }

    pub fn tiers(&self, engine: &Engine) -> Tiers {
        totals::tiers(&self.models, &self.groups, self.caching.room_for_sparse(), engine)
    }

    fn insert(&mut self, group: GroupId, record: GroupRecord) -> RegisteredGroup {
        let on_host = record.on_host.clone();
        self.groups.insert(group, record);
        (group, on_host)
    }

    fn wholes(&self) -> impl Iterator<Item = &GroupRecord> {
        self.groups.values().filter(|record| !record.is_slice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::OffloadConfig;
    use crate::storage::{Host, WeightStore};
    use crate::tensor::{DType, Padding};

    /// With one group of `bytes`, beside ten that are kept.
    fn model(bytes: usize) -> ModelContents {
        let mut store = WeightStore::new(
            Host::new(&OffloadConfig::new(), Default::default()).unwrap(),
            Padding::None,
            0,
        );
        let weight = store.store("weight", [bytes].into(), DType::U8, &vec![0; bytes]).unwrap();
        let weights = vec![("weight".to_owned(), Arc::new(weight))];
        ModelContents {
            name: "model".to_owned(),
            groups: vec![GroupContents {
                name: "weight".to_owned(),
                weights,
                demand: Demand::whole(bytes as u64),
                divisible: None,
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
        let (mut registry, mut engine) = (Registry::default(), Engine::default());
        let (_, groups) = registry.add(&model(8), None, &mut engine).unwrap();
        let is_new = [100, 200, 201]
            .map(|bytes| registry.note_input(&[groups[0].0], bytes, &engine).is_some());
        assert_eq!(is_new, [true, false, true]);
    }
}
