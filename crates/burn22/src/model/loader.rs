//! The ways in which a model joins an `Offload`.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::sync::Arc;

use burn::module::Module;
use burn_offload_core::error::NewError;
use burn_offload_core::grouping::Patterns;
use burn_offload_core::model::{
    Filled, Joining, Progress, ProgressCallback, Targets, name_of, refused,
};
use burn_offload_core::storage::SaveGuard;
use burn_offload_core::tensor::DType;

use super::install::Installer;
use super::inventory::{Entry, Inventory};
use super::source::{Loaded, capture};
use super::values::Values;
use crate::convert::to_core;
use crate::device::Onloaded;
use crate::{DryRun, Error, LoadProgress, ModelOptions, Offload, Refused, WeightSource};

/// An [`Offload`] together with the options for a model.
#[derive(Clone)]
pub struct Loader {
    pub(super) offload: Offload,
    pub(super) options: ModelOptions,
    on_progress: ProgressCallback,
}

impl Loader {
    pub(crate) fn new(offload: Offload, options: ModelOptions) -> Self {
        Self { offload, options, on_progress: Arc::new(|_| ()) }
    }

    /// Calls `callback` as each weight is loaded or applied.
    #[must_use]
    pub fn on_progress(self, callback: impl Fn(LoadProgress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Arc::new(callback), ..self }
    }

    /// Fills a freshly initialised model from a checkpoint or a store, without the device ever
    /// holding it. A missing weight is an error, and unused tensors are named in a warning.
    pub fn load<M: Module>(&self, model: M, source: impl WeightSource) -> Result<M, Error> {
        self.fill(model, |model, values| source.fill(self, model, values))
    }

    /// Like [`load`](Self::load), for a record or any other code that loads with
    /// `Param::transform_for_load`. That code must not change a weight once it has loaded it.
    pub fn load_with<M: Module, E: Display>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<M, E>,
    ) -> Result<M, Error> {
        let load = |model| Ok((load(model).map_err(Error::load)?, Filled::default()));
        self.fill(model, |model, values| capture(model, values, load))
    }

    /// Offloads a model that has its weights already. Parameters that are not yet initialised are
    /// initialised one at a time. A model that is refused has its weights unrounded.
    pub fn apply<M: Module>(&self, model: M) -> Result<M, Refused<M>> {
        let checked = self.inspect(&model).and_then(|inventory| {
            self.joining::<M>(&inventory)?.check_budget()?;
            Ok(self.start(&inventory))
        });
        match checked {
            Ok((values, progress)) => self.offload(model, values, &progress, Vec::new()),
            Err(error) => Err(refused(error, model)),
        }
    }

    /// Tells the model's sizes and where its weights would go, without loading or initialising any.
    pub fn dry_run<M: Module>(&self, model: &M) -> Result<DryRun, Error> {
        self.joining::<M>(&self.inspect(model)?)?.dry_run()
    }

    pub(super) fn float_dtype(&self) -> DType {
        to_core(self.offload.device.settings().float_dtype.into()).expect("it is a plain float")
    }

    /// Finds every mistake that can be found before any weight moves.
    fn inspect<M: Module>(&self, model: &M) -> Result<Inventory, Error> {
        let mut inventory = Inventory::of(model, &self.offload, None)?;
        let targets = Targets::choose(&inventory.infos(), self.options.settings()?)?;
        inventory.0.iter_mut().for_each(|entry| targets.predict_form(&mut entry.info));
        self.joining::<M>(&inventory)?.check_grouping()?;
        Ok(inventory)
    }

    fn start(&self, inventory: &Inventory) -> (Values, Progress) {
        let progress = Progress::new(self.on_progress.clone(), inventory.float_elements());
        let store = self.offload.runtime.weight_store(progress.total());
        (Values::new(inventory, store, progress.clone()), progress)
    }

    fn fill<M: Module>(
        &self,
        model: M,
        load: impl FnOnce(M, Values) -> Loaded<M>,
    ) -> Result<M, Error> {
        let (inventory, settings) = (self.inspect(&model)?, self.options.settings()?);
        let allowed = Patterns::new(settings.allow_missing, inventory.paths())?;
        let (values, progress) = self.start(&inventory);
        let (model, values, filled) = load(model, values)?;

        let inventory = Inventory::of(&model, &self.offload, Some(&values))?;
        let is_missing = |Entry { info, is_initialized, .. }: &&Entry| {
            filled.missing.contains(&info.path)
                || !(*is_initialized || values.get(&info.path).is_some())
        };
        let missing = inventory.0.iter().filter(is_missing).map(|entry| &entry.info.path);
        filled.refuse_missing(missing, &allowed, &HashMap::new())?;
        filled.refuse_dropped()?;
        Ok(self.offload(model, values, &progress, filled.unused)?)
    }

    fn offload<M: Module>(
        &self,
        model: M,
        mut values: Values,
        progress: &Progress,
        unused: Vec<String>,
    ) -> Result<M, Refused<M>> {
        let model = values.take_the_rest(model)?;
        let inventory = match self.pack(&model, &mut values) {
            Ok(inventory) => inventory,
            Err(error) => return Err(refused(error, model)),
        };
        match self.register::<M>(&inventory, &values, unused) {
            Ok(installer) => installer.install(model).inspect(|_| progress.finish()),
            Err(error) => Err(refused(error, model)),
        }
    }

    fn pack<M: Module>(&self, model: &M, values: &mut Values) -> Result<Inventory, Error> {
        let describe = |values: &Values| Inventory::of(model, &self.offload, Some(values));
        values.join_ties(&describe(values)?)?;
        let inventory = describe(values)?;
        values.pack(&inventory, &Targets::choose(&inventory.infos(), self.options.settings()?)?)?;
        describe(values)
    }

    fn register<'a, M>(
        &self,
        inventory: &'a Inventory,
        values: &'a Values,
        unused: Vec<String>,
    ) -> Result<Installer<'a>, Error> {
        let infos = inventory.infos();
        let host =
            |index: usize| values.get(&infos[index].path).expect("it was moved").host.clone();
        let (model_handle, registered) = self.joining::<M>(inventory)?.register(host, unused)?;
        let hosts = Vec::from_iter(registered.iter().map(|&(index, _)| host(index)));
        let by_index: HashMap<_, _> =
            registered.into_iter().map(|(index, it)| (index, Arc::new(it))).collect();
        let mut registrations = HashMap::new();
        for info in infos {
            if let Some(registration) = by_index.get(&info.original) {
                self.offload.shortfalls.note(info, registration);
                registrations.insert(&*info.path, registration.clone());
            }
        }
        let guard = SaveGuard::of(&hosts, self.offload.runtime.host()).map(Arc::new);
        let device = self.offload.device.clone();
        Ok(Installer { device, values, registrations, model_handle, guard, failure: None })
    }

    fn joining<'a, M>(&'a self, inventory: &'a Inventory) -> Result<Joining<'a, Onloaded>, Error> {
        let (settings, float) = (self.options.settings()?, self.float_dtype());
        let (runtime, weights) = (&self.offload.runtime, inventory.infos());
        Ok(Joining { runtime, name: name_of::<M>(settings), weights, settings, float })
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("options", &self.options).finish_non_exhaustive()
    }
}
