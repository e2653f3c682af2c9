//! Groups a model's weights, checks them against the budget, and registers them.

use std::sync::Arc;

use super::{Packing, Settings};
use crate::Error;
use crate::device::Tensor;
use crate::dry_run::{self, DryRun};
use crate::error::unused_warning;
use crate::grouping::{Arrangement, Choices, Group, WeightInfo};
use crate::runtime::{GroupContents, ModelContents, ModelHandle, Registration, Runtime};
use crate::storage::HostWeight;
use crate::tensor::DType;

/// A model that is about to join a runtime.
pub(super) struct Joining<'a, T: Tensor> {
    pub runtime: &'a Arc<Runtime<T>>,
    pub name: String,
    pub weights: Vec<&'a WeightInfo>,
    pub settings: Settings<'a>,
    /// The type that its quantized weights are expanded to.
    pub float: DType,
}

/// A model that has joined a runtime.
pub struct Registered<T: Tensor> {
    /// Keeps the model in the budget and in reports.
    pub handle: Arc<ModelHandle<T>>,
    /// Each with the index of its weight. A weight that has none must stay on the device.
    pub weights: Vec<(usize, Registration<T>)>,
}

impl<T: Tensor> Joining<'_, T> {
    pub fn check_grouping(&self) -> Result<(), Error> {
        self.choices().map(drop)
    }

    pub fn check_budget(&self) -> Result<(), Error> {
        self.arrange().map(drop)
    }

    pub fn dry_run(&self) -> Result<DryRun, Error> {
        Ok(dry_run::describe(self.runtime, self.name.clone(), &self.weights, self.choices()?))
    }

    /// `host` gives the bytes of the weight with an index.
    pub fn register(
        &self,
        host: impl Fn(usize) -> Arc<HostWeight>,
        unused_tensors: Vec<String>,
    ) -> Result<Registered<T>, Error> {
        let Arrangement { kept, kept_bytes, groups } = self.arrange()?;
        self.runtime.make_room(kept_bytes)?;
        if !unused_tensors.is_empty() {
            tracing::warn!("{}", unused_warning(&self.name, &unused_tensors));
        }
        self.warn_if_nothing_is_packed();
        let weight = |&index: &usize| (self.weights[index].path.clone(), host(index));
        let contents = |group: &Group| GroupContents {
            weights: group.members.iter().map(weight).collect(),
            name: group.name.clone(),
            demand: group.demand,
            divisible: group.divisible,
        };
        let (handle, registrations) = self.runtime.register(ModelContents {
            name: self.name.clone(),
            groups: groups.iter().map(contents).collect(),
            kept_data_bytes: kept.iter().map(|&index| self.weights[index].data_bytes).sum(),
            kept_bytes,
            float: self.float,
            has_native_storage: self.settings.packing == Packing::Native,
            unused_tensors,
        })?;
        tracing::info!(model = self.name, "offloaded");
        let members = groups.into_iter().flat_map(|it| it.members);
        Ok(Registered { handle, weights: members.zip(registrations).collect() })
    }

    fn warn_if_nothing_is_packed(&self) {
        let forms = self.weights.iter().filter_map(|it| it.form.as_ref());
        let cause = match self.settings.packing {
            Packing::Native => return,
            _ if forms.into_iter().any(|form| !form.is_plain()) => return,
            Packing::Lossless => "lossless packing is for weights whose values are bf16",
            _ => "each is exempt, or is no larger as it is",
        };
        tracing::warn!("the storage format changes no weight of {}: {cause}", self.name);
    }

    fn choices(&self) -> Result<Choices, Error> {
        let Settings { grouping, keep_resident, .. } = self.settings;
        let is_copied_out = self.runtime.capabilities().tensors_outlive_leases;
        Choices::new(&self.weights, grouping, keep_resident, self.float, is_copied_out)
    }

    fn arrange(&self) -> Result<Arrangement, Error> {
        let others = self.runtime.requirements();
        let arrangement = self.choices()?.pick(&others);
        arrangement.joining(&others).check()?;
        Ok(arrangement)
    }
}
