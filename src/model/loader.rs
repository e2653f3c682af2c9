//! The ways in which a model joins an `Offload`.

use std::any::type_name;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::module::Module;
use burn_backend::Backend;
use burn_offload_core::dry_run;
use burn_offload_core::error::{NewError, unused_warning};
use burn_offload_core::grouping::{Arrangement, Choices, Patterns};
use burn_offload_core::runtime::{GroupContents, ModelContents};

use super::inventory::{Holds, Inventory};
use super::packing::Targets;
use super::source::Filled;
use super::ties::Ties;
use super::transfer::{keep_the_rest, move_to_host};
use super::{missing, saving};
use crate::backend::{Capture, OnProgress, Weight};
use crate::runtime::Runtime;
use crate::{DryRun, Error, ModelOptions, OffloadBackend, Refused, StorageFormat, WeightSource};

/// How far a load has come, counted in the elements of the model's float weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadProgress {
    /// Elements on the host so far.
    pub done: u64,
    /// Elements in all. The last call has `done == total`.
    pub total: u64,
}

type Callback = Arc<dyn Fn(LoadProgress) + Send + Sync>;

/// An [`Offload`](crate::Offload) together with the options for a model.
#[derive(Clone)]
pub struct Loader<B: Backend> {
    pub(super) runtime: Runtime<B>,
    pub(super) options: ModelOptions,
    on_progress: Callback,
}

impl<B: Backend> Loader<B> {
    pub(crate) fn new(runtime: Runtime<B>, options: ModelOptions) -> Self {
        Self { runtime, options, on_progress: Arc::new(|_| ()) }
    }

    /// Calls `callback` as each weight is loaded or applied.
    #[must_use]
    pub fn on_progress(self, callback: impl Fn(LoadProgress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Arc::new(callback), ..self }
    }

    /// Fills a freshly initialised model from a checkpoint or a store, without the device
    /// ever holding it.
    ///
    /// No initialiser runs for a weight that the source has. Of tied weights it need have only
    /// one, though a store must then allow a partial load. Any other missing weight is an error.
    /// Tensors that the model does not use are named in a warning and in the report.
    pub fn load<M>(&self, model: M, source: impl WeightSource) -> Result<M, Error>
    where
        M: Module<OffloadBackend<B>>,
    {
        self.capture(model, |model| source.fill(self, model))
    }

