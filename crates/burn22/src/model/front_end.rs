//! The steps of a load that walk a Burn 0.22 `Module`. The core decides their order.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::Module;
use burn_offload_core::model::{
    FrontEnd, Parameter, Place, Progress, Registered, Step, Targets, refused,
};
use burn_offload_core::runtime::Runtime;
use burn_offload_core::storage::SaveGuard;
use burn_offload_core::tensor::DType;

use super::install::Installer;
use super::inventory::{Entry, Inventory};
use super::values::Values;
use crate::convert::to_core;
use crate::device::Onloaded;
use crate::weight::Weight;
use crate::{Error, Offload};

/// Keeps these steps out of the public API of `Offload`.
#[derive(Clone)]
pub(super) struct Walker(pub Offload);

impl Walker {
    pub fn float_dtype(&self) -> DType {
        to_core(self.0.device.settings().float_dtype.into()).expect("it is a plain float")
    }

    /// Changes the values, which leaves the model as it is.
    fn change<M: Module>(
        &self,
        model: Box<M>,
        values: &mut Values,
        change: impl FnOnce(&mut Values, &Inventory) -> Result<(), Error>,
    ) -> Step<M> {
        match Inventory::of(&*model, &self.0, Some(values)).and_then(|it| change(values, &it)) {
            Ok(()) => Ok(model),
            Err(error) => Err(refused(error, model)),
        }
    }
}

impl<M: Module> FrontEnd<M> for Walker {
    type Tensor = Onloaded;
    type State = Values;

    fn runtime(&self) -> &Arc<Runtime<Onloaded>> {
        &self.0.runtime
    }

    fn float_dtype(&self) -> DType {
        Walker::float_dtype(self)
    }

    fn describe(&self, model: &M, values: Option<&Values>) -> Result<Vec<Parameter>, Error> {
        let parameter = |Entry { info, is_initialized, .. }| {
            let place = match values.and_then(|values| values.get(&info.path)) {
                Some(value) => Place::Host(value.host.clone()),
                None if is_initialized => Place::Device,
                None => Place::Uninitialized,
            };
            Parameter { info, place }
        };
        Ok(Inventory::of(model, &self.0, values)?.0.into_iter().map(parameter).collect())
    }

    fn start(&self, parameters: &[Parameter], progress: Progress) -> Values {
        Values::new(parameters, self.0.runtime.weight_store(progress.total()), progress)
    }

    fn move_to_host(&self, model: Box<M>, values: &mut Values) -> Step<M> {
        self.change(Box::new(values.take_the_rest(*model)?), values, Values::join_ties)
    }

    fn pack(&self, model: Box<M>, values: &mut Values, targets: &Targets) -> Step<M> {
        self.change(model, values, |values, inventory| values.pack(inventory, targets))
    }

    fn install(
        &self,
        model: Box<M>,
        values: &Values,
        Registered { handle, weights }: Registered<Onloaded>,
    ) -> Step<M> {
        let inventory = match Inventory::of(&*model, &self.0, Some(values)) {
            Ok(inventory) => inventory,
            Err(error) => return Err(refused(error, model)),
        };
        let infos = inventory.infos();
        let hosts = weights.iter().filter_map(|&(index, _)| values.get(&infos[index].path));
        let hosts = Vec::from_iter(hosts.map(|value| value.host.clone()));
        let by_index: HashMap<_, _> =
            weights.into_iter().map(|(index, it)| (index, Arc::new(Weight::new(it)))).collect();
        let mut weights = HashMap::new();
        self.0.shortfalls.forget_dropped();
        for info in infos {
            if let Some(weight) = by_index.get(&info.original) {
                self.0.shortfalls.note(info, weight);
                weights.insert(&*info.path, weight.clone());
            }
        }
        let guard = SaveGuard::of(&hosts, self.0.runtime.host()).map(Arc::new);
        let device = self.0.device.clone();
        Installer { device, values, weights, model_handle: handle, guard, failure: None }
            .install(*model)
            .map(Box::new)
    }
}