    /// Like [`load`](Self::load), for a recorder or any other loading code. The tensors that
    /// `load` makes from data on this thread go to host memory, or beyond its budget to a
    /// spill file.
    pub fn load_with<M, E: Display>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<M, E>,
    ) -> Result<M, Error>
    where
        M: Module<OffloadBackend<B>>,
    {
        self.capture(model, |model| Ok((load(model).map_err(Error::load)?, Filled::default())))
    }

    /// Offloads a model that has its weights already. Parameters that are not yet initialised
    /// are initialised one at a time, so the model need never be whole on the device. A model
    /// that is refused has its weights unrounded.
    pub fn apply<M: Module<OffloadBackend<B>>>(&self, model: M) -> Result<M, Refused<M>> {
        match self.check_budget(&model).map(|inventory| self.progress(&inventory)) {
            Ok(progress) => {
                self.offload(model, &progress, self.options.storage.rounds(), Vec::new())
            }
            Err(error) => Err(Refused::new(error, model)),
        }
    }

    /// Tells the model's sizes and where its weights would go, without loading or initialising
    /// any. A weight that is not loaded yet is taken to have the device's default float type.
    pub fn dry_run<M: Module<OffloadBackend<B>>>(&self, model: &M) -> Result<DryRun, Error> {
        let (inventory, choices) = self.inspect(model)?;
        Ok(dry_run::describe(&self.runtime.core, self.name::<M>(), &inventory.infos(), choices))
    }

    /// Finds every mistake that can be found before any weight moves.
    fn inspect<M>(&self, model: &M) -> Result<(Inventory<B>, Choices), Error>
    where
        M: Module<OffloadBackend<B>>,
    {
        let mut inventory = Inventory::of(model, self.runtime.padding());
        inventory.check_is_fresh_on(&self.runtime.device)?;
        Patterns::new(&self.options.allow_missing, inventory.paths())?;
        Targets::choose(&inventory, &self.options)?.predict_forms(&mut inventory);
        let choices = self.choices(&inventory)?;
        Ok((inventory, choices))
    }

    fn capture<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<(M, Filled), Error>,
    ) -> Result<M, Error> {
        let (model, progress, unused) = self.fill(model, load)?;
        Ok(saving::guard(&self.runtime, self.offload(model, &progress, false, unused)?))
    }

    /// Also returns the names of the tensors that were left over. It is a function of its own as
    /// a debug build keeps each copy of the model, which can be large, on the stack.
    fn fill<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        load: impl FnOnce(M) -> Result<(M, Filled), Error>,
    ) -> Result<(M, Progress, Vec<String>), Error> {
        // The budget is checked afterwards, as only the checkpoint knows the weights' types.
        let (inventory, _) = self.inspect(&model)?;
        let allowed = Patterns::new(&self.options.allow_missing, inventory.paths())?;
        let progress = self.progress(&inventory);
        drop(inventory);
        let ties = Ties::of(&model);

        let (model, filled) = Capture::run(
            self.runtime.core.weight_store(progress.total),
            progress.counter(),
            || load(model),
        )??;
        let (model, doubts) = ties.restore(model, &allowed)?;
        let inventory = Inventory::of(&model, self.runtime.padding());
        inventory.check_is_fresh_on(&self.runtime.device)?;
        missing::check(&inventory, &filled, &doubts, &allowed)?;
        drop(inventory);
        if !filled.unused.is_empty() {
            tracing::warn!("{}", unused_warning(&self.name::<M>(), &filled.unused));
        }
        Ok((model, progress, filled.unused))
    }

    /// With `keeps_originals`, a refusal gives back the weights as they were before packing.
    fn offload<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        progress: &Progress,
        keeps_originals: bool,
        unused: Vec<String>,
    ) -> Result<M, Refused<M>> {
        let model = move_to_host(&self.runtime, model, &mut progress.counter())?;
        // Done before the kept weights return, which would each hold a large piece in place.
        self.runtime.core.free_pool();
        let original = keeps_originals.then(|| model.clone());
        let offloaded = self.pack(model, progress).and_then(|model| self.register(model, unused));
        let model = offloaded.map_err(|refused| match original {
            Some(original) => Refused::new(refused.into(), original),
            None => refused,
        })?;
        (progress.callback)(LoadProgress { done: progress.total, total: progress.total });
        tracing::info!(model = self.name::<M>(), "offloaded");
        Ok(model)
    }

    fn pack<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        progress: &Progress,
    ) -> Result<M, Refused<M>> {
        if self.options.storage == StorageFormat::Native {
            return Ok(model);
        }
        // Packing takes a while, so a budget that is sure to be too small is refused first.
        let is_sure = self.options.storage.rounds();
        let checked = if is_sure { self.check_budget(&model).map(drop) } else { Ok(()) };
        let choose =
            |()| Targets::choose(&Inventory::of(&model, self.runtime.padding()), &self.options);
        match checked.and_then(choose) {
            Ok(targets) => {
                targets.pack(&self.runtime, model, progress.total, &mut progress.counter())
            }
            Err(error) => Err(Refused::new(error, model)),
        }
    }

    fn register<M: Module<OffloadBackend<B>>>(
        &self,
        model: M,
        unused: Vec<String>,
    ) -> Result<M, Refused<M>> {
        let inventory = Inventory::of(&model, self.runtime.padding());
        let has_matrices = inventory.0.iter().any(|it| it.form.is_some() && it.shape.len() > 1);
        let registered = self.choices(&inventory).and_then(|choices| {
            let (core, others) = (&self.runtime.core, self.runtime.core.requirements());
            let arrangement = choices.pick(&others);
            arrangement.joining(&others).check()?;
            core.make_room(arrangement.kept_bytes)?;
            let (handle, registrations) =
                core.register(self.contents::<M>(&inventory, &arrangement, unused))?;
            let members = arrangement.groups.iter().flat_map(|group| &group.members);
            members
                .zip(registrations)
                .for_each(|(&index, it)| host_weight(&inventory, index).register(it));
            Ok(handle)
        });
        drop(inventory);
        match registered {
            Ok(model_handle) => keep_the_rest(model, &model_handle, has_matrices),
            Err(error) => Err(Refused::new(error, model)),
        }
    }

    fn check_budget<M: Module<OffloadBackend<B>>>(&self, model: &M) -> Result<Inventory<B>, Error> {
        let ((inventory, choices), others) =
            (self.inspect(model)?, self.runtime.core.requirements());
        choices.pick(&others).joining(&others).check()?;
        Ok(inventory)
    }

    fn choices(&self, inventory: &Inventory<B>) -> Result<Choices, Error> {
        let ModelOptions { grouping, keep_resident, .. } = &self.options;
        Choices::new(&inventory.infos(), grouping, keep_resident, self.runtime.float_dtype())
    }

    fn contents<M>(
        &self,
        inventory: &Inventory<B>,
        arrangement: &Arrangement,
        unused_tensors: Vec<String>,
    ) -> ModelContents {
        let entries = &inventory.0;
        let weight = |&index: &usize| {
            (entries[index].path.clone(), host_weight(inventory, index).host().clone())
        };
        let groups = arrangement.groups.iter().map(|group| GroupContents {
            weights: group.members.iter().map(weight).collect(),
            name: group.name.clone(),
            demand: group.demand,
            divisible: group.divisible,
        });
        ModelContents {
            name: self.name::<M>(),
            groups: groups.collect(),
            kept_data_bytes: arrangement.kept.iter().map(|&index| entries[index].data_bytes).sum(),
            kept_bytes: arrangement.kept_bytes,
            float: self.runtime.float_dtype(),
            has_native_storage: self.options.storage == StorageFormat::Native,
            unused_tensors,
        }
    }

    fn name<M>(&self) -> String {
        let without_generics = type_name::<M>().split('<').next().unwrap_or_default();
        let of_type = || without_generics.rsplit("::").next().unwrap_or_default().to_owned();
        self.options.name.clone().unwrap_or_else(of_type)
    }

    fn progress(&self, inventory: &Inventory<B>) -> Progress {
        let (callback, total) = (self.on_progress.clone(), inventory.float_elements());
        Progress { callback, total, done: Arc::default() }
    }
}

fn host_weight<B: Backend>(inventory: &Inventory<B>, index: usize) -> &Weight<B> {
    match &inventory.0[index].holds {
        Holds::HostWeight(weight) => weight,
        _ => unreachable!("every offloadable weight has been moved to the host"),
    }
}

impl<B: Backend> fmt::Debug for Loader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("options", &self.options).finish_non_exhaustive()
    }
}

#[derive(Clone)]
struct Progress {
    callback: Callback,
    done: Arc<AtomicU64>,
    total: u64,
}

impl Progress {
    fn counter(&self) -> OnProgress {
        let Self { callback, done, total } = self.clone();
        Box::new(move |elements| {
            let done = done.fetch_add(elements, Ordering::Relaxed) + elements;
            callback(LoadProgress { done: done.min(total), total });
        })
    }
}
